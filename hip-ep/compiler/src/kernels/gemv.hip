
// A few rows of activations times quantised weights, each weight read once in a load of 16 bytes, a unit.
//
// In one turn a wave takes four units from each of eight rows of weights, a tile. A workgroup cuts its tiles into
// slices of UNROLL_K turns and deals them out to its waves, which request their next slice before they use one.
//
// A run is the part of a unit that has one scale. Over it, the sum of (q - zero) * a is the sum of (q + offset) * a
// less two sums of activations alone. A workgroup takes those once, so its inner loop multiplies bare integers.

// Gives the sum of (q + offset) * a over the CHUNKS chunks of a run that starts at pair `first` of a unit.
template <typename T, int BITS, bool FLOATS, int CHUNKS> struct RunDot {
  static constexpr int COUNT = 16 / sizeof(T);

  DEVICE static float offset(int) { return 0.0f; }

  template <typename Row> DEVICE float dot(Row row, const Pack<u32, 4>& unit, int first) {
    float sum = 0.0f;
    UNROLLED(CHUNKS) {
      const Pack<T, COUNT> a = row(e);
      UNROLL for (int at = 0; at < COUNT; ++at) {
        const int bit = (first + (e * COUNT + at) / 2) * BITS;
        const u32 code = unit.at[bit / 16] >> (bit % 16 + at % 2 * 16) & ((1 << BITS) - 1);
        sum += widen(a.at[at]) * (FLOATS ? e2m1(code) : (float)code);
      }
    }
    return sum;
  }
};

// An integer in the low bits of the half 1024 is 1024 more than itself; four bits higher, it is so in the half 64.
// One mask thus converts two weights, and one shift serves a byte of them.
template <int BITS, bool FLOATS, int CHUNKS> struct RunDot<f16, BITS, FLOATS, CHUNKS> {
  DEVICE static float offset(int pair) { return FLOATS ? 0 : 1024 >> pair * BITS % 8; }

  DEVICE static u32 halves(const Pack<u32, 4>& unit, int pair) {
    const int bit = pair * BITS;
    if constexpr (FLOATS) return e2m1_pair(unit.at[bit / 16], bit % 16);
    return mask_and_set(unit.at[bit / 16] >> (bit & 8), ((1 << BITS) - 1) * 0x10001 << bit % 8,
                        (25 - bit % 8) * 0x04000400);
  }

#ifdef __CUDA_ARCH__
  // There is no packed dot product, so a tensor core stands in. The upper and lower half of its left operand hold
  // the weights of two chunks. Each unit has a column of the right one for either chunk, which stays zero beside
  // every other unit's weights.
  Pack<u32, 4> columns[CHUNKS / 2] = {};

  template <typename Row> DEVICE float dot(Row row, const Pack<u32, 4>& unit, int first) {
    const u32 lane = thread_id() % WAVE_SIZE;
    float sums[4] = {};
    UNROLLED(CHUNKS / 2)
      if (lane / 8 == lane % 4) columns[e] = bits_as<Pack<u32, 4>>(row(2 * e + (int)(lane / 4 % 2)));
    UNROLLED(CHUNKS) {
      const int pair = first + e / 2 * 8 + e % 2 * 2;
      asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, "
          "%2, %3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(halves(unit, pair)), "r"(halves(unit, pair + 4)), "r"(halves(unit, pair + 1)),
            "r"(halves(unit, pair + 5)), "r"(columns[e / 2].at[e % 2 * 2]), "r"(columns[e / 2].at[e % 2 * 2 + 1]));
    }
    return sums[0] + sums[3];
  }
#else
  template <typename Row> DEVICE float dot(Row row, const Pack<u32, 4>& unit, int first) {
    float sum = 0.0f;
    UNROLLED(CHUNKS) {
      const auto a = bits_as<Pack<u32, 4>>(row(e));
      UNROLL for (int at = 0; at < 4; ++at) sum = pair_dot(a.at[at], halves(unit, first + 4 * e + at), sum);
    }
    return sum;
  }
#endif
};

