
// Linear attention in registers, step by step. A team of threads in one wave keeps a few columns of the state. A step
// is one query; the first of a token also updates the state.

template <typename C> struct __attribute__((aligned(16))) RecurrenceStage {
  float keys[C::CHUNK][C::DEPTH], queries[C::CHUNK][C::DEPTH];
  float decays[C::PER_KEY ? C::CHUNK : 1][C::PER_KEY ? C::DEPTH : 4];
  // The rate, and where all keys have one decay, that and its inverse.
  float gates[C::CHUNK][4];
  float values[C::CHUNK][C::BLOCK_N], readings[C::CHUNK][C::BLOCK_N];
};

template <typename C> struct StateKeeper {
  static constexpr int TEAM = C::TEAM, COLUMNS = C::COLUMNS, WIDTH = C::VECTOR < 4 ? C::VECTOR : 4,
                       TURNS = C::DEPTH / WIDTH / TEAM;
  // A decay that all keys share is gathered in `scale`, until that leaves this range.
  static constexpr float FARTHEST = 1 << 24;

  float state[TURNS][WIDTH][COLUMNS] = {}, scale = 1.0f, inverse = 1.0f;
  const u32 member = thread_id() % TEAM, team = keeper_id<C>() / TEAM;

  DEVICE u32 item(int turn) const { return turn * TEAM + member; }
  DEVICE Pack<float, WIDTH> own(const float* row, int turn) const { return load_pack<WIDTH>(row + item(turn) * WIDTH); }

  template <typename Visit> DEVICE void each(Visit visit) {
    UNROLL for (int turn = 0; turn < TURNS; ++turn) UNROLL for (int at = 0; at < WIDTH; ++at) {
      UNROLLED(COLUMNS) visit(state[turn][at][e], turn, at, e);
    }
  }

  // Visits the runs of the state that are neighbours in memory, with their coordinates there and a way to each element.
  template <typename Index, typename Visit> DEVICE void each_run(Index column_item, Visit visit) {
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      if (C::DEPTH != C::HEAD_DIM && item(turn) * WIDTH >= C::HEAD_DIM) continue;
      if constexpr (C::TRANSPOSED) {
        UNROLLED(COLUMNS)
          visit(column_item * COLUMNS + e, (Index)item(turn),
                [&](int at) LAMBDA -> float& { return state[turn][at][e]; });
      } else {
        UNROLLED(WIDTH)
          visit((Index)item(turn) * WIDTH + e, column_item,
                [&](int at) LAMBDA -> float& { return state[turn][e][at]; });
      }
    }
  }

  DEVICE void apply_scale() {
    each([&](float& element, int, int, int) LAMBDA { element *= scale; });
    scale = inverse = 1.0f;
  }

  DEVICE Pack<float, COLUMNS> read(const Pack<float, WIDTH> (&by)[TURNS]) {
    Pack<float, COLUMNS> sums = {};
    each([&](float& element, int turn, int at, int e) LAMBDA { sums.at[e] += element * by[turn].at[at]; });
    UNROLLED(COLUMNS)
      sums.at[e] = fold_lanes<1, TEAM, float>(sums.at[e], [&](float a, float b) { return a + b; }) * scale;
    return sums;
  }

  DEVICE void update(const RecurrenceStage<C>& stage, u32 step) {
    Pack<float, WIDTH> keys[TURNS];
    UNROLLED(TURNS) keys[e] = own(stage.keys[step], e);
    const Pack<float, 4> gates = load_pack<4>(stage.gates[step]);
    Pack<float, COLUMNS> change = load_pack<COLUMNS>(stage.values[step] + team * COLUMNS);
    if constexpr (C::PER_KEY) {
      each([&](float& element, int turn, int at, int) LAMBDA { element *= own(stage.decays[step], turn).at[at]; });
    } else {
      scale *= gates.at[1], inverse *= gates.at[2];
      if (!(scale < FARTHEST && inverse < FARTHEST)) apply_scale();
    }
    if constexpr (C::DELTA) {
      const Pack<float, COLUMNS> recalled = read(keys);
      UNROLLED(COLUMNS) change.at[e] -= recalled.at[e];
    }
    UNROLLED(COLUMNS) change.at[e] *= C::DELTA ? gates.at[0] * inverse : inverse;
    each([&](float& element, int turn, int at, int e) LAMBDA { element += keys[turn].at[at] * change.at[e]; });
  }

  template <typename Index> DEVICE void take(RecurrenceStage<C>& stage, Index first_row, u32 steps) {
    UNROLL_BY(1) for (u32 step = 0; step < steps; ++step) {
      Pack<float, WIDTH> queries[TURNS];
      UNROLLED(TURNS) queries[e] = own(stage.queries[step], e);
      if (residue<Index>(first_row + step, C::SHARING) == 0) update(stage, step);
      const Pack<float, COLUMNS> readings = read(queries);
      if (member == 0) store_pack(stage.readings[step], (i32)(team * COLUMNS), readings);
    }
    // The scale and its inverse would drift apart.
    if constexpr (!C::PER_KEY) apply_scale();
  }
};

template <typename C, typename Index, typename Bound, typename Query, typename Key, typename Value, typename Decay,
          typename Rate, typename Past, typename Finish, typename Present>
