
// A few rows of activations times quantised weights, each weight read once in a load of 16 bytes, a unit.
//
// In one turn a wave takes four units from each of eight rows of weights, a tile. A workgroup cuts its tiles into
// slices of DEPTH turns and deals them out to its waves, which request their next slice before they use
// one. Within a block the sum of (q - zero) * a is the sum of q * a less zero times the sum of a, so the
// inner loop multiplies bare integers.

// Gives, for one lane and CHUNKS chunks of one row, the sum of activations times weights less `zero`. `pair` gives
// two weights, one in each half of a word, with the bits of its second argument set.
template <int CHUNKS, typename T, typename Row, typename Pair> DEVICE float weigh(T*, Row row, Pair pair, float zero) {
  constexpr int COUNT = 16 / sizeof(T);
  float weighted = 0.0f, plain = 0.0f;
  LANES(CHUNKS) {
    const Pack<T, COUNT> a = row(l);
    UNROLL for (int at = 0; at < COUNT; ++at) {
      weighted += widen(a.at[at]) * (float)(pair((l * COUNT + at) / 2, 0) >> at % 2 * 16 & 0xffff);
      plain += widen(a.at[at]);
    }
  }
  return weighted - zero * plain;
}

// An integer in the low bits of the half 1024 is 1024 more than itself.
constexpr u32 TWICE_1024 = 0x64006400, TWICE_ONE = 0x3c003c00;

#ifdef __CUDA_ARCH__
DEVICE void multiply_pairs(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// There is no packed dot product, so a tensor core stands in. The upper and lower half of its left operand hold
// the weights of two chunks. Each unit has a column of the right one for either chunk, which is zero beside every
// other unit's weights.
template <int CHUNKS, typename Row, typename Pair> DEVICE float weigh(f16*, Row row, Pair pair, float zero) {
  const u32 lane = thread_id() % 32;
  float weighted[4] = {}, plain[4] = {};
  UNROLL for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
    Pack<u32, 4> a = {};
    if (lane / 8 == lane % 4) a = bits_as<Pack<u32, 4>>(row(chunk + lane / 4 % 2));
    LANES(2) {
      auto own = [&](int at) LAMBDA { return pair(4 * chunk + 2 * l + at, TWICE_1024); };
      multiply_pairs(weighted, own(0), own(4), own(1), own(5), a.at[2 * l], a.at[2 * l + 1]);
      multiply_pairs(plain, TWICE_ONE, TWICE_ONE, TWICE_ONE, TWICE_ONE, a.at[2 * l], a.at[2 * l + 1]);
    }
  }
  return weighted[0] + weighted[3] - (zero + 1024.0f) * (plain[0] + plain[3]);
}
#else
template <int CHUNKS, typename Row, typename Pair> DEVICE float weigh(f16*, Row row, Pair pair, float zero) {
  float weighted = 0.0f, plain = 0.0f;
  LANES(CHUNKS) {
    const auto a = bits_as<Pack<u32, 4>>(row(l));
    UNROLL for (int at = 0; at < 4; ++at) {
      weighted = pair_dot(a.at[at], pair(4 * l + at, TWICE_1024), weighted);
      plain = pair_dot(a.at[at], TWICE_ONE, plain);
    }
  }
  return weighted - (zero + 1024.0f) * plain;
}
#endif

// `prepare` runs once the kernel before has finished, and before `activations` is called. `finish` takes the sums
// of WAYS neighbouring columns.
template <typename T, int BITS, int BLOCK, int UNITS, int COLUMNS, int ROWS, int WAYS, int TILES, int DEPTH, int THREADS, bool CONSTANT,
          typename Index, typename Prepare, typename Activations, typename Words, typename Scale, typename Zero, typename Finish>
