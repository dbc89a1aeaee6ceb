
// Depthwise convolution. A thread computes VECTOR channels of a block of pixels, and loads each input and each weight
// once for them. Its pixels are GAP apart, so that under dilation too they share inputs. `plan/depthwise.rs` describes
// C, and its two axes, C::Rows and C::Columns.

// A thread's place along one axis.
template <typename A, typename Index> struct Strip {
  // The inputs that its outputs need for UNROLLED taps.
  static constexpr int REACH = (A::BLOCK - 1) * A::SHIFT + A::UNROLLED_TAPS;
  Index first, outputs, inputs, before;

  DEVICE static Index tiles(Index outputs) {
    return quotient<Index>(outputs + A::BLOCK * A::GAP - 1, A::BLOCK * A::GAP) * A::GAP;
  }
  DEVICE static Index start(Index tile) {
    return quotient<Index>(tile, A::GAP) * (A::BLOCK * A::GAP) + residue<Index>(tile, A::GAP);
  }
  DEVICE Index output(int at) const { return first + at * A::GAP; }
  DEVICE Index input(int at) const { return first * A::STRIDE - before + (Index)at * A::DILATION; }
  DEVICE bool has(Index input) const { return as_unsigned(input) < as_unsigned(inputs); }
  // Whether a tap that comes `offset` after `first_tap` is one of those that are unrolled.
  DEVICE static bool counts(int first_tap, int offset) {
    return offset >= 0 && offset < A::UNROLLED_TAPS &&
           (A::TAPS % A::UNROLLED_TAPS == 0 || first_tap + offset < A::TAPS);
  }
};

DEVICE float multiply_add(float a, float b, float c) { return op_fma(a, b, c); }
DEVICE double multiply_add(double a, double b, double c) { return a * b + c; }
DEVICE i32 multiply_add(i32 a, i32 b, i32 c) { return (u32)a * (u32)b + (u32)c; }

// A selection, since a product with zero would let an infinity through.
template <typename T, int N> DEVICE Pack<T, N> or_zeros(Pack<T, N> pack, bool present) {
  typedef typename Word<sizeof(T) * N>::Type Bits;
  return bits_as<Pack<T, N>>(present ? bits_as<Bits>(pack) : Bits{});
}

// Finishes each pixel inside the one before it, so that all their loads come before any store.
template <int COUNT, int AT = 0, typename One> DEVICE void finish_pixels(One one) {
  if constexpr (AT < COUNT) one(AT, [&]() LAMBDA { finish_pixels<COUNT, AT + 1>(one); });
}

// Each of `sizes` has the number of outputs, of inputs, and of the zeros before those: for rows, then for columns.
template <typename C, typename Index, typename Input, typename Weight, typename Finish>
DEVICE void depthwise(Index batch, const Index (&sizes)[2][3], Input input, Weight weight, Finish finish) {
  typedef typename C::Rows Y;
  typedef typename C::Columns X;
  typedef Strip<Y, Index> Rows;
  typedef Strip<X, Index> Columns;
  constexpr int VECTOR = C::VECTOR, GROUPS = C::CHANNELS / VECTOR / C::LANES;

  // Neighbouring threads take a few lines' worth of channels, then the next columns, which need the same inputs.
  const Index tiles_y = Rows::tiles(sizes[0][0]), tiles_x = Columns::tiles(sizes[1][0]);
  const i64 thread = (i64)workgroup_id() * C::THREADS + thread_id();
  if (thread >= (i64)batch * tiles_y * tiles_x * (GROUPS * C::LANES)) return;
  Index rest = thread;
  auto take = [&](Index count) LAMBDA {
    const Index taken = residue(rest, count);
    rest = quotient(rest, count);
    return taken;
  };
  const Index lane = take(C::LANES), tile_x = take(tiles_x), tile_y = take(tiles_y);
  const Index item = take(GROUPS) * C::LANES + lane, image = rest;
  const Rows rows = {Rows::start(tile_y), sizes[0][0], sizes[0][1], sizes[0][2]};
  const Columns columns = {Columns::start(tile_x), sizes[1][0], sizes[1][1], sizes[1][2]};

  typedef decltype(widen(weight(0, 0, 0).at[0])) Acc;
  Acc acc[Y::BLOCK][X::BLOCK][VECTOR] = {};
  // Padding is loaded from the first row or column, so that no load waits behind a branch.
  const int taps_x = rows.inputs > 0 && columns.inputs > 0 ? X::TAPS : 0;
  UNROLL_BY(1) for (int first_x = 0; first_x < taps_x; first_x += X::UNROLLED_TAPS) {
    UNROLL_BY(1) for (int first_y = 0; first_y < Y::TAPS; first_y += Y::UNROLLED_TAPS) {
      decltype(weight(0, 0, 0)) weights[X::UNROLLED_TAPS][Y::UNROLLED_TAPS];
      UNROLL for (int j = 0; j < Columns::REACH; ++j) {
        if (j < X::UNROLLED_TAPS)
          UNROLLED(Y::UNROLLED_TAPS)
            weights[j][e] = weight(least(first_y + e, Y::TAPS - 1), least(first_x + j, X::TAPS - 1), item);
        const Index x = columns.input(first_x + j);
        UNROLL for (int i = 0; i < Rows::REACH; ++i) {
          const Index y = rows.input(first_y + i);
          const bool has_y = rows.has(y), has_x = columns.has(x);
          const auto pixel = or_zeros(input(image, has_y ? y : 0, has_x ? x : 0, item), has_y && has_x);
          UNROLL for (int own = 0; own < Y::BLOCK * X::BLOCK; ++own) {
            const int row = own / X::BLOCK, column = own % X::BLOCK;
            const int tap_y = i - row * Y::SHIFT, tap_x = j - column * X::SHIFT;
            if (!Rows::counts(first_y, tap_y) || !Columns::counts(first_x, tap_x)) continue;
            UNROLLED(VECTOR)
              acc[row][column][e] =
                  multiply_add(widen(pixel.at[e]), widen(weights[tap_x][tap_y].at[e]), acc[row][column][e]);
          }
        }
      }
    }
  }

  // A pixel outside the result repeats one inside, and stores nothing.
  finish_pixels<Y::BLOCK * X::BLOCK>([&](int own, auto others) LAMBDA {
    const Index y = rows.output(own / X::BLOCK), x = columns.output(own % X::BLOCK);
    const bool inside = y < rows.outputs && x < columns.outputs;
    finish(image, least(y, rows.outputs - 1), least(x, columns.outputs - 1), item, acc[own / X::BLOCK][own % X::BLOCK],
           [&]() LAMBDA { return others(), inside; });
  });
}
