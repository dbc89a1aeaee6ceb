
// How operands reach LDS, and leave it.

// Sixteen rows of a tile from `first`, and 32 bytes of its depth from chunk `chunk`.
template <int ROW_BYTES> DEVICE auto block_at(const char* tile, u32 first, u32 chunk) {
  return [=](u32 row, u32 half)
             LAMBDA { return tile + (first * ROW_BYTES + chunk_offset<ROW_BYTES>(row, chunk + half)); };
}
template <int ROW_BYTES> DEVICE Fragment load_a(const char* tile, u32 first, u32 chunk) {
  return gather_a(block_at<ROW_BYTES>(tile, first, chunk));
}
template <int ROW_BYTES> DEVICE Fragment load_b(const char* tile, u32 first, u32 chunk) {
  return gather_b(block_at<ROW_BYTES>(tile, first, chunk));
}

// The row of an operand that lies at `position` in its tile. With a RUN, their order gives each thread of a product the
// sums of so many neighbouring columns.
template <int RUN> DEVICE u32 row_at(u32 position) {
  if constexpr (RUN == 0) {
    return position;
  } else {
    const u32 rank = position / 16 * (16 / ROW_LANES) + column_rank(position % 16);
    return (rank / RUN * ROW_LANES + column_lane(position % 16)) * RUN + rank % RUN;
  }
}

// A chunk that a prologue has computed.
template <typename T, int N> DEVICE void start_copy(const Pack<T, N>& source, HeldChunk& held, char*) {
  held = {bits_as<Chunk>(source), true};
}
template <typename T, int N> DEVICE void finish_copy(Pack<T, N>*, const HeldChunk& held, char* destination) {
  *(Chunk*)destination = held.bits;
}

// Brings one operand's tiles to LDS; `plan/tile.rs` describes the Tile. A feed is primed once, and then starts and
// finishes each step in order.
template <typename Tile, typename Index, typename Fetch> struct Feed {
  static constexpr int ROWS = Tile::ROWS, THREADS = Tile::THREADS, CHUNKS = Tile::ROW_BYTES / 16;
  static constexpr int TURNS = ROWS * CHUNKS / THREADS;
  static constexpr bool WRITES_AT_START = ASYNC_COPIES;
  static_assert(TURNS * THREADS == ROWS * CHUNKS, "threads must share a tile's chunks equally");

  Fetch fetch;
  Index g, first_row, last_row;
  HeldChunk held[TURNS];

  DEVICE static u32 row(int turn) {
    if constexpr (!Tile::ACROSS) return thread_id() / CHUNKS + turn * (THREADS / CHUNKS);
    else if constexpr (THREADS % ROWS == 0) return thread_id() % ROWS;
    else return (thread_id() + turn * THREADS) % ROWS;
  }
  DEVICE static u32 chunk(int turn) {
    if constexpr (!Tile::ACROSS) return thread_id() % CHUNKS;
    else if constexpr (THREADS % ROWS == 0) return thread_id() / ROWS + turn * (THREADS / ROWS);
    else return (thread_id() + turn * THREADS) / ROWS;
  }
  DEVICE static char* place(char* tile, int turn) {
    return tile + chunk_offset<Tile::ROW_BYTES>(row(turn), chunk(turn));
  }

  DEVICE void prime() {}

  // Rows past the operand's end repeat its last, or are zeros; their results are never stored.
  DEVICE void start(char* tile, Index step) {
    step = uniform(step);
    UNROLLED(TURNS) {
      const Index wanted = first_row + row_at<Tile::RUN>(row(e));
      start_copy(unless_repeated(fetch(g, least(wanted, last_row), step, chunk(e)), wanted > last_row), held[e],
                 place(tile, e));
    }
  }

  DEVICE void finish(char* tile) {
    UNROLLED(TURNS) finish_copy((decltype(fetch(0, 0, 0, 0))*)nullptr, held[e], place(tile, e));
  }

  // Brings the only step of an operand. If its rows fit one turn, the others are cleared and not fetched.
  DEVICE void bring(char* tile) {
    if (TURNS == 1 || last_row - first_row >= THREADS / CHUNKS) return start(tile, 0), finish(tile);
    start_copy(fetch(g, least<Index>(first_row + row(0), last_row), 0, chunk(0)), held[0], place(tile, 0));
    UNROLLED(TURNS - 1) *(Chunk*)place(tile, e + 1) = Chunk{};
    finish_copy((decltype(fetch(0, 0, 0, 0))*)nullptr, held[0], place(tile, 0));
  }
};
