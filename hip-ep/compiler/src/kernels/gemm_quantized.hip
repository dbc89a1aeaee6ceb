
// Quantised weights on their way into the tiles of a contraction.
//
// A thread takes SPAN neighbouring chunks of a row, which have one scale, in one load. They wait in registers as
// they are for a step, and are expanded while the next step's are requested.

template <typename Index, typename Words, typename Scale, typename Zero> struct QuantizedWeights {
  Index length;
  Words words;
  Scale scale;
  Zero zero;
};

template <typename Index, typename Words, typename Scale, typename Zero>
DEVICE QuantizedWeights<Index, Words, Scale, Zero> quantized_weights(Index length, Words words, Scale scale,
                                                                     Zero zero) {
  return {length, words, scale, zero};
}

// A chunk of weights, from their pair number `first` on, and `skipped` bits further. A word has one of each pair in
// each of its halves.
template <int BITS, bool FLOATS, typename T, typename Z, int WORDS>
DEVICE Chunk expand(T scale, Z zero, const Pack<u32, WORDS>& packed, int first, u32 skipped) {
  Pack<T, 16 / sizeof(T)> weights;
  UNROLLED(16 / sizeof(T)) {
    const int bit = (first + e / 2) * BITS;
    const u32 weight = packed.at[bit / 16] >> (skipped + bit % 16 + e % 2 * 16) & ((1 << BITS) - 1);
    weights.at[e] = narrow<T>((FLOATS ? e2m1(weight) : (float)weight - widen(zero)) * widen(scale));
  }
  return bits_as<Chunk>(weights);
}

// An integer in the low bits of the half 1024 is 1024 more than itself; four bits higher, it is so in the half 64.
// One mask thus converts two weights, and one shift serves a byte of them.
template <int BITS, bool FLOATS, typename Z, int WORDS>
DEVICE Chunk expand(f16 scale, Z zero, const Pack<u32, WORDS>& packed, int first, u32 skipped) {
  const u32 zeros = bits_as<typename Word<sizeof(Z)>::Type>(zero) * 0x10001u, scales = bits_as<u16>(scale) * 0x10001u;
  Pack<u32, 4> weights;
  UNROLLED(4) {
    const int bit = (first + e) * BITS;
    const u32 offset = (25 - bit % 8) * 0x04000400;
    const u32 raised =
        mask_and_set(packed.at[bit / 16] >> (skipped + (bit & 8)), ((1 << BITS) - 1) * 0x10001 << bit % 8, offset);
    weights.at[e] = pair_mul(
        sizeof(Z) == 1 ? pair_sub(raised, zeros << bit % 8 | offset) : pair_sub(pair_sub(raised, offset), zeros),
        scales);
    if constexpr (FLOATS) weights.at[e] = pair_mul(e2m1_pair(packed.at[bit / 16] >> skipped, bit % 16), scales);
  }
  return bits_as<Chunk>(weights);
}

template <typename Tile, typename Index, typename Words, typename Scale, typename Zero>
struct Feed<Tile, Index, QuantizedWeights<Index, Words, Scale, Zero>> {
  typedef typename Tile::Element T;
  static constexpr int ROWS = Tile::ROWS, ROW_BYTES = Tile::ROW_BYTES, THREADS = Tile::THREADS;
  static constexpr int BITS = Tile::BITS, SPAN = Tile::SPAN;
  static constexpr int COUNT = 16 / sizeof(T), PER_WORD = 32 / BITS, PARTS = ROW_BYTES / 16 / SPAN,
                       TURNS = ROWS * PARTS / THREADS;
  static constexpr int WORDS = SPAN * COUNT > PER_WORD ? SPAN * COUNT / PER_WORD : 1;
  static constexpr bool WRITES_AT_START = true;
  static_assert(TURNS * THREADS == ROWS * PARTS, "threads must share a tile's chunks equally");

  QuantizedWeights<Index, Words, Scale, Zero> source;
  Index g, first_row, last_row;
  struct {
    Pack<u32, WORDS> packed;
    decltype(source.scale(0, 0, 0)) scale;
    decltype(source.zero(0, 0, 0)) zero;
  } held[TURNS];

  DEVICE static u32 row(int turn) { return thread_id() / PARTS + turn * (THREADS / PARTS); }
  DEVICE static u32 part() { return thread_id() % PARTS; }

  DEVICE void request(Index step) {
    // Past the end the other operand is zero, so any weight serves.
    constexpr int BLOCK_K = PARTS * SPAN * COUNT;
    const Index wanted = as_unsigned(step) * BLOCK_K + part() * (SPAN * COUNT);
    const Index k =
        residue<Index>(source.length, BLOCK_K) == 0 ? wanted : least<Index>(wanted, source.length - SPAN * COUNT);
    UNROLLED(TURNS) {
      const Index column = least<Index>(first_row + row_at<Tile::RUN>(row(e)), last_row);
      const Index block = quotient<Index>(k, Tile::BLOCK_SIZE);
      held[e] = {source.words(g, column, quotient<Index>(k, WORDS * PER_WORD)), source.scale(g, column, block),
                 source.zero(g, column, block)};
    }
  }

  DEVICE void prime() {
    if (source.length > 0) request(0);
  }

  DEVICE void start(char* tile, Index step) {
    const u32 skipped = part() * (SPAN * COUNT) % PER_WORD / 2 * BITS;
    UNROLL for (int turn = 0; turn < TURNS; ++turn) UNROLLED(SPAN) {
      *(Chunk*)(tile + chunk_offset<ROW_BYTES>(row(turn), part() * SPAN + e)) = expand<BITS, Tile::FLOATS>(
          held[turn].scale.at[0], held[turn].zero.at[0], held[turn].packed, e * COUNT / 2, skipped);
    }
    const Index next = uniform(step + 1);
    if (next * (PARTS * SPAN * COUNT) < source.length) request(next);
  }

  DEVICE void finish(char*) {}
};
