
// Attention's blocks on RDNA. Both products are computed transposed, which puts each query in one lane of each half
// of the wave: a softmax then needs one exchange, and its result is already an operand.

constexpr int OWN_QUERIES = 1;
DEVICE u32 own_query(int) { return thread_id() % 16; }
DEVICE int query_slot(int) { return 0; }
// The column of an element of the output.
DEVICE u32 block_column(int element) { return acc_row(element); }
// A thread's scores in a block are two quads, each of one query and of four neighbouring keys.
DEVICE int quad_element(int quad, int at) { return 4 * quad + at; }
DEVICE u32 quad_key(int quad) { return thread_id() % WAVE_SIZE / 16 * 8 + 4 * quad; }
#if defined(__GFX12__)
DEVICE u32 key_at(u32 position) { return position; }
#else
DEVICE u32 key_at(u32 position) { return position / 16 * 16 + position % 2 * 8 + position % 16 / 2; }
#endif
DEVICE u32 value_at(u32 position) { return position; }
DEVICE bool leads_query() { return thread_id() % WAVE_SIZE < 16; }
template <typename Fold> DEVICE float fold_query(float value, Fold fold) { return fold(value, exchange<16>(value)); }

template <typename T> DEVICE void multiply_block(const Fragment& queries, const Fragment& other, Accumulator& acc) {
  mma((T*)nullptr, (T*)nullptr, other, queries, acc);
}

DEVICE float larger_number(float a, float b) { return __builtin_fmaxf(a, b); }
DEVICE void set_acc(Accumulator& acc, int element, float value) { acc[element] = value; }

// Where in an operand's depth `as_operand` puts a block's column, and the other way round.
#if defined(__GFX12__)
DEVICE u32 operand_depth(u32 column) { return column; }
DEVICE u32 operand_row(u32 depth) { return depth; }
#else
DEVICE u32 operand_depth(u32 column) { return column % 2 * 8 + column / 2; }
DEVICE u32 operand_row(u32 depth) { return depth % 8 * 2 + depth / 8; }
#endif

template <typename T> DEVICE Fragment as_operand(const Accumulator& weights) {
  Pack<T, 8> narrowed;
  UNROLLED(8) narrowed.at[e] = narrow<T>(weights[e]);
  return from_halves(bits_as<Chunk>(narrowed));
}

// Values lie transposed in LDS.
template <typename Tile, typename Index, typename Fetch> struct ValueFeed : Feed<Tile, Index, Fetch> {
  static constexpr int KEYS = Tile::ROWS;
  static_assert(Tile::ACROSS && Tile::THREADS % KEYS == 0, "a thread keeps to one key");

  DEVICE void finish(char* tile) {
    const u32 position = this->row(0);
    UNROLL for (int turn = 0; turn < this->TURNS; ++turn) {
      const Pack<u16, 8> elements = bits_as<Pack<u16, 8>>(this->held[turn].present ? this->held[turn].bits : Chunk{});
      char* const rows = tile + this->chunk(turn) * 8 * 2 * KEYS + position % 8 * 2;
      UNROLLED(8) *(u16*)(rows + chunk_offset<2 * KEYS>(e, position / 8)) = elements.at[e];
    }
  }
};

template <typename Tile> DEVICE Fragment load_values(const char* tile, u32 key, u32 column) {
  return load_a<2 * Tile::ROWS>(tile, column, key / 8);
}
