
// 16x16x16 products on NVIDIA's tensor cores, and how chunks reach LDS there.

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

template <typename I, typename T> DEVICE StoredChunk chunk_at(const T* base, I common, I own, bool present) {
  return {(const char*)element(base, common + own), present};
}

DEVICE void start_copy(StoredChunk source, HeldChunk&, char* destination) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(destination)), "l"(source.address),
               "r"(source.present ? 16 : 0)
               : "memory");
}
DEVICE void finish_copy(StoredChunk*, const HeldChunk&, char*) {}
DEVICE void start_copy(FilledChunk source, HeldChunk& held, char* destination) {
  if (source.stored.present) start_copy(source.stored, held, destination);
  else *(Chunk*)destination = source.filling();
}
DEVICE void finish_copy(FilledChunk*, const HeldChunk&, char*) {}
// These copies pass the first cache by, so every repeat of a row would queue for one line of the second.
template <typename Source> DEVICE Source unless_repeated(Source source, bool) { return source; }
DEVICE StoredChunk unless_repeated(StoredChunk source, bool repeats) {
  return {source.address, source.present && !repeats};
}
template <typename I> DEVICE I uniform(I value) { return value; }
constexpr bool ASYNC_COPIES = true;
DEVICE void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int IN_FLIGHT> DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(IN_FLIGHT) : "memory");
}

// Two 16x8 blocks, side by side.
struct Accumulator {
  float at[8];
};
struct Fragment {
  u32 at[4];
};

DEVICE Fragment load_matrices(const char* row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])
               : "r"(shared_address(row))
               : "memory");
  return f;
}

// Sixteen rows of 32 bytes. `place` gives the address of either half of a row.
template <typename Place> DEVICE Fragment gather_a(Place place) {
  const u32 lane = thread_id() % WAVE_SIZE;
  return load_matrices(place(lane % 16, lane / 16));
}

template <typename Place> DEVICE Fragment gather_b(Place place) {
  const u32 lane = thread_id() % WAVE_SIZE;
  return load_matrices(place(lane / 16 * 8 + lane % 8, lane / 8 % 2));
}

// Of 16 rows of four chunks, each lane can hold two, from which come the fragments of two products.
constexpr bool SLOTS_ARE_ROWS = true;
DEVICE u32 slot_row(int slot) { return thread_id() % WAVE_SIZE / 4 + 8 * slot; }
DEVICE u32 slot_unit(int) { return thread_id() % 4; }
DEVICE Fragment a_from_slots(const Chunk (&own)[2], int which) {
  return {{own[0].at[2 * which], own[1].at[2 * which], own[0].at[2 * which + 1], own[1].at[2 * which + 1]}};
}
DEVICE Fragment b_from_slots(const Chunk (&own)[2], int which) {
  return {{own[0].at[2 * which], own[0].at[2 * which + 1], own[1].at[2 * which], own[1].at[2 * which + 1]}};
}

#define MMA(type)                                                                                            \
  DEVICE void mma(type*, type*, const Fragment& a, const Fragment& b, Accumulator& acc) {                    \
    UNROLLED(2) {                                                                                            \
      float* const c = acc.at + 4 * e;                                                                       \
      asm("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type                                           \
          ".f32 "                                                                                            \
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                  \
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                   \
          : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[2 * e]), "r"(b.at[2 * e + 1])); \
    }                                                                                                        \
  }
MMA(f16)
MMA(bf16)

// Byte for byte, 32 of these lie in a fragment as 16 halves do.
#define BYTE_MMA(A, B, types)                                                                                \
  DEVICE void mma(A*, B*, const Fragment& a, const Fragment& b, Accumulator& acc) {                          \
    UNROLLED(2) {                                                                                            \
      u32 c[4];                                                                                              \
      UNROLL for (int i = 0; i < 4; ++i) c[i] = bits_as<u32>(acc.at[4 * e + i]);                             \
      asm("mma.sync.aligned.m16n8k32.row.col.s32." types                                                     \
          ".s32 "                                                                                            \
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                  \
          : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                                                   \
          : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[2 * e]), "r"(b.at[2 * e + 1])); \
      UNROLL for (int i = 0; i < 4; ++i) acc.at[4 * e + i] = bits_as<float>(c[i]);                           \
    }                                                                                                        \
  }
BYTE_MMA(i8, i8, "s8.s8")
BYTE_MMA(i8, u8, "s8.u8")
BYTE_MMA(u8, i8, "u8.s8")
BYTE_MMA(u8, u8, "u8.u8")

DEVICE void settle(Accumulator&) {}

DEVICE float acc_at(const Accumulator& acc, int element) { return acc.at[element]; }
DEVICE u32 acc_row(int element) { return thread_id() % WAVE_SIZE / 4 + element / 2 % 2 * 8; }
DEVICE u32 acc_column(int element) { return element / 4 * 8 + thread_id() % 4 * 2 + element % 2; }

// Writes a 16x16 block whose rows are PITCH apart.
template <int PITCH> DEVICE void store_accumulator(float* block, const Accumulator& acc) {
  const u32 lane = thread_id() % WAVE_SIZE;
  UNROLLED(4) {
    float* const pair = block + (lane / 4 + e % 2 * 8) * PITCH + e / 2 * 8 + lane % 4 * 2;
    *(Pack<float, 2>*)pair = {{acc.at[2 * e], acc.at[2 * e + 1]}};
  }
}

// In a product of `mma_by_rows`, ROW_LANES lanes share each row of a block, and a lane has some of ROW_LANES / 2 rows.
constexpr int ROW_LANES = 4;
template <typename A, typename B> DEVICE void mma_by_rows(const Fragment& a, const Fragment& b, Accumulator& acc) {
  mma((A*)nullptr, (B*)nullptr, a, b, acc);
}
DEVICE u32 held_row(int slot) { return acc_row(2 * slot); }
DEVICE u32 row_lane() { return thread_id() % 4; }
DEVICE float held_at(const Accumulator& acc, int slot, int at) { return acc.at[at / 2 * 4 + 2 * slot + at % 2]; }
// Which lane holds a column of the block, and as which of its own.
DEVICE u32 column_lane(u32 column) { return column % 8 / 2; }
DEVICE u32 column_rank(u32 column) { return column / 8 * 2 + column % 2; }
