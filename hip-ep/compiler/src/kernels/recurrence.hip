
// Linear attention, token by token. The columns of a state evolve apart from each other, so a team of threads in one
// wave keeps one in its registers from the first token to the last.
template <int DEPTH, int WIDTH, int TEAM, int THREADS, bool DELTA, typename Index, typename Query, typename Key,
          typename Value, typename Decay, typename Rate, typename Past, typename Finish, typename Present>
DEVICE void recur(Index groups, Index tokens, Index sharing, Index columns, Query query, Key key, Value value, Decay decay,
                  Rate rate, Past past, Finish finish, Present present) {
  constexpr int SHARE = THREADS / TEAM, STRIDE = 32 / TEAM, ITEMS = DEPTH / WIDTH, EACH = (ITEMS + TEAM - 1) / TEAM;
  const u32 across = quotient<Index>(columns + SHARE - 1, SHARE);
  if (workgroup_id() >= (u32)groups * across) return;
  const Index g = workgroup_id() / across, member = thread_id() / STRIDE % TEAM;
  const Index wanted = workgroup_id() % across * SHARE + thread_id() / 32 * STRIDE + thread_id() % STRIDE;
  const Index column = least(wanted, columns - 1);
  // A thread's items past the depth repeat the last, and count for nothing.
  auto item = [&](int turn) LAMBDA { return least<Index>(turn * TEAM + member, ITEMS - 1); };
  auto counts = [&](int turn) LAMBDA { return ITEMS % TEAM == 0 || turn * TEAM + member < ITEMS; };
  auto total = [&](float sum) LAMBDA { return fold_lanes<STRIDE, 32, float>(sum, [&](float a, float b) { return a + b; }); };

  float state[EACH][WIDTH];
  UNROLL for (int turn = 0; turn < EACH; ++turn) LANES(WIDTH) state[turn][l] = past(g, item(turn) * WIDTH + l, column).at[0];
  _Pragma("unroll 1") for (Index token = 0; token < tokens; ++token) {
    Pack<float, WIDTH> keys[EACH];
    float recalled = 0.0f;
    UNROLL for (int turn = 0; turn < EACH; ++turn) {
      keys[turn] = key(g, token, item(turn));
      const Pack<float, WIDTH> logarithms = decay(g, token, item(turn));
      LANES(WIDTH) state[turn][l] *= op_exp(logarithms.at[l]);
      if (DELTA && counts(turn)) LANES(WIDTH) recalled += state[turn][l] * keys[turn].at[l];
    }
    float change = value(g, token, column).at[0];
    if constexpr (DELTA) change = (change - total(recalled)) * rate(g, token, 0).at[0];
    UNROLL for (int turn = 0; turn < EACH; ++turn) LANES(WIDTH) state[turn][l] += keys[turn].at[l] * change;

    _Pragma("unroll 1") for (Index row = token * sharing; row < (token + 1) * sharing; ++row) {
      float sum = 0.0f;
      UNROLL for (int turn = 0; turn < EACH; ++turn) {
        const Pack<float, WIDTH> queries = query(g, row, item(turn));
        if (counts(turn)) LANES(WIDTH) sum += state[turn][l] * queries.at[l];
      }
      sum = total(sum);
      if (member == 0 && wanted < columns) finish(g, row, column, &sum, [] { return true; });
    }
  }
  UNROLL for (int turn = 0; turn < EACH; ++turn) {
    if (wanted < columns && counts(turn)) LANES(WIDTH) present(g, item(turn) * WIDTH + l, column, state[turn][l]);
  }
}