DEVICE void stream_weights(Index groups, Index rows, Prepare prepare, Activations activations, Words words,
                           Scale scale, Zero zero, Finish finish) {
  // A run is the part of a unit that has one scale.
  constexpr int UNIT = 128 / BITS, RUN = BLOCK < UNIT ? BLOCK : UNIT, CHUNK = 16 / sizeof(T);
  constexpr int TURNS = (UNITS + 3) / 4, SLICES = (TURNS + DEPTH - 1) / DEPTH, WAVES = THREADS / 32;
  SHARED float partial[SLICES][ROWS][TILES * 8];

  const u32 down = quotient<Index>(rows + ROWS - 1, ROWS), across = (COLUMNS + 8 * TILES - 1) / (8 * TILES);
  if (workgroup_id() >= (u32)groups * down * across) return;
  const Index g = workgroup_id() / down / across, first_row = workgroup_id() % down * ROWS;
  const u32 first_tile = workgroup_id() / down % across * TILES, items = least<u32>((COLUMNS + 7) / 8 - first_tile, TILES) * SLICES;
  const u32 wave = wave_id(), own_column = thread_id() % 32 / 4, own_unit = thread_id() % 4;

  struct Turn {
    Pack<u32, 4> packed;
    decltype(scale(0, 0, 0, 0, 0, 0)) scales[UNIT / RUN];
    decltype(zero(0, 0, 0, 0, 0, 0)) zeros[UNIT / RUN];
  } next[DEPTH];
  auto turn_of = [&](u32 item, int step) LAMBDA { return (Index)(item % SLICES) * DEPTH + step; };
  auto exists = [&](u32 turn) LAMBDA { return TURNS % DEPTH == 0 || turn < TURNS; };
  // Lanes past the end of a row, or of the columns, repeat the last.
  auto unit_of = [&](u32 turn) LAMBDA { return UNITS % 4 == 0 ? own_unit : least<u32>(own_unit, UNITS - 1 - 4 * turn); };
  auto request = [&](u32 item, int step) LAMBDA {
    const Index tile = first_tile + item / SLICES, turn = turn_of(item, step);
    if (item >= items || !exists(turn)) return;
    const u32 column = COLUMNS % 8 == 0 ? own_column : least<u32>(own_column, COLUMNS - 1 - 8 * tile), unit = unit_of(turn);
    next[step].packed = words(g, tile, column, turn, unit);
    LANES(UNIT / RUN) next[step].scales[l] = scale(g, tile, column, turn, unit, l), next[step].zeros[l] = zero(g, tile, column, turn, unit, l);
  };

  // Weights do not depend on the kernel before, so their first slices need not wait for it.
  if (!CONSTANT) await_predecessor();
  LANES(DEPTH) request(wave, l);
  if (CONSTANT) await_predecessor();
  admit_successor();
  prepare(g);

  _Pragma("unroll 1") for (u32 item = wave; item < items; item += WAVES) {
    Turn held[DEPTH];
    LANES(DEPTH) held[l] = next[l];
    LANES(DEPTH) request(item + WAVES, l);
    float sums[ROWS] = {};
    UNROLL for (int step = 0; step < DEPTH; ++step) {
      const Index turn = turn_of(item, step), unit = 4 * turn + (Index)unit_of(turn);
      if (exists(turn) && apart(step)) UNROLL for (int run = 0; run < UNIT / RUN; ++run) LANES(ROWS) {
        auto row = [&](Index chunk) LAMBDA {
          return activations(g, ROWS == 1 ? first_row : least<Index>(first_row + l, rows - 1), unit * (UNIT / CHUNK) + run * (RUN / CHUNK) + chunk);
        };
        auto pair = [&](int at, u32 set) LAMBDA {
          const int bit = (run * RUN / 2 + at) * BITS;
          return mask_and_set(held[step].packed.at[bit / 16] >> bit % 16, ((1 << BITS) - 1) * 0x10001, set);
        };
        const float sum = weigh<RUN / CHUNK>((T*)nullptr, row, pair, widen(held[step].zeros[run].at[0]));
        if (UNITS % 4 == 0 || 4 * turn + own_unit < UNITS) sums[l] += widen(held[step].scales[run].at[0]) * sum;
      }
    }
    LANES(ROWS) {
      const float sum = fold_lanes<1, 4, float>(sums[l], [&](float a, float b) { return a + b; });
      if (own_unit == 0) partial[item % SLICES][l][item / SLICES * 8 + own_column] = sum;
    }
  }

  barrier();
  constexpr int RESULTS = 8 * TILES / WAYS;
  _Pragma("unroll 1") for (u32 at = thread_id(); at < ROWS * RESULTS; at += THREADS) {
    const Index row = first_row + at / RESULTS, result = first_tile * (8 / WAYS) + at % RESULTS;
    if (row >= rows || result * WAYS >= COLUMNS) continue;
    float sums[WAYS] = {};
    _Pragma("unroll 8") for (int slice = 0; slice < SLICES; ++slice) LANES(WAYS) sums[l] += partial[slice][at / RESULTS][at % RESULTS * WAYS + l];
    finish(g, row, result, sums);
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
