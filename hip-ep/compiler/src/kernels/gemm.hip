
// result[g, m, n] = sum over k of a[g, m, k] * b[g, n, k], one tile to a workgroup.
//
// An engine holds a tile's accumulators in registers and advances them by BLOCK_K at a time. At the end they go to the
// epilogue in passes. `plan/gemm.rs` describes the config C.

// An engine that works in the background starts a step in `begin`, waits in `step` for all but the last LAG steps, and
// in `settle_all` for those. `publish` makes what this thread has written to LDS visible to it.
struct ForegroundEngine {
  DEVICE void settle_all() {}
  DEVICE void publish() {}
  DEVICE void begin(const char*, const char*) {}
};

// Half floats and bytes, on matrix cores. An accumulator holds the bits of either kind of sum.
template <typename C> struct MmaEngine : ForegroundEngine {
  typedef typename C::Sum Acc;
  // A wave's blocks of 16 by 16.
  static constexpr int TILES_M = C::BLOCK_M / C::WAVES_M / 16, TILES_N = C::BLOCK_N / C::WAVES_N / 16;
  static constexpr bool UNROLLS_STAGES = true;

  Accumulator acc[TILES_M][TILES_N] = {};
  const u32 wave_n = thread_id() / WAVE_SIZE % C::WAVES_N;
  const u32 wave_m = thread_id() / WAVE_SIZE / C::WAVES_N % C::WAVES_M;
  const u32 wave_k = thread_id() / WAVE_SIZE / C::WAVES_N / C::WAVES_M % C::WAVES_K;

  DEVICE static void accumulate(const Fragment& a, const Fragment& b, Accumulator& sums) {
    if constexpr (C::B::RUN > 0) mma_by_rows<typename C::Element, typename C::Other>(a, b, sums);
    else mma((typename C::Element*)nullptr, (typename C::Other*)nullptr, a, b, sums);
  }

  DEVICE void step(const char* a, const char* b) {
    UNROLL for (int k = 0; k < C::A::ROW_BYTES / 32 / C::WAVES_K; ++k) {
      const u32 chunk = 2 * (k * C::WAVES_K + wave_k);
      Fragment a_fragments[TILES_M];
      UNROLLED(TILES_M) a_fragments[e] = load_a<C::A::ROW_BYTES>(a, 16 * (e * C::WAVES_M + wave_m), chunk);
      UNROLL for (int j = 0; j < TILES_N; ++j) {
        const Fragment b_fragment = load_b<C::B::ROW_BYTES>(b, 16 * (wave_n * TILES_N + j), chunk);
        UNROLLED(TILES_M) accumulate(a_fragments[e], b_fragment, acc[e][j]);
      }
    }
    UNROLLED(TILES_M* TILES_N) settle(acc[e / TILES_N][e % TILES_N]);
  }

  // The next pass's accumulators move up, since ones that were indexed by the pass could not stay in registers.
  DEVICE void end_pass() { UNROLL for (int i = 1; i < TILES_M; ++i) UNROLLED(TILES_N) acc[i - 1][e] = acc[i][e]; }

  DEVICE void write_pass(int, Acc* sums) {
    constexpr int PITCH = C::Epilogue::PITCH;
    float* const out = (float*)sums;
    UNROLLED(TILES_N) {
      store_accumulator<PITCH>(out + (wave_k * C::Epilogue::ROWS + 16 * wave_m) * PITCH + 16 * (wave_n * TILES_N + e),
                               acc[0][e]);
    }
    end_pass();
  }
};

// Every other type, in its own precision: 16 by 16 threads, each with every sixteenth row and column.
template <typename C> struct FmaEngine : ForegroundEngine {
  typedef typename C::Element Acc;
  static constexpr int TILES_M = C::BLOCK_M / 16, TILES_N = C::BLOCK_N / 16, CHUNK_K = 16 / sizeof(Acc);
  static constexpr int ROW_BYTES = C::A::ROW_BYTES;
  static constexpr bool UNROLLS_STAGES = false;
  static_assert(C::THREADS == 16 * 16, "threads form a square");

  Acc acc[TILES_M][TILES_N] = {};
  // A wave is 4 threads by 8, and each four neighbouring lanes are a square: LDS serves those with the fewest reads.
  const u32 thread_n = thread_id() / 2 % 8 + thread_id() / 32 % 2 * 8;
  const u32 thread_m = thread_id() % 2 + thread_id() / 16 % 2 * 2 + thread_id() / 64 * 4;

  DEVICE static Pack<Acc, CHUNK_K> read(const char* tile, u32 block, u32 row, u32 chunk) {
    return load_pack<CHUNK_K>((const Acc*)(tile + 16 * block * ROW_BYTES + chunk_offset<ROW_BYTES>(row, chunk)));
  }

  DEVICE void step(const char* a, const char* b) {
    UNROLL_BY(2) for (int chunk = 0; chunk < ROW_BYTES / 16; ++chunk) {
      Pack<Acc, CHUNK_K> a_chunks[TILES_M];
      UNROLLED(TILES_M) a_chunks[e] = read(a, e, thread_m, chunk);
      UNROLL for (int j = 0; j < TILES_N; ++j) {
        const Pack<Acc, CHUNK_K> b_chunk = read(b, j, thread_n, chunk);
        UNROLL for (int k = 0; k < CHUNK_K; ++k) UNROLLED(TILES_M) acc[e][j] += a_chunks[e].at[k] * b_chunk.at[k];
      }
    }
  }

  DEVICE void write_pass(int, Acc* out) {
    constexpr int PASS_TILES = C::Epilogue::ROWS / 16;
    UNROLL for (int i = 0; i < PASS_TILES; ++i) {
      UNROLLED(TILES_N) out[(16 * i + thread_m) * C::Epilogue::PITCH + 16 * e + thread_n] = acc[i][e];
    }
    UNROLL for (int i = PASS_TILES; i < TILES_M; ++i) UNROLLED(TILES_N) acc[i - PASS_TILES][e] = acc[i][e];
  }
};

