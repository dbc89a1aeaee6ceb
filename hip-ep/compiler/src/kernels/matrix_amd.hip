
// 16x16x16 products on RDNA's matrix instructions, and how chunks reach LDS there.

// There is no copy from global to LDS, so a chunk waits in registers while a step computes.
constexpr bool ASYNC_COPIES = false;
DEVICE void start_copy(StoredChunk source, HeldChunk& held, char*) {
  // Whatever the registers hold will do.
  asm volatile("" : "=v"(held.bits));
  held.present = source.present;
  if (source.present) held.bits = *(const Chunk*)source.address;
}

// Padding is rare, so overwriting it is cheaper than clearing the registers before every load.
DEVICE void finish_copy(StoredChunk*, const HeldChunk& held, char* destination) {
  *(Chunk*)destination = held.bits;
  asm volatile("" ::: "memory");
  if (!held.present) *(Chunk*)destination = Chunk{};
}

DEVICE void start_copy(FilledChunk source, HeldChunk& held, char*) {
  held = {source.filling(), true};
  if (source.stored.present) held.bits = *(const Chunk*)source.stored.address;
}
DEVICE void finish_copy(FilledChunk*, const HeldChunk& held, char* destination) { *(Chunk*)destination = held.bits; }

// Arithmetic on a value that all threads share belongs in the scalar unit. Knowing it to be small, the compiler would
// narrow it to 16 bits, which only the vector unit has.
template <typename I> DEVICE I uniform(I value) {
  // It may have been computed in the vector unit, as quotients are, and ROCm 6.3 aborts unless told to fetch it.
  u32 low = __builtin_amdgcn_readfirstlane((u32)value);
  asm("" : "+s"(low));
  return sizeof(I) == 4 ? (I)low : value;
}

// The chunk at the sum of an offset that all threads have in common and one of this thread's own.
template <typename I, typename T> DEVICE StoredChunk chunk_at(const T* base, I common, I own, bool present) {
  // An offset that is 32 bits even in bytes takes one register, beside a base that all threads share.
  constexpr u32 SIZE = sizeof(T);
  if constexpr (SIZE <= 2)
    return {(const char*)base + (as_unsigned(own) * SIZE + uniform(as_unsigned(common) * SIZE)), present};
  else return {(const char*)(base + as_unsigned(common + own)), present};
}

// A row that is fetched again only to fill a tile comes from the first cache.
template <typename Source> DEVICE Source unless_repeated(Source source, bool) { return source; }

DEVICE void close_copies() {}
template <int IN_FLIGHT> DEVICE void await_copies() {}

typedef EXT_VECTOR(float, 8) Accumulator;

#if defined(__GFX12__)
// Each half of the wave holds half of the depth.
struct Fragment {
  Chunk part[1];
};
DEVICE u32 first_chunk(u32 lane) { return lane / 16; }
DEVICE Fragment from_halves(Chunk own) { return {{own}}; }
DEVICE u32 acc_row(int element) { return thread_id() % WAVE_SIZE / 16 * 8 + element; }

typedef EXT_VECTOR(f16, 8) HalfOperand;
typedef EXT_VECTOR(i16, 8) BrainOperand;
typedef EXT_VECTOR(i32, 2) ByteOperand;
#define WMMA(type) __builtin_amdgcn_wmma_f32_16x16x16_##type##_w32_gfx12
#define BYTE_WMMA __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12
#else
// Both halves of the wave hold the whole depth.
struct Fragment {
  Chunk part[2];
};
DEVICE u32 first_chunk(u32) { return 0; }
DEVICE Fragment from_halves(Chunk own) {
  Fragment both;
  UNROLLED(4) {
    const u32 other = exchange_word<16>(own[e]);
    both.part[0][e] = thread_id() % WAVE_SIZE < 16 ? own[e] : other;
    both.part[1][e] = thread_id() % WAVE_SIZE < 16 ? other : own[e];
  }
  return both;
}
DEVICE u32 acc_row(int element) { return 2 * element + thread_id() % WAVE_SIZE / 16; }

