
// A convolution whose tile is a rectangle of pixels, 16 wide. Each step brings a few channels of the patch of the
// input that the rectangle sees, once for all taps, and the weights of every tap. `plan/patch.rs` describes C.

template <typename Fetch> struct Pitched {
  Fetch fetch;
};

// Rows are an odd number of chunks apart, so that any eight in a row cover all the banks.
template <typename Tile, typename Index, typename Fetch> struct Feed<Tile, Index, Pitched<Fetch>> {
  static constexpr int COUNT = Tile::ROWS * Tile::CHUNKS, TURNS = (COUNT + Tile::THREADS - 1) / Tile::THREADS;
  static constexpr bool WRITES_AT_START = ASYNC_COPIES;

  Pitched<Fetch> source;
  Index g, first_row, last_row;
  HeldChunk held[TURNS];

  template <typename Visit> DEVICE static void each(char* tile, Visit visit) {
    UNROLLED(TURNS) {
      const u32 at = thread_id() + e * Tile::THREADS, row = at / Tile::CHUNKS, chunk = at % Tile::CHUNKS;
      if ((e + 1) * Tile::THREADS <= COUNT || at < COUNT) visit(e, row, chunk, tile + row * Tile::PITCH + 16 * chunk);
    }
  }

  DEVICE void prime() {}

  DEVICE void start(char* tile, Index step) {
    step = uniform(step);
    each(tile, [&](int turn, u32 row, u32 chunk, char* place)
                   LAMBDA { start_copy(source.fetch(g, first_row, row, step, chunk), held[turn], place); });
  }

  DEVICE void finish(char* tile) {
    each(tile, [&](int turn, u32, u32, char* place)
                   LAMBDA { finish_copy((decltype(source.fetch(0, 0, 0, 0, 0))*)nullptr, held[turn], place); });
  }
};

// A wave has TILES_M neighbouring lines of the rectangle.
template <typename C> struct PatchEngine : MmaEngine<C> {
  using MmaEngine<C>::acc;
  static constexpr int TILES_M = MmaEngine<C>::TILES_M, TILES_N = MmaEngine<C>::TILES_N, CHUNKS = C::A::CHUNKS;
  static constexpr int PIXEL_BYTES = C::A::PITCH, LINE_BYTES = C::PATCH_WIDTH * PIXEL_BYTES, STRIDE = C::STRIDE;
  static constexpr bool UNROLLS_STAGES = false;

  // Multiplies by the weights' chunks `chunk` and the next.
  template <typename Line> DEVICE void multiply(const char* b, int chunk, Line line) {
    UNROLL for (int j = 0; j < TILES_N; ++j) {
      const char* const block = b + 16 * (this->wave_n * TILES_N + j) * C::B::PITCH + 16 * chunk;
      const Fragment weights =
          gather_b([&](u32 row, u32 half) LAMBDA { return block + row * C::B::PITCH + 16 * half; });
      UNROLLED(TILES_M) this->accumulate(line(e), weights, acc[e][j]);
    }
  }

  DEVICE void step(const char* a, const char* b) {
    a += this->wave_m * (TILES_M * STRIDE * LINE_BYTES);
    if constexpr (CHUNKS % 2 == 0) {
      // Each line of the patch is read once for all the taps of a column.
      constexpr int LINES = (TILES_M - 1) * STRIDE + C::TAPS_Y;
      UNROLL for (int x = 0; x < C::TAPS_X; ++x) UNROLL for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
        Fragment lines[LINES];
        UNROLLED(LINES) {
          const char* const first = a + e * LINE_BYTES + x * PIXEL_BYTES + 16 * chunk;
          lines[e] =
              gather_a([&](u32 row, u32 half) LAMBDA { return first + row * (STRIDE * PIXEL_BYTES) + 16 * half; });
        }
        UNROLL for (int y = 0; y < C::TAPS_Y; ++y) {
          multiply(b, (y * C::TAPS_X + x) * CHUNKS + chunk, [&](int line) LAMBDA { return lines[line * STRIDE + y]; });
        }
        UNROLLED(TILES_M* TILES_N) settle(acc[e / TILES_N][e % TILES_N]);
      }
    } else {
      constexpr int DEPTH = C::TAPS_Y * C::TAPS_X * CHUNKS;
      auto offset = [&](int chunk) LAMBDA {
        return chunk / CHUNKS / C::TAPS_X * LINE_BYTES + chunk / CHUNKS % C::TAPS_X * PIXEL_BYTES + chunk % CHUNKS * 16;
      };
      UNROLL for (int chunk = 0; chunk < DEPTH; chunk += 2) {
        Fragment lines[TILES_M];
        UNROLLED(TILES_M) {
          lines[e] = gather_a([&](u32 row, u32 half) LAMBDA {
            const char* const own = a + e * (STRIDE * LINE_BYTES) + row * (STRIDE * PIXEL_BYTES) + offset(chunk);
            // Past the depth the weights are zeros, and serve for both operands.
            return chunk + 1 == DEPTH && half ? b + 16 * DEPTH : own + half * (offset(chunk + 1) - offset(chunk));
          });
        }
        multiply(b, chunk, [&](int line) LAMBDA { return lines[line]; });
        UNROLLED(TILES_M* TILES_N) settle(acc[e / TILES_N][e % TILES_N]);
      }
    }
  }
};

