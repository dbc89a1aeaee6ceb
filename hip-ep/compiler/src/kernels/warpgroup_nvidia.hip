
// Half floats on Hopper, where four waves multiply 64 rows straight from LDS. The tiles' swizzle is the
// one that the hardware expects of 128-byte rows, and the accumulators lie as those of the smaller instruction do.

#define ACCUMULATOR(s) \
  "+f"(s.at[0]), "+f"(s.at[1]), "+f"(s.at[2]), "+f"(s.at[3]), "+f"(s.at[4]), "+f"(s.at[5]), "+f"(s.at[6]), "+f"(s.at[7])

// `multiply_tiles` is the instruction, which the generator writes for each kernel's width.
template <typename C> struct WgmmaEngine : MmaEngine<C> {
  using MmaEngine<C>::acc;
  static constexpr int TILES_M = MmaEngine<C>::TILES_M, TILES_N = MmaEngine<C>::TILES_N, ROW_BYTES = C::A::ROW_BYTES;
  static_assert(ROW_BYTES == 128 && C::WAVES_M % 4 == 0 && C::WAVES_N == 1 && C::BLOCK_N <= 256,
                "the instruction has no such shape");

  const u32 first_row = wave_id() / 4 * 64;

  // The address in chunks; eight rows to the next group; swizzled by 128 bytes.
  DEVICE static u64 describe(const char* tile) {
    return (shared_address(tile) & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
  }

  DEVICE void hold() {
    UNROLLED(TILES_M* TILES_N) asm volatile("" : ACCUMULATOR(acc[e / TILES_N][e % TILES_N])::"memory");
  }

  DEVICE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

  DEVICE void begin(const char* a, const char* b) {
    if (C::LAG == 0) hold();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    const u64 rows = describe(a + first_row * ROW_BYTES), columns = describe(b);
    UNROLL for (int k = 0; k < ROW_BYTES / 16; k += 2) {
      UNROLLED(TILES_M) multiply_tiles(rows + (e * C::WAVES_M * ROW_BYTES + k), columns + k, acc[e]);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  template <int IN_FLIGHT> DEVICE void wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(IN_FLIGHT) : "memory");
    if (IN_FLIGHT == 0) hold();
  }

  DEVICE void step(const char*, const char*) { wait<C::LAG>(); }
  DEVICE void settle_all() { wait<0>(); }
};