// `enter` is told the tile's group and first row before anything is fetched, and says whether its sums are wanted.
template <typename C, typename Engine, typename Index, typename Enter, typename FetchA, typename FetchB,
          typename Finish>
DEVICE void gemm(Index groups, Index m, Index n, Index steps, Enter enter, FetchA fetch_a, FetchB fetch_b,
                 Finish finish) {
  constexpr int STAGES = C::STAGES, STAGE_BYTES = C::Lds::STAGE_BYTES, B_OFFSET = C::Lds::B_OFFSET;
  SHARED_BYTES(lds, C::Lds::BYTES);

  // Tiles go down bands of GROUP_M, so that those that run together share their operands in the cache.
  const u32 tiles_m = quotient<Index>(m + C::BLOCK_M - 1, C::BLOCK_M);
  const u32 tiles_n = quotient<Index>(n + C::BLOCK_N - 1, C::BLOCK_N);
  if (workgroup_id() >= (u32)groups * tiles_m * tiles_n) return;
  const u32 id = C::BACKWARDS ? (u32)groups * tiles_m * tiles_n - 1 - workgroup_id() : workgroup_id();
  // A convolution's groups are neighbouring channels, so they too run together.
  const u32 g = C::GROUPS_SHARE_LINES ? id % (u32)groups : id / (tiles_m * tiles_n);
  const u32 tile = C::GROUPS_SHARE_LINES ? id / (u32)groups : id % (tiles_m * tiles_n);
  const u32 band = tile / (C::GROUP_M * tiles_n) * C::GROUP_M, height = least<u32>(tiles_m - band, C::GROUP_M);
  const u32 inside = tile % (C::GROUP_M * tiles_n);
  const Index first_m = (Index)(band + inside % height) * C::BLOCK_M, first_n = (Index)(inside / height) * C::BLOCK_N;

  Feed<typename C::A, Index, FetchA> a{fetch_a, (Index)g, first_m, m - 1};
  Feed<typename C::B, Index, FetchB> b{fetch_b, (Index)g, first_n, n - 1};
  Engine engine;
  // With one stage, the next step waits in registers until every wave has finished with this one.
  static_assert(STAGES > 1 || !ASYNC_COPIES, "a copy would overwrite the step in use");
  constexpr int AHEAD = STAGES == 1 ? 1 : STAGES - 1 - C::LAG;
  constexpr bool B_WAITS = STAGES == 1 && decltype(b)::WRITES_AT_START;

  // Weights do not depend on the kernel before, so their first tiles need not wait for it.
  if (!C::B_CONSTANT) await_predecessor();
  if (!enter(g, first_m)) steps = 0;
  b.prime();
  UNROLLED(AHEAD)
    if (e < steps) {
      b.start(lds + e * STAGE_BYTES + B_OFFSET, e);
      if (STAGES > 2) b.finish(lds + e * STAGE_BYTES + B_OFFSET);
    }
  if (C::B_CONSTANT) await_predecessor();
  UNROLLED(AHEAD) {
    if (e < steps) {
      a.start(lds + e * STAGE_BYTES, e);
      if (STAGES <= 2) b.finish(lds + B_OFFSET);
      a.finish(lds + e * STAGE_BYTES);
    }
    close_copies();
  }
  auto advance = [&](Index step, u32 stage) LAMBDA {
    char* const current = lds + stage * STAGE_BYTES;
    char* const vacant = lds + (stage + AHEAD < STAGES ? stage + AHEAD : stage + AHEAD - STAGES) * STAGE_BYTES;
    await_copies<AHEAD - 1>();
    engine.publish();
    lds_barrier();
    engine.begin(current, current + B_OFFSET);
    const bool more = step + AHEAD < steps;
    if (more) {
      if (!B_WAITS) b.start(vacant + B_OFFSET, step + AHEAD);
      a.start(vacant, step + AHEAD);
    }
    close_copies();
    engine.step(current, current + B_OFFSET);
    if (more) {
      if (STAGES == 1) lds_barrier();
      if (B_WAITS) b.start(vacant + B_OFFSET, step + AHEAD);
      b.finish(vacant + B_OFFSET), a.finish(vacant);
    }
  };
  if constexpr (STAGES == 2 && Engine::UNROLLS_STAGES) {
    // With the stage a constant, addresses in LDS take no arithmetic.
    UNROLL_BY(1) for (Index step = 0; step < steps; step += 2) {
      advance(step, 0);
      if (step + 1 < steps) advance(step + 1, 1);
    }
  } else {
    u32 stage = 0;
    UNROLL_BY(1) for (Index step = 0; step < steps; ++step, stage = stage == STAGES - 1 ? 0 : stage + 1) {
      advance(step, stage);
    }
  }
  // Any sooner, and the next kernel crowds onto the few processors that have room for it.
  admit_successor();
  engine.settle_all();
  if constexpr (C::B::RUN > 0) direct_epilogue<typename C::Epilogue, Index>(engine, g, first_m, first_n, m, n, finish);
  else epilogue<typename C::Epilogue, Index>(engine, lds, g, first_m, first_n, m, n, finish);
}
