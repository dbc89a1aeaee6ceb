
// A few long rows times a few long columns. A workgroup takes one row and WAYS neighbouring columns, and all its loads
// are in flight at once. `plan/dot.rs` describes C.
template <typename C, typename Index, typename Enter, typename A, typename B, typename Finish>
DEVICE void dot(Index rows, Index items, Enter enter, A a, B b, Finish finish) {
  constexpr int WAYS = C::WAYS, THREADS = C::THREADS, CHUNKS = C::CHUNKS, TURNS = (CHUNKS + THREADS - 1) / THREADS;
  SHARED float partial[WAYS][THREADS / WAVE_SIZE];
  if (workgroup_id() >= (u32)(rows * items)) return;
  const Index row = workgroup_id() % (u32)rows, item = workgroup_id() / (u32)rows;
  // Threads past the end of a row repeat its last chunk.
  auto chunk = [&](int turn) LAMBDA -> Index { return least<u32>(turn * THREADS + thread_id(), CHUNKS - 1); };

  // Weights do not depend on the kernel before, so they need not wait for it.
  if (!C::B_CONSTANT) await_predecessor();
  admit_successor();
  enter(0, row);
  Pack<typename C::Element, 8> own[TURNS], columns[TURNS][WAYS];
  UNROLL for (int turn = 0; turn < TURNS; ++turn) UNROLLED(WAYS) columns[turn][e] = b(0, item * WAYS + e, chunk(turn));
  if (C::B_CONSTANT) await_predecessor();
  UNROLLED(TURNS) own[e] = a(0, row, chunk(e));

  float sums[WAYS] = {};
  UNROLL for (int way = 0; way < WAYS; ++way) {
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      float sum = 0.0f;
      UNROLLED(8) sum += widen(own[turn].at[e]) * widen(columns[turn][way].at[e]);
      if (turn * THREADS + thread_id() < CHUNKS) sums[way] += sum;
    }
    sums[way] = fold_lanes<1, WAVE_SIZE, float>(sums[way], [&](float x, float y) { return x + y; });
    if (thread_id() % WAVE_SIZE == 0) partial[way][thread_id() / WAVE_SIZE] = sums[way];
  }
  barrier();
  if (thread_id() != 0) return;
  UNROLL for (int wave = 1; wave < THREADS / WAVE_SIZE; ++wave) UNROLLED(WAYS) sums[e] += partial[e][wave];
  finish(0, row, item, sums, [] { return true; });
}