typedef EXT_VECTOR(f16, 16) HalfOperand;
typedef EXT_VECTOR(i16, 16) BrainOperand;
typedef EXT_VECTOR(i32, 4) ByteOperand;
#define WMMA(type) __builtin_amdgcn_wmma_f32_16x16x16_##type##_w32
#define BYTE_WMMA __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32
#endif

// Sixteen rows of 32 bytes. `place` gives the address of either half of a row.
template <typename Place> DEVICE Fragment gather_a(Place place) {
  const u32 lane = thread_id() % WAVE_SIZE;
  Fragment fragment;
  UNROLLED(sizeof(Fragment) / 16) fragment.part[e] = *(const Chunk*)place(lane % 16, first_chunk(lane) + e);
  return fragment;
}

template <typename Place> DEVICE Fragment gather_b(Place place) { return gather_a(place); }

// Of 16 rows of four chunks, each lane can hold two, from which come the fragments of two products.
constexpr bool SLOTS_ARE_ROWS = false;
DEVICE u32 slot_row(int) { return thread_id() % 16; }
DEVICE u32 slot_unit(int slot) { return thread_id() % WAVE_SIZE / 16 + 2 * slot; }
DEVICE Fragment a_from_slots(const Chunk (&own)[2], int which) { return from_halves(own[which]); }
DEVICE Fragment b_from_slots(const Chunk (&own)[2], int which) { return from_halves(own[which]); }

DEVICE void mma(f16*, f16*, const Fragment& a, const Fragment& b, Accumulator& acc) {
  acc = WMMA(f16)(bits_as<HalfOperand>(a), bits_as<HalfOperand>(b), acc);
}

DEVICE void mma(bf16*, bf16*, const Fragment& a, const Fragment& b, Accumulator& acc) {
  acc = WMMA(bf16)(bits_as<BrainOperand>(a), bits_as<BrainOperand>(b), acc);
}

// Bytes. Both operands take their depth in the same order, so any order will do.
template <typename A, typename B> DEVICE void mma(A*, B*, const Fragment& a, const Fragment& b, Accumulator& acc) {
  struct Halves {
    ByteOperand at[2];
  };
  const Halves left = bits_as<Halves>(a), right = bits_as<Halves>(b);
  auto sums = bits_as<EXT_VECTOR(i32, 8)>(acc);
  UNROLLED(2) sums = BYTE_WMMA((A)-1 < 0, left.at[e], (B)-1 < 0, right.at[e], sums, false);
  acc = bits_as<Accumulator>(sums);
}

// Keeps the compiler from moving the products behind the wait for the next tile, which they are there to hide.
DEVICE void settle(Accumulator& acc) { asm volatile("" : "+v"(acc)::"memory"); }

DEVICE float acc_at(const Accumulator& acc, int element) { return acc[element]; }
DEVICE u32 acc_column(int) { return thread_id() % 16; }

// Writes a 16x16 block whose rows are PITCH apart.
template <int PITCH> DEVICE void store_accumulator(float* block, const Accumulator& acc) {
  UNROLLED(8) block[acc_row(e) * PITCH + acc_column(e)] = acc[e];
}

// In a product of `mma_by_rows`, ROW_LANES lanes share each row of a block, and a lane has some of ROW_LANES / 2 rows.
constexpr int ROW_LANES = 2;
template <typename A, typename B> DEVICE void mma_by_rows(const Fragment& a, const Fragment& b, Accumulator& acc) {
  mma((B*)nullptr, (A*)nullptr, b, a, acc);
}
DEVICE u32 held_row(int) { return thread_id() % 16; }
DEVICE u32 row_lane() { return thread_id() % WAVE_SIZE / 16; }
DEVICE float held_at(const Accumulator& acc, int, int at) { return acc[at]; }
// Which lane holds a column of the block, and as which of its own.
#if defined(__GFX12__)
DEVICE u32 column_lane(u32 column) { return column / 8; }
DEVICE u32 column_rank(u32 column) { return column % 8; }
#else
DEVICE u32 column_lane(u32 column) { return column % 2; }
DEVICE u32 column_rank(u32 column) { return column / 2; }
#endif
