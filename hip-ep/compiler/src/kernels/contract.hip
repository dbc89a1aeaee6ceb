
// result[g, m, n] = sum over k of a[g, m, k] * b[g, n, k], one tile to a workgroup.
//
// An engine holds a tile's sums in registers and advances them by one step of the depth at a time. At the end it
// spills them to shared memory in passes, from where threads take them row by row for the epilogue.

// An engine that works in the background starts a step in `begin`, waits in `step` for all but the last LAG steps, and
// in `settle_all` for those. `publish` makes what this thread has written to shared memory visible to it.
struct ForegroundEngine {
  static constexpr int LAG = 0;
  DEVICE void settle_all() {}
  DEVICE void publish() {}
  DEVICE void begin(const char*, const char*) {}
};

// Half floats, on matrix cores.
template <typename T, int TILE_ROWS, int TILE_COLUMNS, int DEPTH_BYTES, int DOWN, int RIGHT, int DEEP>
struct MatrixEngine : ForegroundEngine {
  typedef float Sum;
  static constexpr int ROWS = TILE_ROWS, COLUMNS = TILE_COLUMNS, ROW_BYTES = DEPTH_BYTES, THREADS = 32 * DOWN * RIGHT * DEEP;
  static constexpr int HIGH = ROWS / DOWN / 16, WIDE = COLUMNS / RIGHT / 16;
  static constexpr int PASSES = HIGH, PASS_ROWS = 16 * DOWN, SLICES = DEEP, PITCH = COLUMNS + 8;
  static constexpr bool BY_PAIRS = true;

  Sums sums[HIGH][WIDE] = {};
  const u32 right = thread_id() / 32 % RIGHT, down = thread_id() / 32 / RIGHT % DOWN, deep = thread_id() / 32 / RIGHT / DOWN % DEEP;

  DEVICE void step(const char* a, const char* b) {
    UNROLL for (int k = 0; k < ROW_BYTES / 32 / DEEP; ++k) {
      const u32 chunk = 2 * (k * DEEP + deep);
      Fragment left[HIGH];
      LANES(HIGH) left[l] = load_left<ROW_BYTES>(a, 16 * (l * DOWN + down), chunk);
      UNROLL for (int j = 0; j < WIDE; ++j) {
        const Fragment other = load_right<ROW_BYTES>(b, 16 * (right * WIDE + j), chunk);
        LANES(HIGH) multiply_add((T*)nullptr, left[l], other, sums[l][j]);
      }
    }
    LANES(HIGH * WIDE) settle(sums[l / WIDE][l % WIDE]);
  }

  // The next pass's sums move up, since sums that were indexed by the pass could not stay in registers.
  DEVICE void spill(int, float* out) {
    LANES(WIDE) store_sums<PITCH>(out + (deep * PASS_ROWS + 16 * down) * PITCH + 16 * (right * WIDE + l), sums[0][l]);
    UNROLL for (int i = 1; i < HIGH; ++i) LANES(WIDE) sums[i - 1][l] = sums[i][l];
  }
};

// Every other type, in its own precision: 16 by 16 threads, each with every sixteenth row and column.
template <typename T, int TILE_ROWS, int TILE_COLUMNS, int DEPTH_BYTES> struct RegisterEngine : ForegroundEngine {
  typedef T Sum;
  static constexpr int ROWS = TILE_ROWS, COLUMNS = TILE_COLUMNS, ROW_BYTES = DEPTH_BYTES, THREADS = 256;
  static constexpr int HIGH = ROWS / 16, WIDE = COLUMNS / 16, DEEP = 16 / sizeof(T);
  static constexpr int PASS_ROWS = ROWS < 32 ? ROWS : 32, PASSES = ROWS / PASS_ROWS, SLICES = 1, PITCH = COLUMNS + 8;
  static constexpr bool BY_PAIRS = false;

  T sums[HIGH][WIDE] = {};
  const u32 right = thread_id() % 16, down = thread_id() / 16;

  DEVICE static Pack<T, DEEP> read(const char* tile, u32 block, u32 row, u32 chunk) {
    return load_pack<DEEP>((const T*)(tile + 16 * block * ROW_BYTES + chunk_offset<ROW_BYTES>(row, chunk)));
  }

  DEVICE void step(const char* a, const char* b) {
    _Pragma("unroll 2") for (int chunk = 0; chunk < ROW_BYTES / 16; ++chunk) {
      Pack<T, DEEP> left[HIGH];
      LANES(HIGH) left[l] = read(a, l, down, chunk);
      UNROLL for (int j = 0; j < WIDE; ++j) {
        const Pack<T, DEEP> other = read(b, j, right, chunk);
        UNROLL for (int k = 0; k < DEEP; ++k) LANES(HIGH) sums[l][j] += left[l].at[k] * other.at[k];
      }
    }
  }

  DEVICE void spill(int, T* out) {
    UNROLL for (int i = 0; i < PASS_ROWS / 16; ++i) LANES(WIDE) out[(16 * i + down) * PITCH + 16 * l + right] = sums[i][l];
    UNROLL for (int i = PASS_ROWS / 16; i < HIGH; ++i) LANES(WIDE) sums[i - PASS_ROWS / 16][l] = sums[i][l];
  }
};

