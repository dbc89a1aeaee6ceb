
// A few rows of activations times quantised weights, each weight read once in a load of 16 bytes, a unit.
//
// In one turn a wave takes four units from each of eight rows of weights, a tile. A workgroup cuts its tiles into
// slices of DEPTH turns and deals them out to its waves, which request a turn of their next slice as soon as they
// have used one. Within a block the sum of (q - zero) * a is the sum of q * a less zero times the sum of a, so the
// inner loop multiplies bare integers.

// The sums of one lane over one block: of activations times weights plus OFFSET, and of activations alone.
template <typename T, int ROWS> struct BlockSums {
  static constexpr float OFFSET = 0.0f;
  typedef Pack<T, 16 / sizeof(T)> Activations;
  float weighted[ROWS] = {}, plain[ROWS] = {};

  // Adds a chunk of each row. `pair` gives two weights, one in each half of a word, with the bits of its second argument set.
  template <typename Row, typename Pair> DEVICE void add(Row row, Pair pair) {
    LANES(ROWS) {
      const Activations a = row(l);
      UNROLL for (int at = 0; at < 16 / sizeof(T); ++at) {
        weighted[l] += widen(a.at[at]) * (float)(pair(at / 2, 0) >> at % 2 * 16 & 0xffff);
        plain[l] += widen(a.at[at]);
      }
    }
  }
};

// An integer in the low bits of the half 1024 is 1024 more than itself.
constexpr u32 TWICE_1024 = 0x64006400, TWICE_ONE = 0x3c003c00;

template <int ROWS> struct BlockSums<f16, ROWS> {
  static constexpr float OFFSET = 1024.0f;
  static constexpr int EVEN_ROWS = ROWS + ROWS % 2;
  float weighted[EVEN_ROWS] = {}, plain[EVEN_ROWS] = {};

#ifdef __CUDA_ARCH__
  // There is no packed dot product, so a tensor core stands in. Its left operand holds the lanes' weights above
  // ones. Two columns of the right one belong to each unit, and are zero beside every other unit's weights.
  template <typename Row, typename Pair> DEVICE void add(Row row, Pair pair) {
    const u32 lane = thread_id() % 32, side = lane / 4 % 2;
    UNROLL for (int first = 0; first < ROWS; first += 2) {
      Pack<u32, 4> a = {};
      if (lane / 8 == lane % 4 && first + side < ROWS) a = bits_as<Pack<u32, 4>>(row(first + side));
      LANES(2) {
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %6, %5, %6}, {%7, %8}, {%0, %1, %2, %3};"
            : "+f"(weighted[first]), "+f"(weighted[first + 1]), "+f"(plain[first]), "+f"(plain[first + 1])
            : "r"(pair(2 * l, TWICE_1024)), "r"(pair(2 * l + 1, TWICE_1024)), "r"(TWICE_ONE), "r"(a.at[2 * l]), "r"(a.at[2 * l + 1]));
      }
    }
  }
#else
  template <typename Row, typename Pair> DEVICE void add(Row row, Pair pair) {
    LANES(ROWS) {
      const auto a = bits_as<Pack<u32, 4>>(row(l));
      UNROLL for (int at = 0; at < 4; ++at) {
        weighted[l] = pair_dot(a.at[at], pair(at, TWICE_1024), weighted[l]);
        plain[l] = pair_dot(a.at[at], TWICE_ONE, plain[l]);
      }
    }
  }
#endif
};

// `prepare` runs once the kernel before has finished, and before `activations` is called. `finish` takes the sums
// of WAYS neighbouring columns.
template <typename T, int BITS, int BLOCK, int UNITS, int ROWS, int WAYS, int TILES, int DEPTH, int THREADS, bool CONSTANT,
          typename Index, typename Prepare, typename Activations, typename Words, typename Scale, typename Zero, typename Finish>
