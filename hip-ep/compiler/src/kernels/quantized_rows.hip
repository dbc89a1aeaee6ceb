
// A few rows of activations times quantised weights, each weight read once in a load of 16 bytes, a unit.
//
// In one turn a wave takes four units from each of eight rows of weights, a tile. A workgroup cuts its tiles into
// slices of DEPTH turns and deals them out to its waves, which request their next slice before they use one.
//
// A run is the part of a unit that has one scale. Over it, the sum of (q - zero) * a is the sum of (q + offset) * a
// less two sums of activations alone. A workgroup takes those once, so its inner loop multiplies bare integers.

// Gives the sum of (q + offset) * a over the CHUNKS chunks of a run that starts at pair `first` of a unit.
template <typename T, int BITS, int CHUNKS> struct Weigher {
  static constexpr int COUNT = 16 / sizeof(T);

  DEVICE static float offset(int) { return 0.0f; }

  template <typename Row> DEVICE float weigh(Row row, const Pack<u32, 4>& unit, int first) {
    float sum = 0.0f;
    LANES(CHUNKS) {
      const Pack<T, COUNT> a = row(l);
      UNROLL for (int at = 0; at < COUNT; ++at) {
        const int bit = (first + (l * COUNT + at) / 2) * BITS;
        sum += widen(a.at[at]) * (float)(unit.at[bit / 16] >> (bit % 16 + at % 2 * 16) & ((1 << BITS) - 1));
      }
    }
    return sum;
  }
};

// An integer in the low bits of the half 1024 is 1024 more than itself; four bits higher, it is so in the half 64.
// One mask thus converts two weights, and one shift serves a byte of them.
template <int BITS, int CHUNKS> struct Weigher<f16, BITS, CHUNKS> {
  DEVICE static float offset(int pair) { return 1024 >> pair * BITS % 8; }

  DEVICE static u32 halves(const Pack<u32, 4>& unit, int pair) {
    const int bit = pair * BITS;
    return mask_and_set(unit.at[bit / 16] >> (bit & 8), ((1 << BITS) - 1) * 0x10001 << bit % 8, (25 - bit % 8) * 0x04000400);
  }

#ifdef __CUDA_ARCH__
  // There is no packed dot product, so a tensor core stands in. The upper and lower half of its left operand hold
  // the weights of two chunks. Each unit has a column of the right one for either chunk, which stays zero beside
  // every other unit's weights.
  Pack<u32, 4> columns[CHUNKS / 2] = {};

  template <typename Row> DEVICE float weigh(Row row, const Pack<u32, 4>& unit, int first) {
    const u32 lane = thread_id() % 32;
    float sums[4] = {};
    LANES(CHUNKS / 2) if (lane / 8 == lane % 4) columns[l] = bits_as<Pack<u32, 4>>(row(2 * l + (int)(lane / 4 % 2)));
    LANES(CHUNKS) {
      const int pair = first + l / 2 * 8 + l % 2 * 2;
      asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(halves(unit, pair)), "r"(halves(unit, pair + 4)), "r"(halves(unit, pair + 1)), "r"(halves(unit, pair + 5)),
            "r"(columns[l / 2].at[l % 2 * 2]), "r"(columns[l / 2].at[l % 2 * 2 + 1]));
    }
    return sums[0] + sums[3];
  }
#else
  template <typename Row> DEVICE float weigh(Row row, const Pack<u32, 4>& unit, int first) {
    float sum = 0.0f;
    LANES(CHUNKS) {
      const auto a = bits_as<Pack<u32, 4>>(row(l));
      UNROLL for (int at = 0; at < 4; ++at) sum = pair_dot(a.at[at], halves(unit, first + 4 * l + at), sum);
    }
    return sum;
  }
#endif
};

// `prepare` runs once the kernel before has finished, and before `activations` is called. `finish` takes the sums
// of WAYS neighbouring columns.
template <typename T, int BITS, int BLOCK, int UNITS, int COLUMNS, int ROWS, int WAYS, int TILES, int DEPTH, int THREADS, bool CONSTANT,
          typename Index, typename Prepare, typename Activations, typename Words, typename Scale, typename Zero, typename Finish>