template <typename Engine, int STAGES, int WIDTH, int BATCH, bool A_ACROSS, bool B_ACROSS, bool B_CONSTANT, int BYTES,
          typename Index, typename FetchA, typename FetchB, typename Finish>
DEVICE void contract(Index groups, Index rows, Index columns, Index steps, FetchA fetch_a, FetchB fetch_b, Finish finish) {
  constexpr int A_BYTES = Engine::ROWS * Engine::ROW_BYTES, STAGE_BYTES = A_BYTES + Engine::COLUMNS * Engine::ROW_BYTES;
  static_assert(BYTES >= STAGES * STAGE_BYTES, "the stages must fit shared memory");
  static_assert(BYTES >= Engine::SLICES * Engine::PASS_ROWS * Engine::PITCH * sizeof(typename Engine::Sum), "so must a pass");
  SHARED_BYTES(shared, BYTES);

  // Tiles go down bands of eight, so that those that run together share their operands in the cache.
  const u32 down = quotient<Index>(rows + Engine::ROWS - 1, Engine::ROWS);
  const u32 across = quotient<Index>(columns + Engine::COLUMNS - 1, Engine::COLUMNS);
  if (workgroup_id() >= (u32)groups * down * across) return;
  const u32 g = workgroup_id() / (down * across), tile = workgroup_id() % (down * across);
  const u32 band = tile / (8 * across) * 8, height = least<u32>(down - band, 8), inside = tile % (8 * across);
  const Index first_row = (Index)(band + inside % height) * Engine::ROWS, first_column = (Index)(inside / height) * Engine::COLUMNS;

  Feed<Engine::ROWS, Engine::ROW_BYTES, Engine::THREADS, A_ACROSS, Index, FetchA> a{fetch_a, (Index)g, first_row, rows - 1};
  Feed<Engine::COLUMNS, Engine::ROW_BYTES, Engine::THREADS, B_ACROSS, Index, FetchB> b{fetch_b, (Index)g, first_column, columns - 1};
  Engine engine;
  constexpr int AHEAD = STAGES - 1 - Engine::LAG;

  // Weights do not depend on the kernel before, so their first tiles need not wait for it.
  if (!B_CONSTANT) await_predecessor();
  b.prime();
  LANES(AHEAD) if (l < steps) {
    b.start(shared + l * STAGE_BYTES + A_BYTES, l);
    if (STAGES > 2) b.finish(shared + l * STAGE_BYTES + A_BYTES);
  }
  if (B_CONSTANT) await_predecessor();
  LANES(AHEAD) {
    if (l < steps) {
      a.start(shared + l * STAGE_BYTES, l);
      if (STAGES == 2) b.finish(shared + A_BYTES);
      a.finish(shared + l * STAGE_BYTES);
    }
    close_copies();
  }
  auto advance = [&](Index step, u32 stage) LAMBDA {
    char* const current = shared + stage * STAGE_BYTES;
    char* const vacant = shared + (stage + AHEAD < STAGES ? stage + AHEAD : stage + AHEAD - STAGES) * STAGE_BYTES;
    await_copies<AHEAD - 1>();
    engine.publish();
    barrier();
    engine.begin(current, current + A_BYTES);
    const bool more = step + AHEAD < steps;
    if (more) b.start(vacant + A_BYTES, step + AHEAD), a.start(vacant, step + AHEAD);
    close_copies();
    engine.step(current, current + A_BYTES);
    if (more) b.finish(vacant + A_BYTES), a.finish(vacant);
  };
  if constexpr (STAGES == 2 && Engine::BY_PAIRS) {
    // With the stage a constant, addresses in shared memory take no arithmetic.
    _Pragma("unroll 1") for (Index step = 0; step < steps; step += 2) {
      advance(step, 0);
      if (step + 1 < steps) advance(step + 1, 1);
    }
  } else {
    u32 stage = 0;
    _Pragma("unroll 1") for (Index step = 0; step < steps; ++step, stage = stage == STAGES - 1 ? 0 : stage + 1) advance(step, stage);
  }
  // Any sooner, and the next kernel crowds onto the few processors that have room for it.
  admit_successor();
  engine.settle_all();
  drain<Engine, WIDTH, BATCH, Index>(engine, shared, g, first_row, first_column, rows, columns, finish);
}
