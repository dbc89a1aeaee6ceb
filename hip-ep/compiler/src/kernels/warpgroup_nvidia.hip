
// Half floats on Hopper, where four waves multiply 64 rows straight from shared memory. The tiles' swizzle is the
// one that the hardware expects of 128-byte rows, and the sums lie as those of the smaller instruction do.

#define BLOCK_SUMS(s) "+f"(s.at[0]), "+f"(s.at[1]), "+f"(s.at[2]), "+f"(s.at[3]), "+f"(s.at[4]), "+f"(s.at[5]), "+f"(s.at[6]), "+f"(s.at[7])
#define FOUR_BLOCKS(s) BLOCK_SUMS((s)[0]), BLOCK_SUMS((s)[1]), BLOCK_SUMS((s)[2]), BLOCK_SUMS((s)[3])
#define FIRST_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SECOND_32 \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define THIRD_32 \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"

#define MULTIPLY_TILES(type) \
  template <int WIDE> DEVICE void multiply_tiles(type*, u64 a, u64 b, Sums* sums) { \
    if constexpr (WIDE == 4) \
      asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." #type "." #type " {" FIRST_32 "}, %32, %33, 1, 1, 1, 0, 0;" \
                   : FOUR_BLOCKS(sums) : "l"(a), "l"(b)); \
    else if constexpr (WIDE == 12) \
      asm volatile("wgmma.mma_async.sync.aligned.m64n192k16.f32." #type "." #type " {" FIRST_32 ", " SECOND_32 ", " THIRD_32 "}, %96, %97, 1, 1, 1, 0, 0;" \
                   : FOUR_BLOCKS(sums), FOUR_BLOCKS(sums + 4), FOUR_BLOCKS(sums + 8) : "l"(a), "l"(b)); \
    else \
      asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." #type "." #type " {" FIRST_32 ", " SECOND_32 "}, %64, %65, 1, 1, 1, 0, 0;" \
                   : FOUR_BLOCKS(sums), FOUR_BLOCKS(sums + 4) : "l"(a), "l"(b)); \
  }
MULTIPLY_TILES(f16)
MULTIPLY_TILES(bf16)

template <typename T, int ROWS, int COLUMNS, int DEPTH_BYTES, int DOWN, int STEPS_BEHIND>
struct WarpgroupEngine : MatrixEngine<T, ROWS, COLUMNS, DEPTH_BYTES, DOWN, 1, 1> {
  static_assert(DEPTH_BYTES == 128 && DOWN % 4 == 0 && COLUMNS % 64 == 0 && COLUMNS <= 192, "the instruction has no such shape");

  static constexpr int LAG = STEPS_BEHIND;

  // The address; eight rows to the next group; swizzled by 128 bytes.
  DEVICE static u64 describe(const char* tile) { return (shared_address(tile) & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62; }

  DEVICE void hold() { LANES(this->HIGH * this->WIDE) asm volatile("" : BLOCK_SUMS(this->sums[l / this->WIDE][l % this->WIDE]) :: "memory"); }

  DEVICE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

  DEVICE void begin(const char* a, const char* b) {
    if (LAG == 0) hold();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLL for (int k = 0; k < DEPTH_BYTES; k += 32) LANES(this->HIGH) {
      const char* const rows = a + 16 * (l * DOWN + this->down / 4 * 4) * DEPTH_BYTES;
      multiply_tiles<COLUMNS / 16>((T*)nullptr, describe(rows + k), describe(b + k), this->sums[l]);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  template <int IN_FLIGHT> DEVICE void wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(IN_FLIGHT) : "memory");
    if (IN_FLIGHT == 0) hold();
  }

  DEVICE void step(const char*, const char*) { wait<LAG>(); }
  DEVICE void settle_all() { wait<0>(); }
};