DEVICE void stream_weights(Index groups, Index rows, Prepare prepare, Activations activations, Words words, Scale scale, Zero zero,
                           Finish finish) {
  constexpr int UNIT = 128 / BITS, RUN = BLOCK < UNIT ? BLOCK : UNIT, RUNS = UNIT / RUN, COUNT = 16 / sizeof(T), CHUNKS = RUN / COUNT;
  constexpr int TURNS = (UNITS + 3) / 4, SLICES = (TURNS + DEPTH - 1) / DEPTH, WAVES = THREADS / 32;
  SHARED float partial[SLICES][ROWS][TILES * 8];
  // For each run, the sums of a and of offset * a.
  SHARED Pack<float, 2> plain[ROWS][UNITS * RUNS];

  const u32 down = quotient<Index>(rows + ROWS - 1, ROWS), across = (COLUMNS + 8 * TILES - 1) / (8 * TILES);
  if (workgroup_id() >= (u32)groups * down * across) return;
  const Index g = workgroup_id() / down / across, first_row = workgroup_id() % down * ROWS;
  const u32 first_tile = workgroup_id() / down % across * TILES, items = least<u32>((COLUMNS + 7) / 8 - first_tile, TILES) * SLICES;
  const u32 wave = wave_id(), own_column = thread_id() % 32 / 4, own_unit = thread_id() % 4;

  struct Turn {
    Pack<u32, 4> packed;
    decltype(scale(0, 0, 0, 0, 0, 0, 0)) scales[RUNS];
    decltype(zero(0, 0, 0, 0, 0, 0, 0)) zeros[RUNS];
  } next[DEPTH];
  auto exists = [&](Index slice, int step) LAMBDA { return TURNS % DEPTH == 0 || slice * DEPTH + step < TURNS; };
  // Lanes past the end of a row, or of the columns, repeat the last.
  auto unit_of = [&](Index slice, int step) LAMBDA -> Index {
    return UNITS % 4 == 0 ? own_unit : least<u32>(own_unit, UNITS - 1 - 4 * (slice * DEPTH + step));
  };
  auto request = [&](u32 item) LAMBDA {
    if (item >= items) return;
    const Index tile = first_tile + item / SLICES, slice = item % SLICES;
    const Index column = COLUMNS % 8 == 0 ? own_column : least<u32>(own_column, COLUMNS - 1 - 8 * tile);
    UNROLL for (int step = 0; step < DEPTH; ++step) if (exists(slice, step)) {
      const Index unit = unit_of(slice, step);
      next[step].packed = words(g, tile, column, slice, step, unit);
      LANES(RUNS) next[step].scales[l] = scale(g, tile, column, slice, step, unit, l);
      LANES(RUNS) next[step].zeros[l] = zero(g, tile, column, slice, step, unit, l);
    }
  };
  auto chunk_of = [&](Index row, Index chunk) LAMBDA { return activations(g, ROWS == 1 ? first_row : least<Index>(first_row + row, rows - 1), chunk); };

  // Weights do not depend on the kernel before, so their first slices need not wait for it.
  if (!CONSTANT) await_predecessor();
  request(wave);
  if (CONSTANT) await_predecessor();
  admit_successor();
  prepare(g);

  Weigher<T, BITS, CHUNKS> weigher;
  _Pragma("unroll 1") for (u32 at = thread_id(); at < ROWS * UNITS * RUNS; at += THREADS) {
    const u32 row = at / (UNITS * RUNS), run = at % (UNITS * RUNS);
    float sums[4] = {};
    LANES(CHUNKS) {
      // Neighbouring threads start at different chunks, and so in different banks.
      const Pack<T, COUNT> a = chunk_of(row, run * CHUNKS + (l + run / 2) % CHUNKS);
      UNROLL for (int element = 0; element < COUNT; ++element) sums[element / 2] += widen(a.at[element]);
    }
    Pack<float, 2> both = {};
    LANES(4) both.at[0] += sums[l], both.at[1] += weigher.offset(l) * sums[l];
    plain[row][run] = both;
  }
  barrier();

  _Pragma("unroll 1") for (u32 item = wave; item < items; item += WAVES) {
    Turn held[DEPTH];
    LANES(DEPTH) held[l] = next[l];
    request(item + WAVES);
    const Index slice = item % SLICES;
    float sums[ROWS] = {};
    UNROLL for (int step = 0; step < DEPTH; ++step) if (exists(slice, step)) {
      UNROLL for (int run = 0; run < RUNS; ++run) LANES(ROWS) {
        const Index unit = unit_of(slice, step), first = (slice * (4 * DEPTH) + unit) * RUNS, further = 4 * RUNS * step + run;
        auto row = [&](Index chunk) LAMBDA { return chunk_of(l, first * CHUNKS + chunk + further * CHUNKS); };
        const Pack<float, 2> less = load_pack<2>(plain[l][first + further].at);
        const float sum = weigher.weigh(row, held[step].packed, run * RUN / 2) - less.at[1] - widen(held[step].zeros[run].at[0]) * less.at[0];
        if (unit == own_unit) sums[l] += widen(held[step].scales[run].at[0]) * sum;
        if (ROWS > 1 && l % 2 == 1) conclude(sums[l - 1]), conclude(sums[l]);
      }
    }
    LANES(ROWS) {
      const float sum = fold_lanes<1, 4, float>(sums[l], [&](float a, float b) { return a + b; });
      if (own_unit == 0) partial[slice][l][item / SLICES * 8 + own_column] = sum;
    }
  }

  barrier();
  constexpr int RESULTS = 8 * TILES / WAYS;
  _Pragma("unroll 1") for (u32 at = thread_id(); at < ROWS * RESULTS; at += THREADS) {
    const Index row = first_row + at / RESULTS, result = first_tile * (8 / WAYS) + at % RESULTS;
    if (row >= rows || result * WAYS >= COLUMNS) continue;
    float sums[WAYS] = {};
    _Pragma("unroll 8") for (int slice = 0; slice < SLICES; ++slice) LANES(WAYS) sums[l] += partial[slice][at / RESULTS][at % RESULTS * WAYS + l];
    finish(g, row, result, sums, [] { return true; });
  }
}

// Copies one row of activations to shared memory.
template <int CHUNKS, int THREADS, typename Chunk, typename Index, typename Activations>
DEVICE void stage_row(Chunk* staged, Index g, Activations activations) {
  Chunk held[(CHUNKS + THREADS - 1) / THREADS];
  auto each = [&](auto visit) LAMBDA {
    LANES((CHUNKS + THREADS - 1) / THREADS) {
      if (CHUNKS % THREADS == 0 || l * THREADS + thread_id() < CHUNKS) visit(held[l], l * THREADS + thread_id());
    }
  };
  each([&](Chunk& chunk, u32 at) LAMBDA { chunk = activations(g, 0, at); });
  each([&](Chunk& chunk, u32 at) LAMBDA { store_pack(staged->at, (i32)(at * (16 / sizeof(staged->at[0]))), chunk); });
  barrier();
}
