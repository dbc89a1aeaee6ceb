
// A chunk of a tile while it is still quantised. It waits in registers as it is, and is expanded after the step
// that hides its load.
template <typename T, int BITS> struct QuantizedChunk { u32 words[2], scale, zero; };

template <typename T, int BITS, int BLOCK, typename Index, typename Words, typename Scale, typename Zero>
DEVICE QuantizedChunk<T, BITS> quantized_chunk(Index g, Index row, Index step_start, Index chunk, Index length, Words words, Scale scale, Zero zero) {
  constexpr int COUNT = 16 / sizeof(T), PER_WORD = 32 / BITS, WORDS = COUNT > PER_WORD ? COUNT / PER_WORD : 1;
  typedef typename Word<sizeof(T)>::Type Bits;
  // Past the end the other operand is zero, so any weight serves.
  const Index k = least<Index>(step_start + chunk * COUNT, length - COUNT), block = quotient<Index>(k, BLOCK);
  const Pack<u32, WORDS> packed = words(g, row, quotient<Index>(k, WORDS * PER_WORD));
  const u32 skipped = COUNT < PER_WORD ? residue<Index>(k, PER_WORD) / 2 * BITS : 0;
  return {{packed.at[0] >> skipped, packed.at[WORDS - 1]}, bits_as<Bits>(scale(g, row, block)), bits_as<Bits>(zero(g, row, block))};
}

template <typename T, int BITS> DEVICE void start_copy(const QuantizedChunk<T, BITS>& source, HeldChunk& held, char*) {
  held = {bits_as<Chunk>(source), true};
}

// Pair `pair` of a chunk's weights, one in each half of the word.
template <typename T, int BITS> DEVICE u32 weight_pair(const QuantizedChunk<T, BITS>& chunk, int pair) {
  return chunk.words[pair * BITS / 16] >> pair * BITS % 16 & ((1 << BITS) - 1) * 0x10001;
}

template <typename T, int BITS> DEVICE void finish_copy(QuantizedChunk<T, BITS>*, const HeldChunk& held, char* destination) {
  typedef typename Word<sizeof(T)>::Type Bits;
  const auto chunk = bits_as<QuantizedChunk<T, BITS>>(held.bits);
  const float scale = widen(bits_as<T>((Bits)chunk.scale)), zero = widen(bits_as<T>((Bits)chunk.zero));
  Pack<T, 16 / sizeof(T)> weights;
  LANES(16 / sizeof(T)) weights.at[l] = narrow<T>(((weight_pair(chunk, l / 2) >> l % 2 * 16 & 0xffff) - zero) * scale);
  *(Chunk*)destination = bits_as<Chunk>(weights);
}

// An integer in the low bits of the half 1024 is 1024 more than itself, which converts two at a time.
template <int BITS> DEVICE void finish_copy(QuantizedChunk<f16, BITS>*, const HeldChunk& held, char* destination) {
  const auto chunk = bits_as<QuantizedChunk<f16, BITS>>(held.bits);
  const u32 scale = chunk.scale | chunk.scale << 16, zero = chunk.zero | chunk.zero << 16;
  Pack<u32, 4> weights;
  LANES(4) weights.at[l] = pair_mul(pair_sub(pair_sub(weight_pair(chunk, l) | 0x64006400, 0x64006400), zero), scale);
  *(Chunk*)destination = bits_as<Chunk>(weights);
}
