
// A few rows of activations times quantised weights, each weight read once in a load of 16 bytes.
//
// A team of threads shares COLUMNS rows of weights, one unit of 16 bytes to a thread at a time. Within a block the
// sum of (q - zero) * a is the sum of q * a less zero times the sum of a, so the inner loop multiplies bare integers.

// Adds to `sum` the products of two activations with two integers, one in each half of `pair`, each plus OFFSET.
template <typename T> struct PairProduct {
  static constexpr float OFFSET = 0.0f;
  DEVICE static float add(const Pack<T, 16 / sizeof(T)>& a, int at, u32 pair, float sum) {
    return sum + widen(a.at[2 * at]) * (float)(pair & 0xffff) + widen(a.at[2 * at + 1]) * (float)(pair >> 16);
  }
  DEVICE static float add_plain(const Pack<T, 16 / sizeof(T)>& a, int at, float sum) {
    return sum + widen(a.at[2 * at]) + widen(a.at[2 * at + 1]);
  }
};

// An integer in the low bits of the half 1024 is 1024 more than itself.
template <> struct PairProduct<f16> {
  static constexpr float OFFSET = 1024.0f;
  DEVICE static float add(const Pack<f16, 8>& a, int at, u32 pair, float sum) {
    return pair_dot(bits_as<Pack<u32, 4>>(a).at[at], pair | 0x64006400, sum);
  }
  DEVICE static float add_plain(const Pack<f16, 8>& a, int at, float sum) {
    return pair_dot(bits_as<Pack<u32, 4>>(a).at[at], 0x3c003c00, sum);
  }
};

template <typename T, int BITS, int BLOCK, int ROWS, int COLUMNS, int TEAM, int THREADS, bool CONSTANT, typename Index,
          typename Activations, typename Words, typename Scale, typename Zero, typename Finish>
DEVICE void stream_weights(Index groups, Index rows, Index columns, Index units, Activations activations, Words words,
                           Scale scale, Zero zero, Finish finish) {
  typedef PairProduct<T> Product;
  // A run is the part of a unit that has one scale.
  constexpr int UNIT = 128 / BITS, RUN = BLOCK < UNIT ? BLOCK : UNIT, CHUNK = 16 / sizeof(T), SHARE = THREADS / TEAM * COLUMNS;
  const u32 down = quotient<Index>(rows + ROWS - 1, ROWS), across = quotient<Index>(columns + SHARE - 1, SHARE);
  if (workgroup_id() >= (u32)groups * down * across) return;
  const Index g = workgroup_id() / down / across, first_row = workgroup_id() % down * ROWS, member = thread_id() % TEAM;
  const Index first_column = workgroup_id() / down % across * SHARE + thread_id() / TEAM * COLUMNS;

  // A unit is loaded a turn before it is used. The first is on its way before the kernel before has finished.
  struct Unit {
    Pack<u32, 4> packed[COLUMNS];
    Pack<T, 1> scales[UNIT / RUN][COLUMNS], zeros[UNIT / RUN][COLUMNS];
  } next;
  auto request = [&](Index unit) LAMBDA {
    LANES(COLUMNS) {
      const Index column = least<Index>(first_column + l, columns - 1);
      next.packed[l] = words(g, column, unit);
      UNROLL for (int run = 0; run < UNIT / RUN; ++run) {
        const Index block = quotient<Index>(unit * UNIT + run * RUN, BLOCK);
        next.scales[run][l] = scale(g, column, block), next.zeros[run][l] = zero(g, column, block);
      }
    }
  };
  if (!CONSTANT) await_predecessor();
  if (member < units) request(member);
  if (CONSTANT) await_predecessor();
  admit_successor();

  float sums[ROWS * COLUMNS] = {};
  _Pragma("unroll 1") for (Index unit = member; unit < units; unit += TEAM) {
    const Unit now = next;
    if (unit + TEAM < units) request(unit + TEAM);
    UNROLL for (int run = 0; run < UNIT; run += RUN) {
      float scales[COLUMNS], zeros[COLUMNS];
      LANES(COLUMNS) scales[l] = widen(now.scales[run / RUN][l].at[0]), zeros[l] = widen(now.zeros[run / RUN][l].at[0]) + Product::OFFSET;
      UNROLL for (int row = 0; row < ROWS; ++row) {
        float plain = 0.0f, products[COLUMNS] = {};
        UNROLL for (int k = run; k < run + RUN; k += CHUNK) {
          const Pack<T, CHUNK> a = activations(g, least<Index>(first_row + row, rows - 1), unit * (UNIT / CHUNK) + k / CHUNK);
          UNROLL for (int at = 0; at < CHUNK / 2; ++at) {
            const int bit = (k / 2 + at) * BITS;
            plain = Product::add_plain(a, at, plain);
            LANES(COLUMNS) products[l] = Product::add(a, at, now.packed[l].at[bit / 16] >> bit % 16 & ((1 << BITS) - 1) * 0x10001, products[l]);
          }
        }
        LANES(COLUMNS) sums[row * COLUMNS + l] += scales[l] * (products[l] - zeros[l] * plain);
      }
    }
  }

  fold_team<THREADS, TEAM, 1, ROWS * COLUMNS, float>(sums, [&](float a, float b) { return a + b; });
  for (Index at = member; at < ROWS * COLUMNS; at += TEAM) {
    float sum = 0.0f;
    LANES(ROWS * COLUMNS) if (l == at) sum = sums[l];
    const Index row = first_row + at / COLUMNS, column = first_column + at % COLUMNS;
    if (row < rows && column < columns) finish(g, row, column, &sum);
  }
}
