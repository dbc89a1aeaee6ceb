
// A recurrent layer. A workgroup takes BLOCK_N units of BLOCK_M sequences in one direction, and a team of lanes shares
// each unit's sums. One that has all the units goes through SPAN steps in a turn; else a turn is one phase of one step.
// Between turns the states lie in the workspace. `plan/rnn.rs` describes C, and Cell says
// which gates and how many states each phase has.

template <int N> struct Constant {
  static constexpr int VALUE = N;
};

template <int FIRST, int END, typename Body> DEVICE void for_constants(Body body) {
  if constexpr (FIRST < END) {
    body(Constant<FIRST>());
    for_constants<FIRST + 1, END>(body);
  }
}

// Adds each of COUNT sums over a team, and gives a member the total whose number is its own, modulo COUNT. Each
// exchange halves the sums that a lane goes on with.
template <int TEAM, int COUNT> DEVICE float deal_totals(const float (&sums)[COUNT], u32 member) {
  float kept[COUNT];
  UNROLLED(COUNT) kept[e] = sums[e];
  for_constants<0, 5>([&](auto level) LAMBDA {
    constexpr int HALF = COUNT >> (decltype(level)::VALUE + 1);
    if constexpr (HALF > 0) {
      const bool is_upper = member & HALF;
      UNROLLED(HALF) {
        const float lower = kept[e], upper = kept[HALF + e];
        kept[e] = (is_upper ? upper : lower) + exchange<HALF>(is_upper ? lower : upper);
      }
    }
  });
  return fold_lanes<COUNT, TEAM, float>(kept[0], [&](float a, float b) { return a + b; });
}

// Runs the phases from FIRST up to END, of each step from `begin` up to `end`.
template <typename C, typename Cell, int FIRST, int END, typename Index, typename Weight, typename Start,
          typename Starts, typename Given, typename Update, typename Finish, typename Last>