DEVICE void stream_weights(Index groups, Index rows, Index columns, Prepare prepare, Activations activations, Words words,
                           Scale scale, Zero zero, Finish finish) {
  // A run is the part of a unit that has one scale.
  constexpr int UNIT = 128 / BITS, RUN = BLOCK < UNIT ? BLOCK : UNIT, CHUNK = 16 / sizeof(T);
  constexpr int TURNS = (UNITS + 3) / 4, SLICES = (TURNS + DEPTH - 1) / DEPTH, WAVES = THREADS / 32;
  constexpr bool RAGGED = UNITS % (4 * DEPTH) != 0;
  SHARED float partial[SLICES][ROWS][TILES * 8];

  const u32 down = quotient<Index>(rows + ROWS - 1, ROWS), across = quotient<Index>(columns + 8 * TILES - 1, 8 * TILES);
  if (workgroup_id() >= (u32)groups * down * across) return;
  const Index g = workgroup_id() / down / across, first_row = workgroup_id() % down * ROWS;
  const Index first_column = workgroup_id() / down % across * (8 * TILES);
  const u32 items = least<u32>(quotient<Index>(columns - first_column + 7, 8), TILES) * SLICES;
  const u32 wave = wave_id(), own_column = thread_id() % 32 / 4, own_unit = thread_id() % 4;

  struct Turn {
    Pack<u32, 4> packed;
    decltype(scale(0, 0, 0)) scales[UNIT / RUN];
    decltype(zero(0, 0, 0)) zeros[UNIT / RUN];
  } held[DEPTH] = {};
  auto exists = [&](u32 item, int turn) LAMBDA { return !RAGGED || item % SLICES * DEPTH + turn < TURNS; };
  auto wanted_unit = [&](u32 item, int turn) LAMBDA { return (item % SLICES * DEPTH + turn) * 4 + own_unit; };
  auto unit_of = [&](u32 item, int turn) LAMBDA -> Index {
    return UNITS % 4 == 0 ? wanted_unit(item, turn) : least<u32>(wanted_unit(item, turn), UNITS - 1);
  };
  auto request = [&](u32 item, int turn) LAMBDA {
    if (item >= items || !exists(item, turn)) return;
    const Index column = least<Index>(first_column + item / SLICES * 8 + own_column, columns - 1), unit = unit_of(item, turn);
    held[turn].packed = words(g, column, unit);
    LANES(UNIT / RUN) {
      const Index block = quotient<Index>(unit * UNIT + l * RUN, BLOCK);
      held[turn].scales[l] = scale(g, column, block), held[turn].zeros[l] = zero(g, column, block);
    }
  };

  // Weights do not depend on the kernel before, so their first slices need not wait for it.
  if (!CONSTANT) await_predecessor();
  LANES(DEPTH) request(wave, l);
  if (CONSTANT) await_predecessor();
  admit_successor();
  prepare(g);

  _Pragma("unroll 1") for (u32 item = wave; item < items; item += WAVES) {
    float sums[ROWS] = {};
    UNROLL for (int turn = 0; turn < DEPTH; ++turn) {
      if (exists(item, turn)) UNROLL for (int run = 0; run < UNIT / RUN; ++run) {
        BlockSums<T, ROWS> block;
        UNROLL for (int k = run * RUN; k < (run + 1) * RUN; k += CHUNK) {
          const Index chunk = unit_of(item, turn) * (UNIT / CHUNK) + k / CHUNK;
          auto row = [&](Index row) LAMBDA { return activations(g, least<Index>(first_row + row, rows - 1), chunk); };
          block.add(row, [&](int pair, u32 set) LAMBDA {
            const int bit = (k / 2 + pair) * BITS;
            return mask_and_set(held[turn].packed.at[bit / 16] >> bit % 16, ((1 << BITS) - 1) * 0x10001, set);
          });
        }
        const float factor = widen(held[turn].scales[run].at[0]), offset = widen(held[turn].zeros[run].at[0]) + block.OFFSET;
        if (UNITS % 4 == 0 || wanted_unit(item, turn) < UNITS) LANES(ROWS) sums[l] += factor * (block.weighted[l] - offset * block.plain[l]);
      }
      request(item + WAVES, turn);
    }
    LANES(ROWS) {
      const float sum = fold_lanes<1, 4, float>(sums[l], [&](float a, float b) { return a + b; });
      if (own_unit == 0) partial[item % SLICES][l][item / SLICES * 8 + own_column] = sum;
    }
  }

  barrier();
  constexpr int RESULTS = 8 * TILES / WAYS;
  _Pragma("unroll 1") for (u32 at = thread_id(); at < ROWS * RESULTS; at += THREADS) {
    const Index row = first_row + at / RESULTS, result = quotient<Index>(first_column, WAYS) + at % RESULTS;
    if (row >= rows || result * WAYS >= columns) continue;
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