DEVICE void recur(Index groups, Index heads, Index tokens, Index columns, Bound bound, Query query, Key key,
                  Value value, Decay decay, Rate rate, Past past, Finish finish, Present present) {
  typedef StateKeeper<C> Keeper;
  constexpr int CHUNK = C::CHUNK, VECTOR = C::VECTOR, COLUMNS = C::COLUMNS, TEAMS = C::BLOCK_N / COLUMNS;
  constexpr int RUN = C::TRANSPOSED ? Keeper::WIDTH : COLUMNS;
  typedef Errands<C, C::DEPTH / VECTOR> AlongKeys;
  typedef Errands<C, TEAMS> AlongValues;
  static_assert(2 * sizeof(RecurrenceStage<C>) <= C::LDS_BYTES, "the planner must know the layout");
  SHARED_BYTES(lds, C::LDS_BYTES);
  RecurrenceStage<C>* const stages = (RecurrenceStage<C>*)lds;

  Stretch<C, Index> own;
  if (!own.find(groups, heads, tokens, columns, bound)) return;
  const Index g = own.g, head = own.head, start = own.start, end = own.end;
  const Index first_item = own.first_column / COLUMNS, items = quotient<Index>(columns, COLUMNS);

  auto bring = [&](RecurrenceStage<C>& stage, Index first_row) LAMBDA {
    // Steps past the end repeat the last, and so do columns. The padding of a key is zero.
    auto row = [&](u32 step) LAMBDA { return least<Index>(first_row + step, end - 1); };
    auto token = [&](u32 step) LAMBDA { return quotient<Index>(row(step), C::SHARING); };
    auto inside = [&](u32 item) LAMBDA { return least<Index>(item, C::HEAD_DIM / VECTOR - 1); };
    auto put = [&](float* to, u32 item, const auto& given, auto convert) LAMBDA {
      UNROLL for (int part = 0; part < VECTOR; part += Keeper::WIDTH) {
        Pack<float, Keeper::WIDTH> wide;
        UNROLLED(Keeper::WIDTH) wide.at[e] = item == inside(item) ? convert(widen(given.at[part + e])) : 0.0f;
        store_pack(to, (i32)(item * VECTOR + part), wide);
      }
    };
    decltype(key(0, 0, 0)) keys[AlongKeys::TURNS];
    decltype(query(0, 0, 0)) queries[AlongKeys::TURNS];
    AlongKeys::each([&](int turn, u32 step, u32 item) LAMBDA {
      keys[turn] = key(head, token(step), inside(item)), queries[turn] = query(head, row(step), inside(item));
    });
    AlongValues::each([&](int, u32 step, u32 item) LAMBDA {
      const auto given = value(head, token(step), least<Index>(first_item + item, items - 1));
      const float logarithm = C::PER_KEY ? 0.0f : decay(head, token(step), 0).at[0];
      const Pack<float, 4> gates = {{rate(head, token(step), 0).at[0], op_exp(logarithm), op_exp(-logarithm)}};
      UNROLLED(COLUMNS) stage.values[step][item * COLUMNS + e] = widen(given.at[e]);
      if (item == 0) store_pack(stage.gates[step], 0, gates);
    });
    AlongKeys::each([&](int turn, u32 step, u32 item) LAMBDA {
      auto same = [](float x) LAMBDA { return x; };
      put(stage.keys[step], item, keys[turn], same), put(stage.queries[step], item, queries[turn], same);
      if constexpr (C::PER_KEY)
        put(stage.decays[step], item, decay(head, token(step), inside(item)), [](float x) LAMBDA { return op_exp(x); });
    });
  };
  auto deliver = [&](const RecurrenceStage<C>& stage, Index first_row) LAMBDA {
    AlongValues::each([&](int, u32 step, u32 item) LAMBDA {
      if (first_row + (Index)step >= end || first_item + (Index)item >= items) return;
      const Pack<float, COLUMNS> readings = load_pack<COLUMNS>(stage.readings[step] + item * COLUMNS);
      finish(head, first_row + step, first_item + item, readings.at, [] { return true; });
    });
  };

  // In each turn the keepers take the chunk at `row` from one stage, and the next is brought to the other.
  auto each_turn = [&](auto work) LAMBDA {
    u32 stage = 0;
    UNROLL_BY(1) for (Index row = start - CHUNK;; row += CHUNK, stage ^= 1) {
      work(row, stages[stage], stages[stage ^ 1]);
      if (row >= end) break;
      role_barrier();
    }
  };
  if (wave_id() < C::HELPERS) {
    return each_turn([&](Index row, RecurrenceStage<C>&, RecurrenceStage<C>& other) LAMBDA {
      if (row > start) deliver(other, row - CHUNK);
      if (row + CHUNK < end) bring(other, row + CHUNK);
    });
  }
  Keeper keeper;
  const Index own_item = first_item + keeper.team;
  if (own_item < items) {
    keeper.each_run(own_item, [&](Index row, Index item, auto element) LAMBDA {
      const auto run = past(g, row, item);
      UNROLLED(RUN) element(e) = widen(run.at[e]);
    });
  }
  each_turn([&](Index row, RecurrenceStage<C>& current, RecurrenceStage<C>&) LAMBDA {
    if (row >= start && row < end) keeper.take(current, row, least<Index>(end - row, CHUNK));
  });
  if (own_item < items) {
    keeper.each_run(own_item, [&](Index row, Index item, auto element) LAMBDA {
      float run[RUN];
      UNROLLED(RUN) run[e] = element(e);
      present(g, row, item, run);
    });
  }
}
