
// Attention's blocks on NVIDIA's tensor cores, where four neighbouring lanes share two queries.

constexpr int OWN_QUERIES = 2;
DEVICE u32 own_query(int slot) { return thread_id() % WAVE_SIZE / 4 + 8 * slot; }
DEVICE int query_slot(int element) { return element / 2 % 2; }
// The column of an element of the output.
DEVICE u32 block_column(int element) { return acc_column(element); }
// A thread's scores in a block are two quads, each of one query and of four neighbouring keys.
DEVICE int quad_element(int quad, int at) { return 2 * quad + at / 2 * 4 + at % 2; }
DEVICE u32 quad_key(int) { return thread_id() % 4 * 4; }
DEVICE u32 key_at(u32 position) {
  return position / 16 * 16 + position % 8 / 2 * 4 + position / 8 % 2 * 2 + position % 2;
}
DEVICE u32 value_at(u32 position) { return key_at(position); }
DEVICE bool leads_query() { return thread_id() % 4 == 0; }
template <typename Fold> DEVICE float fold_query(float value, Fold fold) {
  return fold_lanes<1, 4, float>(value, fold);
}

template <typename T> DEVICE void multiply_block(const Fragment& queries, const Fragment& other, Accumulator& acc) {
  mma((T*)nullptr, (T*)nullptr, queries, other, acc);
}

DEVICE float larger_number(float a, float b) { return fmaxf(a, b); }
DEVICE void set_acc(Accumulator& acc, int element, float value) { acc.at[element] = value; }

// Where in an operand's depth `as_operand` puts a block's column, and the other way round.
DEVICE u32 operand_depth(u32 column) { return column; }
DEVICE u32 operand_row(u32 depth) { return depth; }

template <typename T> DEVICE Fragment as_operand(const Accumulator& weights) {
  Pack<T, 8> narrowed;
  UNROLLED(8) narrowed.at[e] = narrow<T>(weights.at[e]);
  return bits_as<Fragment>(narrowed);
}

// Values lie as they do in memory, and are transposed as they are read.
template <typename Tile, typename Index, typename Fetch> struct ValueFeed : Feed<Tile, Index, Fetch> {};

template <typename Tile> DEVICE Fragment load_values(const char* tile, u32 key, u32 column) {
  const u32 lane = thread_id() % WAVE_SIZE;
  const char* const row =
      tile + key * Tile::ROW_BYTES + chunk_offset<Tile::ROW_BYTES>(lane % 16, column / 8 + lane / 16);
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])
               : "r"(shared_address(row))
               : "memory");
  return f;
}