// To `gemm`, each rectangle is BLOCK_M rows.
template <typename C, typename Index, typename Enter, typename FetchA, typename FetchB, typename Finish>
DEVICE void convolve(Index groups, Index images, Index height, Index width, Index n, Index steps, Enter enter,
                     FetchA fetch_a, FetchB fetch_b, Finish finish) {
  constexpr int LINES = C::BLOCK_M / 16, TILES_M = LINES / C::WAVES_M, STRIDE = C::STRIDE;
  const u32 tiles_y = quotient<Index>(height + LINES - 1, LINES), tiles_x = quotient<Index>(width + 15, 16);
  Index image, top, left;
  auto place = [&](Index g, Index first_row) LAMBDA {
    const u32 tile = quotient<Index>(first_row, C::BLOCK_M);
    image = tile / tiles_x / tiles_y, top = tile / tiles_x % tiles_y * LINES, left = tile % tiles_x * 16;
    return enter(g, first_row);
  };
  // A pixel of the patch is some tap of some window. One that no window sees repeats another.
  auto pixels = [&](Index g, Index, u32 pixel, Index step, u32 chunk) LAMBDA {
    const Index down = top * STRIDE + pixel / C::PATCH_WIDTH, along = left * STRIDE + pixel % C::PATCH_WIDTH;
    const Index y = least(quotient<Index>(down, STRIDE), height - 1),
                x = least(quotient<Index>(along, STRIDE), width - 1);
    return fetch_a(g, image, y, x, least<Index>(down - y * STRIDE, C::TAPS_Y - 1),
                   least<Index>(along - x * STRIDE, C::TAPS_X - 1), step, chunk);
  };
  auto weights = [&](Index g, Index first_row, u32 row, Index step, u32 chunk) LAMBDA {
    const Index wanted = first_row + row_at<C::B::RUN>(row);
    return unless_repeated(fetch_b(g, least(wanted, n - 1), step, chunk / C::A::CHUNKS, chunk % C::A::CHUNKS),
                           wanted >= n);
  };
  gemm<C, PatchEngine<C>, Index>(
      groups, images * tiles_y * tiles_x * C::BLOCK_M, n, steps, place, Pitched<decltype(pixels)>{pixels},
      Pitched<decltype(weights)>{weights}, [&](Index g, Index row, Index item, const auto* acc, auto keep) LAMBDA {
        const u32 block = (u32)row / 16 % LINES;
        const Index y = top + block % C::WAVES_M * TILES_M + block / C::WAVES_M, x = left + (u32)row % 16;
        finish(g, (image * height + least(y, height - 1)) * width + least(x, width - 1), item, acc,
               [&]() LAMBDA { return keep() && y < height && x < width; });
      });
}
