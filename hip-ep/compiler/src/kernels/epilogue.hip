
// How a finished tile leaves the accumulators: through LDS, so that threads store along rows, or directly.

// Runs `one` N times, each inside the one before it, between that one's loads and its stores.
template <int N, int AT = 0, typename One> DEVICE void nest(One one) {
  if constexpr (AT < N) one(AT, [&]() LAMBDA { nest<N, AT + 1>(one); });
}

// An item of 32 bytes takes two reads. Every second four threads take theirs in the other order, and so in other banks.
template <int N, typename T> DEVICE Pack<T, N> load_item(const T* source, u32 item) {
  if constexpr (N * sizeof(T) != 32) {
    return load_pack<N>(source);
  } else {
    const u32 swapped = item / 4 % 2;
    const Pack<T, N / 2> first = load_pack<N / 2>(source + swapped * (N / 2)),
                         second = load_pack<N / 2>(source + (1 - swapped) * (N / 2));
    Pack<T, N> both;
    UNROLLED(N / 2)
      both.at[e] = swapped ? second.at[e] : first.at[e], both.at[N / 2 + e] = swapped ? first.at[e] : second.at[e];
    return both;
  }
}

// Hands each VECTOR neighbouring results to `finish`, BATCH such items at once. `plan/tile.rs` describes E.
template <typename E, typename Index, typename Engine, typename Finish>
DEVICE void epilogue(Engine& engine, char* lds, Index g, Index first_m, Index first_n, Index m, Index n,
                     Finish finish) {
  typedef typename Engine::Acc Acc;
  constexpr int ITEMS = E::COLUMNS / E::VECTOR, PASS_ITEMS = E::ROWS * ITEMS;
  Acc* const staged = (Acc*)lds;
  const Index first_item = quotient<Index>(first_n, E::VECTOR);
  const u32 last_item = least<Index>(quotient<Index>(n, E::VECTOR) - first_item, ITEMS) - 1;
  // The loops stay rolled, so that the epilogue's code appears once for each item of a batch.
  UNROLL_BY(1) for (int pass = 0; pass < E::PASSES && first_m + pass * E::ROWS < m; ++pass) {
    lds_barrier();
    engine.write_pass(pass, staged);
    lds_barrier();
    const Index top = first_m + pass * E::ROWS;
    const u32 last_row = least<Index>(m - top, E::ROWS) - 1;
    UNROLL_BY(1) for (u32 first = thread_id(); first < PASS_ITEMS; first += E::BATCH * E::THREADS) {
      if (first / ITEMS > last_row) continue;
      nest<E::BATCH>([&](int turn, auto others) LAMBDA {
        const u32 at = first + turn * E::THREADS;
        // An item outside the result repeats one inside, and stores nothing.
        const u32 row = least<u32>(at / ITEMS, last_row), item = least<u32>(at % ITEMS, last_item);
        const bool inside = row == at / ITEMS && item == at % ITEMS;
        const Acc* const source = staged + row * E::PITCH + item * E::VECTOR;
        Pack<Acc, E::VECTOR> acc = load_item<E::VECTOR>(source, item);
        UNROLL for (int slice = 1; slice < E::SLICES; ++slice) {
          const Pack<Acc, E::VECTOR> more = load_item<E::VECTOR>(source + slice * (E::ROWS * E::PITCH), item);
          UNROLLED(E::VECTOR) acc.at[e] += more.at[e];
        }
        finish(g, top + row, first_item + item, acc.at, [&]() LAMBDA { return others(), inside; });
      });
    }
  }
}

// The same with no barrier, where `row_at` has given each thread whole items. Its stores are shorter, its code longer.
template <typename E, typename Index, typename Engine, typename Finish>
DEVICE void direct_epilogue(Engine& engine, Index g, Index first_m, Index first_n, Index m, Index n, Finish finish) {
  typedef typename Engine::Acc Acc;
  constexpr int SLOTS = ROW_LANES / 2, HELD = 16 / ROW_LANES, ITEMS = Engine::TILES_N * HELD / E::VECTOR;
  const Index last_item = quotient<Index>(n, E::VECTOR) - 1;
  const Index first_item = quotient<Index>(first_n, E::VECTOR) + engine.wave_n * (ITEMS * ROW_LANES) + row_lane();
  UNROLL_BY(1) for (int pass = 0; pass < E::PASSES; ++pass) {
    const Index top = first_m + pass * E::ROWS + 16 * engine.wave_m;
    if (top >= m) return;
    UNROLL for (int first = 0; first < ITEMS * SLOTS; first += E::BATCH) {
      nest<E::BATCH>([&](int turn, auto others) LAMBDA {
        const int slot = (first + turn) % SLOTS, own = (first + turn) / SLOTS;
        const Index row = top + held_row(slot), item = first_item + own * ROW_LANES;
        Acc acc[E::VECTOR];
        UNROLLED(E::VECTOR) {
          const int rank = own * E::VECTOR + e;
          acc[e] = bits_as<Acc>(held_at(engine.acc[0][rank / HELD], slot, rank % HELD));
        }
        finish(g, least(row, m - 1), least(item, last_item), acc,
               [&]() LAMBDA { return others(), row < m && item <= last_item; });
      });
    }
    engine.end_pass();
  }
}
