
// How operands reach shared memory, and how finished sums leave it.

// A chunk that a prologue has computed.
template <typename T, int N> DEVICE void start_copy(const Pack<T, N>& source, HeldChunk& held, char*) { held = {bits_as<Chunk>(source), true}; }
template <typename T, int N> DEVICE void finish_copy(Pack<T, N>*, const HeldChunk& held, char* destination) { *(Chunk*)destination = held.bits; }

// Brings one operand's tiles to shared memory. With ACROSS, neighbouring threads take neighbouring rows. A feed
// is primed once, and then starts and finishes each step in order.
template <int ROWS, int ROW_BYTES, int THREADS, bool ACROSS, typename Index, typename Fetch> struct Feed {
  static constexpr int CHUNKS = ROW_BYTES / 16, EACH = ROWS * CHUNKS / THREADS;
  static_assert(EACH * THREADS == ROWS * CHUNKS, "threads must share a tile's chunks equally");

  Fetch fetch;
  Index g, first_row, last_row;
  HeldChunk held[EACH];

  DEVICE static u32 row(int turn) { return ACROSS ? thread_id() % ROWS : thread_id() / CHUNKS + turn * (THREADS / CHUNKS); }
  DEVICE static u32 chunk(int turn) { return ACROSS ? thread_id() / ROWS + turn * (THREADS / ROWS) : thread_id() % CHUNKS; }
  DEVICE static char* place(char* tile, int turn) { return tile + chunk_offset<ROW_BYTES>(row(turn), chunk(turn)); }

  DEVICE void prime() {}

  // Rows past the operand's end repeat its last; their sums are never stored.
  DEVICE void start(char* tile, Index step) {
    step = uniform(step);
    LANES(EACH) start_copy(fetch(g, least<Index>(first_row + row(l), last_row), step, chunk(l)), held[l], place(tile, l));
  }

  DEVICE void finish(char* tile) { LANES(EACH) finish_copy((decltype(fetch(0, 0, 0, 0))*)nullptr, held[l], place(tile, l)); }

  // Brings the only step of an operand. If its rows fit one turn, the others are cleared and not fetched.
  DEVICE void bring(char* tile) {
    if (EACH == 1 || last_row - first_row >= THREADS / CHUNKS) return start(tile, 0), finish(tile);
    start_copy(fetch(g, least<Index>(first_row + row(0), last_row), 0, chunk(0)), held[0], place(tile, 0));
    LANES(EACH - 1) *(Chunk*)place(tile, l + 1) = Chunk{};
    finish_copy((decltype(fetch(0, 0, 0, 0))*)nullptr, held[0], place(tile, 0));
  }
};

// Runs `one` N times, each inside the one before it, between that one's loads and its stores.
template <int N, int AT = 0, typename One> DEVICE void nest(One one) {
  if constexpr (AT < N) one(AT, [&]() LAMBDA { nest<N, AT + 1>(one); });
}

// Hands each WIDTH neighbouring sums of a finished tile to `finish`, up to BATCH such items at once.
template <typename Engine, int WIDTH, int BATCH, typename Index, typename Finish>
DEVICE void drain(Engine& engine, char* shared, Index g, Index first_row, Index first_column, Index rows, Index columns, Finish finish) {
  typedef typename Engine::Sum Sum;
  constexpr int ITEMS = Engine::COLUMNS / WIDTH, SLICE = Engine::PASS_ROWS * Engine::PITCH, ALL = Engine::PASS_ROWS * ITEMS;
  constexpr int TOGETHER = ALL % (BATCH * Engine::THREADS) == 0 ? BATCH : BATCH > 1 && ALL % (2 * Engine::THREADS) == 0 ? 2 : 1;
  Sum* const spilled = (Sum*)shared;
  const Index first_item = quotient<Index>(first_column, WIDTH);
  const u32 last_right = least<Index>(quotient<Index>(columns, WIDTH) - first_item, ITEMS) - 1;
  // The loops stay rolled, so that the epilogue's code appears once for each item of a batch.
  _Pragma("unroll 1") for (int pass = 0; pass < Engine::PASSES && first_row + pass * Engine::PASS_ROWS < rows; ++pass) {
    barrier();
    engine.spill(pass, spilled);
    barrier();
    const Index top = first_row + pass * Engine::PASS_ROWS;
    const u32 last_down = least<Index>(rows - top, Engine::PASS_ROWS) - 1;
    _Pragma("unroll 1") for (u32 first = thread_id(); first < ALL; first += TOGETHER * Engine::THREADS) {
      if (first / ITEMS > last_down) continue;
      nest<TOGETHER>([&](int turn, auto others) LAMBDA {
        const u32 at = first + turn * Engine::THREADS;
        // An item outside the result repeats one inside, and stores nothing.
        const u32 down = least<u32>(at / ITEMS, last_down), right = least<u32>(at % ITEMS, last_right);
        const bool inside = down == at / ITEMS && right == at % ITEMS;
        const Sum* const source = spilled + down * Engine::PITCH + right * WIDTH;
        Pack<Sum, WIDTH> sums = load_pack<WIDTH>(source);
        UNROLL for (int slice = 1; slice < Engine::SLICES; ++slice) {
          const Pack<Sum, WIDTH> more = load_pack<WIDTH>(source + slice * SLICE);
          LANES(WIDTH) sums.at[l] += more.at[l];
        }
        finish(g, top + down, first_item + right, sums.at, [&]() LAMBDA { return others(), inside; });
      });
    }
  }
}