// `prepare` runs once the kernel before has finished, and before `activations` is called. `finish` takes the sums
// of WAYS neighbouring columns. `plan/gemv.rs` describes C.
template <typename C, typename Index, typename Enter, typename Prepare, typename Activations, typename Words,
          typename Scale, typename Zero, typename Finish>
DEVICE void gemv(Index groups, Index rows, Enter enter, Prepare prepare, Activations activations, Words words,
                 Scale scale, Zero zero, Finish finish) {
  typedef typename C::Element T;
  constexpr int BLOCK_M = C::BLOCK_M, TILES = C::BLOCK_N / 8, UNROLL_K = C::UNROLL_K, THREADS = C::THREADS,
                WAYS = C::WAYS;
  constexpr int N = C::N, UNITS = C::UNITS, RUNS = C::RUNS, SLICES = C::SLICES, TURNS = (UNITS + 3) / 4;
  constexpr int RUN = 128 / C::BITS / RUNS, COUNT = 16 / sizeof(T), CHUNKS = RUN / COUNT;
  SHARED float partial[SLICES][BLOCK_M][C::BLOCK_N];
  // For each run, the sums of a and of offset * a.
  SHARED Pack<float, 2> plain[BLOCK_M][UNITS * RUNS];

  const u32 tiles_m = quotient<Index>(rows + BLOCK_M - 1, BLOCK_M), tiles_n = (N + 8 * TILES - 1) / (8 * TILES);
  if (workgroup_id() >= (u32)groups * tiles_m * tiles_n) return;
  const Index g = workgroup_id() / tiles_m / tiles_n, first_row = workgroup_id() % tiles_m * BLOCK_M;
  const u32 first_tile = workgroup_id() / tiles_m % tiles_n * TILES,
            items = least<u32>((N + 7) / 8 - first_tile, TILES) * SLICES;
  const u32 wave = wave_id(), own_column = thread_id() % WAVE_SIZE / 4, own_unit = thread_id() % 4;

  struct Turn {
    Pack<u32, 4> packed;
    decltype(scale(0, 0, 0, 0, 0, 0, 0)) scales[RUNS];
    decltype(zero(0, 0, 0, 0, 0, 0, 0)) zeros[RUNS];
  } next[UNROLL_K];
  auto exists = [&](Index slice, int step) LAMBDA { return TURNS % UNROLL_K == 0 || slice * UNROLL_K + step < TURNS; };
  // Lanes past the end of a row, or of the columns, repeat the last.
  auto unit_of = [&](Index slice, int step) LAMBDA -> Index {
    return UNITS % 4 == 0 ? own_unit : least<u32>(own_unit, UNITS - 1 - 4 * (slice * UNROLL_K + step));
  };
  auto request = [&](u32 item) LAMBDA {
    if (item >= items) return;
    const Index tile = first_tile + item / SLICES, slice = item % SLICES;
    const Index column = N % 8 == 0 ? own_column : least<u32>(own_column, N - 1 - 8 * tile);
    UNROLL for (int step = 0; step < UNROLL_K; ++step) if (exists(slice, step)) {
      const Index unit = unit_of(slice, step);
      next[step].packed = words(g, tile, column, slice, step, unit);
      UNROLLED(RUNS) next[step].scales[e] = scale(g, tile, column, slice, step, unit, e);
      UNROLLED(RUNS) next[step].zeros[e] = zero(g, tile, column, slice, step, unit, e);
    }
  };
  auto row_of = [&](Index row) LAMBDA { return BLOCK_M == 1 ? first_row : least<Index>(first_row + row, rows - 1); };
  auto chunk_of = [&](Index row, Index chunk)
                      LAMBDA { return activations(g, C::STAGED_CHUNKS ? row : row_of(row), chunk); };

  // Weights do not depend on the kernel before, so their first slices need not wait for it.
  if (!C::B_CONSTANT) await_predecessor();
  enter(g, first_row);
  request(wave);
  if (C::B_CONSTANT) await_predecessor();
  admit_successor();
  prepare(g, row_of);

  RunDot<T, C::BITS, C::FLOATS, CHUNKS> run_dots[BLOCK_M == 2 ? 2 : 1];
  UNROLL_BY(1) for (u32 at = thread_id(); at < BLOCK_M * UNITS * RUNS; at += THREADS) {
    const u32 row = at / (UNITS * RUNS), run = at % (UNITS * RUNS);
    float sums[4] = {};
    UNROLLED(CHUNKS) {
      // Neighbouring threads start at different chunks, and so in different banks.
      const Pack<T, COUNT> a = chunk_of(row, run * CHUNKS + (e + run / 2) % CHUNKS);
      UNROLL for (int element = 0; element < COUNT; ++element) sums[element / 2] += widen(a.at[element]);
    }
    Pack<float, 2> both = {};
    UNROLLED(4) both.at[0] += sums[e], both.at[1] += run_dots->offset(e) * sums[e];
    plain[row][run] = both;
  }
  barrier();

  UNROLL_BY(1) for (u32 item = wave; item < items; item += C::WAVES) {
    Turn held[UNROLL_K];
    UNROLLED(UNROLL_K) held[e] = next[e];
    request(item + C::WAVES);
    const Index slice = item % SLICES;
    float sums[BLOCK_M] = {};
    UNROLL for (int step = 0; step < UNROLL_K; ++step) if (exists(slice, step)) {
      UNROLL for (int run = 0; run < RUNS; ++run) UNROLLED(BLOCK_M) {
        const Index unit = unit_of(slice, step), first = (slice * (4 * UNROLL_K) + unit) * RUNS,
                    further = 4 * RUNS * step + run;
        auto row = [&](Index chunk) LAMBDA { return chunk_of(e, first * CHUNKS + chunk + further * CHUNKS); };
        const Pack<float, 2> less = load_pack<2>(plain[e][first + further].at);
        const float sum = run_dots[BLOCK_M == 2 ? e : 0].dot(row, held[step].packed, run * RUN / 2) - less.at[1] -
                          widen(held[step].zeros[run].at[0]) * less.at[0];
        if (unit == own_unit) sums[e] += widen(held[step].scales[run].at[0]) * sum;
        if (BLOCK_M > 2 && e % 2 == 1) conclude(sums[e - 1]), conclude(sums[e]);
      }
    }
    UNROLLED(BLOCK_M) {
      const float sum = fold_lanes<1, 4, float>(sums[e], [&](float a, float b) { return a + b; });
      if (own_unit == 0) partial[slice][e][item / SLICES * 8 + own_column] = sum;
    }
  }

  barrier();
  constexpr int RESULTS = 8 * TILES / WAYS;
  UNROLL_BY(1) for (u32 at = thread_id(); at < BLOCK_M * RESULTS; at += THREADS) {
    const Index row = first_row + at / RESULTS, result = first_tile * (8 / WAYS) + at % RESULTS;
    if (row >= rows || result * WAYS >= N) continue;
    float sums[WAYS] = {};
    UNROLL_BY(8)
    for (int slice = 0; slice < SLICES; ++slice)
      UNROLLED(WAYS) sums[e] += partial[slice][at / RESULTS][at % RESULTS * WAYS + e];
    finish(g, row, result, sums, [] { return true; });
  }
}

// Copies the workgroup's rows of activations to LDS.
template <typename C, typename Chunk, int CHUNKS, typename Index, typename RowOf, typename Activations>
DEVICE void stage_rows(Chunk (*staged)[CHUNKS], Index g, RowOf row_of, Activations activations) {
  constexpr int THREADS = C::THREADS, TURNS = (CHUNKS + THREADS - 1) / THREADS;
  Chunk held[C::BLOCK_M][TURNS];
  auto each = [&](auto visit) LAMBDA {
    UNROLL for (int row = 0; row < C::BLOCK_M; ++row) UNROLLED(TURNS) {
      if (CHUNKS % THREADS == 0 || e * THREADS + thread_id() < CHUNKS)
        visit(held[row][e], row, e * THREADS + thread_id());
    }
  };
  each([&](Chunk& chunk, int row, u32 at) LAMBDA { chunk = activations(g, C::BLOCK_M == 1 ? 0 : row_of(row), at); });
  each([&](Chunk& chunk, int row, u32 at)
           LAMBDA { store_pack(staged[row]->at, (i32)(at * (16 / sizeof(chunk.at[0]))), chunk); });
  barrier();
}
