
// Softmax attention in float32 that never stores its scores. A workgroup takes BLOCK_M queries and walks over their
// keys 64 at a time. Sixteen threads share a query: each has every sixteenth key, and then a few neighbouring columns
// of each step of the values. `plan/attention_fma.rs` describes the config C.
template <typename C, typename Index, typename FetchQ, typename FetchK, typename FetchV, typename Logit, typename Bias,
          typename First, typename End, typename Sink, typename Finish, typename FinishRow>
DEVICE void attend(Index groups, Index splits, Index rows, Index keys, FetchQ fetch_q, FetchK fetch_k, FetchV fetch_v,
                   Logit logit, Bias bias, First first_key, End end_key, Sink sink, Finish finish,
                   FinishRow finish_row) {
  constexpr int BLOCK_M = C::BLOCK_M, BLOCK_N = C::K::ROWS, TEAM = 16, TEAMS = C::THREADS / TEAM;
  constexpr int QUERIES = BLOCK_M / TEAMS, KEYS = BLOCK_N / TEAM, K_BYTES = C::K::ROW_BYTES, V_BYTES = C::V::ROW_BYTES;
  constexpr int K_STEPS = (4 * C::HEAD_DIM + K_BYTES - 1) / K_BYTES,
                V_STEPS = (4 * C::VALUE_DIM + V_BYTES - 1) / V_BYTES;
  constexpr int K_CHUNKS = K_STEPS == 1 ? (C::HEAD_DIM + 3) / 4 : K_BYTES / 16, COLUMNS = V_BYTES / 4 / TEAM;
  constexpr int WEIGHT_BYTES = 4 * BLOCK_N;
  const float minus_infinity = bits_as<float>(0xff800000u);
  // The product's rounding matters only to weights that are too small to.
  auto power = [](float x) LAMBDA { return fast_exp2(x * 1.44269504f); };
  SHARED_BYTES(lds, C::LDS_BYTES);
  char* const second = lds + C::SECOND_OFFSET;

  // Later queries go first, since under a causal mask they take longest.
  const u32 tiles = quotient<Index>(rows + BLOCK_M - 1, BLOCK_M);
  if (workgroup_id() >= (u32)(groups * splits) * tiles) return;
  const Index result = workgroup_id() / tiles, g = quotient(result, splits), split = residue(result, splits);
  const Index first_row = (Index)(tiles - 1 - workgroup_id() % tiles) * BLOCK_M;
  const u32 member = thread_id() % TEAM, team = thread_id() / TEAM;
  auto row = [&](int query) LAMBDA { return least<Index>(first_row + query * TEAMS + team, rows - 1); };

  Index first[QUERIES], end[QUERIES], low = keys, high = 0;
  float largest[QUERIES], total[QUERIES], output[V_STEPS][QUERIES][COLUMNS] = {};
  UNROLLED(QUERIES) {
    first[e] = greatest<Index>(first_key(g, row(e)).at[0], 0);
    end[e] = least<Index>(end_key(g, row(e)).at[0], keys);
    if (first[e] < end[e]) low = least(low, first[e]), high = greatest(high, end[e]);
    largest[e] = split == 0 ? sink(g, row(e)).at[0] : minus_infinity;
    total[e] = member == 0 && largest[e] != minus_infinity;
  }
  if constexpr (C::RANGED) {
    Index* const bounds = (Index*)lds;
    if (member == 0) bounds[2 * team] = low, bounds[2 * team + 1] = high;
    lds_barrier();
    UNROLLED(TEAMS) low = least(low, bounds[2 * e]), high = greatest(high, bounds[2 * e + 1]);
  }
  const Index share =
      quotient<Index>(greatest<Index>(high - low, 0) + splits * BLOCK_N - 1, splits * BLOCK_N) * BLOCK_N;
  low += split * share;
  high = least(high, low + share);

  // Keys past the last that any query sees repeat it: what lies there in a cache may be NaN, which no weight hides.
  Feed<typename C::Q, Index, FetchQ> q{fetch_q, g, first_row, rows - 1};
  Feed<typename C::K, Index, FetchK> k{fetch_k, g, low, high - 1};
  Feed<typename C::V, Index, FetchV> v{fetch_v, g, low, high - 1};
  auto publish = [&]() LAMBDA { close_copies(), await_copies<0>(), lds_barrier(); };
  UNROLL_BY(1) for (Index base = low; base < high; base += BLOCK_N) {
    k.first_row = v.first_row = base;
    float scores[QUERIES][KEYS] = {};
    UNROLL_BY(1) for (int step = 0; step < K_STEPS; ++step) {
      lds_barrier();
      q.start(lds, step), k.start(second, step);
      q.finish(lds), k.finish(second);
      publish();
      UNROLL_BY(2) for (int chunk = 0; chunk < K_CHUNKS; ++chunk) {
        Pack<float, 4> own[QUERIES];
        UNROLLED(QUERIES)
          own[e] = load_pack<4>((const float*)(lds + e * TEAMS * K_BYTES + chunk_offset<K_BYTES>(team, chunk)));
        UNROLL for (int j = 0; j < KEYS; ++j) {
          const auto key =
              load_pack<4>((const float*)(second + j * TEAM * K_BYTES + chunk_offset<K_BYTES>(member, chunk)));
          UNROLL for (int d = 0; d < 4; ++d) UNROLLED(QUERIES) scores[e][j] += own[e].at[d] * key.at[d];
        }
      }
    }

    lds_barrier();
    v.start(second, 0);
    UNROLL for (int i = 0; i < QUERIES; ++i) {
      float peak = largest[i];
      UNROLLED(KEYS) {
        const Index key = base + e * TEAM + member;
        const float value = logit(scores[i][e]) + bias(g, row(i), least(key, high - 1)).at[0];
        scores[i][e] = key >= first[i] && key < end[i] ? value : minus_infinity;
        peak = op_larger(peak, scores[i][e]);
      }
      peak = fold_lanes<1, TEAM, float>(peak, [&](float a, float b) { return op_larger(a, b); });
      // While every key so far is hidden, the weights must come out as zeros.
      const float shift = peak == minus_infinity ? 0.0f : peak, shrink = power(largest[i] - shift);
      largest[i] = peak;
      total[i] *= shrink;
      UNROLL for (int step = 0; step < V_STEPS; ++step) UNROLLED(COLUMNS) output[step][i][e] *= shrink;
      UNROLLED(KEYS) {
        const float weight = power(scores[i][e] - shift);
        total[i] += weight;
        ((float*)(lds + i * TEAMS * WEIGHT_BYTES + chunk_offset<WEIGHT_BYTES>(team, 4 * e + member / 4)))[member % 4] =
            weight;
      }
    }

    UNROLL for (int step = 0; step < V_STEPS; ++step) {
      if (step > 0) lds_barrier(), v.start(second, step);
      v.finish(second);
      publish();
      UNROLL_BY(2) for (int chunk = 0; chunk < BLOCK_N / 4; ++chunk) {
        Pack<float, 4> weights[QUERIES];
        UNROLLED(QUERIES) {
          weights[e] =
              load_pack<4>((const float*)(lds + e * TEAMS * WEIGHT_BYTES + chunk_offset<WEIGHT_BYTES>(team, chunk)));
        }
        UNROLL for (int j = 0; j < 4; ++j) {
          const char* const at = second + chunk_offset<V_BYTES>(4 * chunk + j, member * COLUMNS / 4);
          const auto values = load_pack<COLUMNS>((const float*)at + member * COLUMNS % 4);
          UNROLL for (int i = 0; i < QUERIES; ++i) UNROLLED(COLUMNS) output[step][i][e] +=
              weights[i].at[j] * values.at[e];
        }
      }
    }
  }

  UNROLL for (int i = 0; i < QUERIES; ++i) {
    const float sum = fold_lanes<1, TEAM, float>(total[i], [&](float a, float b) { return a + b; });
    const bool keyless = greatest(first[i], low) >= least(end[i], high);
    const bool blank = keyless || (C::ZERO_NAN && !(sum > 0.0f)) || (splits > 1 && sum == 0.0f);
    if (first_row + i * TEAMS + team >= rows) continue;
    if (member == 0) finish_row(result, row(i), largest[i] + op_log(sum));
    const float inverse = 1.0f / sum;
    UNROLL for (int step = 0; step < V_STEPS; ++step) {
      UNROLLED(COLUMNS) output[step][i][e] = blank ? 0.0f : output[step][i][e] * inverse;
      UNROLL for (int part = 0; part < COLUMNS; part += C::VECTOR) {
        const u32 column = (step * TEAM + member) * COLUMNS + part;
        if (column < C::VALUE_DIM)
          finish(result, row(i), column / C::VECTOR, output[step][i] + part, [] { return true; });
      }
    }
  }
}
