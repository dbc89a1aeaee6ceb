
// Attention's blocks on RDNA. Both products are computed transposed, which puts each query in one lane of each half
// of the wave: a softmax then needs one exchange, and its result is already an operand.

constexpr int OWN_QUERIES = 1;
DEVICE u32 own_query(int) { return thread_id() % 16; }
DEVICE int query_slot(int) { return 0; }
// The key of an element of scores, and the column of an element of the output.
DEVICE u32 block_column(int element) { return sum_row(thread_id() % 32, element); }
DEVICE bool leads_query() { return thread_id() % 32 < 16; }
template <typename Fold> DEVICE float fold_query(float value, Fold fold) { return fold(value, exchange<16>(value)); }

template <typename T> DEVICE void multiply_block(const Fragment& queries, const Fragment& other, Sums& sums) {
  multiply_add((T*)nullptr, other, queries, sums);
}

DEVICE float larger_number(float a, float b) { return __builtin_fmaxf(a, b); }
DEVICE float sum_at(const Sums& sums, int element) { return sums[element]; }
DEVICE void set_sum(Sums& sums, int element, float value) { sums[element] = value; }

template <typename T> DEVICE Fragment as_operand(const Sums& weights) {
  Pack<T, 8> narrowed;
  LANES(8) narrowed.at[l] = narrow<T>(weights[l]);
  const Chunk own = bits_as<Chunk>(narrowed);
#if defined(__GFX12__)
  return {{own}};
#else
  Fragment both;
  LANES(4) {
    const u32 other = exchange_word<16>(own[l]);
    both.part[0][l] = leads_query() ? own[l] : other;
    both.part[1][l] = leads_query() ? other : own[l];
  }
  return both;
#endif
}

// Values lie transposed in shared memory, with their keys in the order that as_operand gives them.
template <int KEYS, int ROW_BYTES, int THREADS, typename Index, typename Fetch>
struct ValueFeed : Feed<KEYS, ROW_BYTES, THREADS, true, Index, Fetch> {
  DEVICE void finish(char* tile) {
    const u32 key = this->row(0);
#if defined(__GFX12__)
    const u32 position = key;
#else
    const u32 position = key / 16 * 16 + key % 2 * 8 + key % 16 / 2;
#endif
    UNROLL for (int turn = 0; turn < this->EACH; ++turn) {
      const Pack<u16, 8> elements = bits_as<Pack<u16, 8>>(this->held[turn].present ? this->held[turn].bits : Chunk{});
      char* const rows = tile + this->chunk(turn) * 8 * 2 * KEYS + position % 8 * 2;
      LANES(8) *(u16*)(rows + chunk_offset<2 * KEYS>(l, position / 8)) = elements.at[l];
    }
  }
};

template <int KEYS, int ROW_BYTES> DEVICE Fragment load_values(const char* tile, u32 key, u32 column) {
  return load_left<2 * KEYS>(tile, column, key / 8);
}