DEVICE void run_phases(float* lds, float* workspace, u64 turn, Index begin, Index end, Index steps, Index directions,
                       Index batch, Weight weight, Start start, Starts starts, Given given, Update update,
                       Finish finish, Last last) {
  constexpr int UNITS = C::UNITS, TEAM = C::TEAM, VECTOR = C::VECTOR, BLOCK_M = C::BLOCK_M;
  constexpr int BLOCK_N = C::THREADS / TEAM, TILES_N = (UNITS + BLOCK_N - 1) / BLOCK_N;
  constexpr int ITEMS = UNITS / VECTOR, SLICES = (ITEMS + TEAM - 1) / TEAM;
  constexpr int FIRST_GATE = Cell::first_gate(FIRST), GATES = Cell::first_gate(END) - FIRST_GATE;
  const u32 tiles_m = quotient<Index>(batch + BLOCK_M - 1, BLOCK_M), tile = workgroup_id() / TILES_N;
  const Index direction = tile / tiles_m, first_m = tile % tiles_m * BLOCK_M, member = thread_id() % TEAM;
  const Index wanted = workgroup_id() % TILES_N * BLOCK_N + thread_id() / TEAM, own = member % BLOCK_M;
  // Threads past the last unit or sequence repeat it, and store nothing.
  const Index unit = least<Index>(wanted, UNITS - 1), sequence = least<Index>(first_m + own, batch - 1);
  const bool owns = wanted < UNITS && member < BLOCK_M, stores = owns && first_m + own < batch;
  auto item = [&](int slice) LAMBDA { return least<Index>(slice * TEAM + member, ITEMS - 1); };
  auto time = [&](Index step) LAMBDA { return direction < C::FIRST_BACKWARD ? step : steps - 1 - step; };
  auto saved = [&](u32 side, int state, Index sequence) LAMBDA {
    return workspace + (((i64)(side * C::CARRIED + state) * directions + direction) * batch + sequence) * UNITS;
  };

  if (!C::CONSTANT_WEIGHTS) await_predecessor();
  typedef decltype(weight(0, 0, 0, 0)) Weights;
  Weights held[C::HELD][GATES];
  UNROLL for (int slice = 0; slice < C::HELD; ++slice) UNROLLED(GATES) held[slice][e] =
      weight(direction, FIRST_GATE + e, unit, item(slice));
  Weights* const parked = (Weights*)((char*)lds + C::STATE_BYTES) + thread_id();
  UNROLL for (int slice = 0; slice < C::PARKED; ++slice) UNROLLED(GATES)
      store_pack(parked->at, (slice * GATES + e) * C::THREADS * VECTOR,
                 weight(direction, FIRST_GATE + e, unit, item(C::HELD + slice)));
  if (C::CONSTANT_WEIGHTS) await_predecessor();

  // LDS holds the state that is multiplied, and each thread all the states of its own unit and sequence.
  constexpr int STAGED = (BLOCK_M * ITEMS + C::THREADS - 1) / C::THREADS;
  auto place = [&](int part) LAMBDA { return least<u32>(part * C::THREADS + thread_id(), BLOCK_M * ITEMS - 1); };
  auto sequence_at = [&](int part) LAMBDA { return least<Index>(first_m + place(part) / ITEMS, batch - 1); };
  Pack<float, VECTOR> staged[STAGED];
  float states[C::CARRIED + 1] = {};
  decltype(given(0, 0, 0, 0)) givens = {};
  if (begin < end) givens = given(time(begin), direction, sequence, unit);
  if (FIRST == 0 && turn == 0) {
    UNROLLED(STAGED) staged[e] = start(direction, sequence_at(e), place(e) % ITEMS);
    starts(direction, sequence, unit, states);
  } else {
    UNROLLED(STAGED) staged[e] = load_pack<VECTOR>(saved(turn % 2, 0, sequence_at(e)) + place(e) % ITEMS * VECTOR);
    UNROLLED(Cell::states_before(FIRST)) states[e] = saved(turn % 2, e, sequence)[unit];
  }
  UNROLLED(STAGED) {
    if (e * C::THREADS + thread_id() < BLOCK_M * ITEMS) store_pack(lds, (i32)(place(e) * VECTOR), staged[e]);
  }

  u32 side = 0;
  UNROLL_BY(1) for (Index step = begin; step < (C::SPAN > 1 ? end : begin + 1); ++step) {
    if (step >= end) break;
    auto next = givens;
    if constexpr (C::SPAN > 1) next = given(time(least<Index>(step + 1, end - 1)), direction, sequence, unit);
    for_constants<FIRST, END>([&](auto phase) LAMBDA {
      constexpr int PHASE = decltype(phase)::VALUE, GATE = Cell::first_gate(PHASE),
                    COUNT = Cell::first_gate(PHASE + 1) - GATE;
      lds_barrier();
      float sums[COUNT][BLOCK_M] = {};
      auto add = [&](int slice, const auto* weights) LAMBDA {
        if (ITEMS % TEAM != 0 && slice * TEAM + member >= ITEMS) return;
        UNROLL for (int m = 0; m < BLOCK_M; ++m) {
          const auto state = load_pack<VECTOR>(lds + (side + m * UNITS + (slice * TEAM + member) * VECTOR));
          UNROLL for (int gate = 0; gate < COUNT; ++gate) UNROLLED(VECTOR) sums[gate][m] =
              op_fma(widen(weights[gate].at[e]), state.at[e], sums[gate][m]);
        }
      };
      UNROLL for (int slice = 0; slice < C::HELD; ++slice) add(slice, held[slice] + (GATE - FIRST_GATE));
      UNROLL_BY(1) for (int slice = 0; slice < C::PARKED; ++slice) {
        Weights fetched[COUNT];
        UNROLLED(COUNT) fetched[e] = load_pack<VECTOR>(parked[(slice * GATES + GATE - FIRST_GATE + e) * C::THREADS].at);
        add(C::HELD + slice, fetched);
      }
      UNROLL_BY(2) for (int slice = C::HELD + C::PARKED; slice < SLICES; ++slice) {
        Weights streamed[COUNT];
        UNROLLED(COUNT) streamed[e] = weight(direction, GATE + e, unit, item(slice));
        add(slice, streamed);
      }
      float totals[COUNT];
      UNROLLED(COUNT) totals[e] = deal_totals<TEAM>(sums[e], member);
      update(phase, givens, totals, states);
      // The other side is free: every thread has passed a barrier since it last read that.
      if constexpr (C::SPAN > 1) {
        side = BLOCK_M * UNITS - side;
        if (owns) lds[side + own * UNITS + unit] = states[0];
      }
    });
    givens = next;
    if (END == C::PHASES && stores) finish(time(step), direction, sequence, unit, states[Cell::states_before(0)]);
  }

  if (!stores) return;
  if (end == steps && (END == C::PHASES || steps == 0)) last(direction, sequence, unit, states);
  else
    UNROLLED(Cell::states_before(END % C::PHASES)) saved(1 - turn % 2, e, sequence)[unit] = states[e];
}

template <typename C, typename Cell, typename Index, typename... Functions>
DEVICE void run_rnn(float* workspace, u64 turn, Index steps, Index directions, Index batch, Functions... functions) {
  constexpr int BLOCK_N = C::THREADS / C::TEAM, TURNS = C::SPAN > 1 ? 1 : C::PHASES;
  SHARED_BYTES(lds, C::LDS_BYTES);
  admit_successor();
  const i64 begin = turn / TURNS * C::SPAN, end = least<i64>(begin + C::SPAN, steps);
  const u32 tiles = quotient<Index>(batch + C::BLOCK_M - 1, C::BLOCK_M) * ((C::UNITS + BLOCK_N - 1) / BLOCK_N);
  // Even an idle turn waits, since the one after it waits for nothing else.
  if (workgroup_id() >= tiles * directions || (turn > 0 && begin >= steps)) return await_predecessor();
  for_constants<0, TURNS>([&](auto part) LAMBDA {
    constexpr int FIRST = decltype(part)::VALUE, END = FIRST + C::PHASES / TURNS;
    if (turn % TURNS == FIRST)
      run_phases<C, Cell, FIRST, END, Index>((float*)lds, workspace, turn, begin, end, steps, directions, batch,
                                             functions...);
  });
}
