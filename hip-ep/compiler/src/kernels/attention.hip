
// Softmax attention that never stores its scores. A workgroup takes BLOCK_M queries, WAVE_M to a wave, and walks over
// their keys BLOCK_N at a time, rescaling what it has summed whenever a query's largest logit has grown much.
// WAVES_N waves have the same queries and scores, and divide the output's columns. `plan/attention.rs` describes C.

template <typename C> struct AttentionEngine {
  typedef float Acc;
  typedef typename C::Element T;
  // A wave's blocks of 16 queries, of 16 keys, and of 16 columns of the output.
  static constexpr int TILES = C::WAVE_M / 16, BLOCKS = C::BLOCK_N / 16, WAVES_M = C::BLOCK_M / C::WAVE_M;
  static constexpr int VALUE_BLOCKS = (C::VALUE_DIM - 1) / (16 * C::WAVES_N) + 1;
  static constexpr int QUERIES = TILES * OWN_QUERIES;

  // A logit may pass `largest` by this much. Its weight then still fits a half, and rescaling is rare.
  static constexpr float SLACK = 4.0f;

  // Logits are kept in multiples of this.
  const float unit;
  Accumulator output[TILES][VALUE_BLOCKS] = {};
  float largest[QUERIES], total[QUERIES];
  const u32 wave = thread_id() / WAVE_SIZE / C::WAVES_N;
  const u32 first_column = thread_id() / WAVE_SIZE % C::WAVES_N * (16 * VALUE_BLOCKS);

  DEVICE static float minus_infinity() { return bits_as<float>(0xff800000u); }
  DEVICE static int slot_of(int tile, int element) { return tile * OWN_QUERIES + query_slot(element); }
  DEVICE u32 query(int slot) const {
    return C::WAVE_M * wave + slot / OWN_QUERIES * 16 + own_query(slot % OWN_QUERIES);
  }
  DEVICE float power(float x) const { return fast_exp2(x * (unit * 1.44269504f)); }

  template <typename Change> DEVICE void change_output(Change change) {
    UNROLL for (int i = 0; i < TILES; ++i) UNROLL for (int j = 0; j < VALUE_BLOCKS; ++j) UNROLLED(8) {
      set_acc(output[i][j], e, change(slot_of(i, e), acc_at(output[i][j], e)));
    }
  }

  // `adjust` turns the scores of a query slot and four neighbouring keys of the tile into logits. It is told if the
  // tile is `whole`, with no key that is hidden from this thread's queries.
  template <typename Adjust> DEVICE void step(const char* q, const char* k, const char* v, bool whole, Adjust adjust) {
    Accumulator scores[TILES][BLOCKS] = {};
    UNROLL for (int chunk = 0; chunk < (C::HEAD_DIM + 15) / 16 * 2; chunk += 2) {
      Fragment queries[TILES];
      UNROLLED(TILES) queries[e] = load_a<C::Q::ROW_BYTES>(q, C::WAVE_M * wave + 16 * e, chunk);
      UNROLL for (int block = 0; block < BLOCKS; ++block) {
        const Fragment keys = load_b<C::K::ROW_BYTES>(k, 16 * block, chunk);
        UNROLLED(TILES) multiply_block<T>(queries[e], keys, scores[e][block]);
      }
    }

    auto adjust_all = [&](bool whole) LAMBDA {
      UNROLL for (int at = 0; at < TILES * BLOCKS * 2; ++at) {
        const int tile = at / 2 % TILES, block = at / 2 / TILES, quad = at % 2;
        float four[4];
        UNROLLED(4) four[e] = acc_at(scores[tile][block], quad_element(quad, e));
        adjust(slot_of(tile, quad_element(quad, 0)), 16 * block + quad_key(quad), four, whole);
        UNROLLED(4) set_acc(scores[tile][block], quad_element(quad, e), four[e]);
      }
    };
    if (whole) adjust_all(true);
    else adjust_all(false);
    float peak[QUERIES];
    UNROLLED(QUERIES) peak[e] = largest[e];
    UNROLL for (int i = 0; i < TILES; ++i) UNROLL for (int block = 0; block < BLOCKS; ++block) UNROLLED(8) {
      peak[slot_of(i, e)] = larger_number(peak[slot_of(i, e)], acc_at(scores[i][block], e));
    }
    auto has_grown = [&](int slot) LAMBDA { return peak[slot] - largest[slot] > SLACK / unit; };
    bool any = false;
    UNROLLED(QUERIES) {
      peak[e] = fold_query(peak[e], [&](float a, float b) { return larger_number(a, b); });
      any |= has_grown(e);
    }
    if (any) {
      float shrink[QUERIES];
      UNROLLED(QUERIES) {
        shrink[e] = has_grown(e) ? power(largest[e] - peak[e]) : 1.0f;
        largest[e] = has_grown(e) ? peak[e] : largest[e];
        total[e] *= shrink[e];
      }
      change_output([&](int slot, float sum) LAMBDA { return sum * shrink[slot]; });
    }
    // While every key so far is hidden, the weights must come out as zeros.
    UNROLLED(QUERIES) peak[e] = largest[e] == minus_infinity() ? 0.0f : largest[e];

    UNROLL for (int block = 0; block < BLOCKS; ++block) {
      Fragment weights[TILES];
      UNROLL for (int i = 0; i < TILES; ++i) {
        UNROLLED(8) {
          const float weight = power(acc_at(scores[i][block], e) - peak[slot_of(i, e)]);
          set_acc(scores[i][block], e, weight);
          total[slot_of(i, e)] += weight;
        }
        weights[i] = as_operand<T>(scores[i][block]);
      }
      UNROLL for (int j = 0; j < VALUE_BLOCKS; ++j) {
        const Fragment values = load_values<typename C::V>(v, 16 * block, first_column + 16 * j);
        UNROLLED(TILES) multiply_block<T>(weights[e], values, output[e][j]);
      }
    }
    UNROLLED(TILES* VALUE_BLOCKS) settle(output[e / VALUE_BLOCKS][e % VALUE_BLOCKS]);
  }

  DEVICE void write_pass(int pass, float* out) {
    if (C::WAVE_M * wave / C::Epilogue::ROWS != pass) return;
    UNROLL for (int i = 0; i < TILES; ++i) UNROLL for (int j = 0; j < VALUE_BLOCKS; ++j) UNROLLED(8) {
      out[query(slot_of(i, e)) % C::Epilogue::ROWS * C::Epilogue::PITCH + first_column + 16 * j + block_column(e)] =
          acc_at(output[i][j], e);
    }
  }
};

// With RANGED, queries differ in the keys that they see. A logit is `unit * (logit(score) + bias)`, and `bias` gives
// BIAS_VECTOR neighbouring keys'.
template <typename C, typename Index, typename FetchQ, typename FetchK, typename FetchV, typename Logit, typename Bias,
          typename First, typename End, typename Sink, typename Finish, typename FinishRow>
DEVICE void attend(Index groups, Index splits, Index rows, Index keys, FetchQ fetch_q, FetchK fetch_k, FetchV fetch_v,
                   float unit, Logit logit, Bias bias, First first_key, End end_key, Sink sink, Finish finish,
                   FinishRow finish_row) {
  typedef AttentionEngine<C> Engine;
  constexpr int BLOCK_M = C::BLOCK_M, BLOCK_N = C::BLOCK_N, STAGES = C::STAGES, V_OFFSET = C::Lds::V_OFFSET;
  constexpr int QUERIES = Engine::QUERIES, BIAS_VECTOR = C::BIAS_VECTOR;
  SHARED_BYTES(lds, C::Lds::BYTES);

  // Later queries go first, since under a causal mask they take longest.
  const u32 tiles = quotient<Index>(rows + BLOCK_M - 1, BLOCK_M);
  if (workgroup_id() >= (u32)(groups * splits) * tiles) return;
  const Index result = workgroup_id() / tiles, g = quotient(result, splits), split = residue(result, splits);
  const Index first_row = (Index)(tiles - 1 - workgroup_id() % tiles) * BLOCK_M;

  Engine engine{unit};
  Index row[QUERIES], first[QUERIES], end[QUERIES], low = keys, high = 0;
  UNROLLED(QUERIES) {
    row[e] = least<Index>(first_row + engine.query(e), rows - 1);
    first[e] = greatest<Index>(first_key(g, row[e]).at[0], 0);
    end[e] = least<Index>(end_key(g, row[e]).at[0], keys);
    if (first[e] < end[e]) low = least(low, first[e]), high = greatest(high, end[e]);
    engine.largest[e] = split == 0 ? sink(g, row[e]).at[0] * (1.0f / unit) : Engine::minus_infinity();
    engine.total[e] = leads_query() && engine.largest[e] != Engine::minus_infinity();
  }
  if constexpr (C::RANGED) {
    Index* const bounds = (Index*)lds;
    low = fold_lanes<1, WAVE_SIZE, Index>(low, [&](Index a, Index b) { return least(a, b); });
    high = fold_lanes<1, WAVE_SIZE, Index>(high, [&](Index a, Index b) { return greatest(a, b); });
    if (thread_id() % (C::WAVES_N * WAVE_SIZE) == 0) bounds[2 * engine.wave] = low, bounds[2 * engine.wave + 1] = high;
    lds_barrier();
    UNROLLED(Engine::WAVES_M) low = least(low, bounds[2 * e]), high = greatest(high, bounds[2 * e + 1]);
    lds_barrier();
  }
  const Index share =
      quotient<Index>(greatest<Index>(high - low, 0) + splits * BLOCK_N - 1, splits * BLOCK_N) * BLOCK_N;
  low += split * share;
  high = least(high, low + share);

  // Keys past the last that any query sees repeat it: what lies there in a cache may be NaN, which no weight hides.
  Feed<typename C::Q, Index, FetchQ> q{fetch_q, g, first_row, rows - 1};
  // Keys lie in an order that gives each thread the scores of neighbouring ones.
  Index next;
  auto row_of = [&](auto fetch, Index key, Index chunk)
                    LAMBDA { return unless_repeated(fetch(g, least(key, high - 1), 0, chunk), key >= high); };
  auto keys_of = [&](Index, Index at, Index, Index chunk) LAMBDA { return row_of(fetch_k, next + key_at(at), chunk); };
  auto values_of = [&](Index, Index at, Index, Index chunk)
                       LAMBDA { return row_of(fetch_v, next + value_at(at), chunk); };
  Feed<typename C::K, Index, decltype(keys_of)> k{keys_of, g, 0, BLOCK_N - 1};
  ValueFeed<typename C::V, Index, decltype(values_of)> v{{values_of, g, 0, BLOCK_N - 1}};
  auto start = [&](char* tile, Index key) LAMBDA {
    next = key;
    k.start(tile, 0), v.start(tile + V_OFFSET, 0);
    close_copies();
  };
  auto complete = [&](char* tile) LAMBDA { k.finish(tile), v.finish(tile + V_OFFSET); };

  u32 current = C::Lds::STAGES_OFFSET, vacant = C::Lds::STAGES_OFFSET + (STAGES - 1) * C::Lds::STAGE_BYTES;
  if (low < high) {
    start(lds + current, low);
    q.bring(lds), close_copies();
    complete(lds + current);
  }
  UNROLL_BY(1) for (Index base = low; base < high; base += BLOCK_N) {
    await_copies<0>();
    lds_barrier();
    const bool more = base + BLOCK_N < high;
    if (C::PREFETCHES && more) start(lds + vacant, base + BLOCK_N);
    if (first_row + C::WAVE_M * engine.wave < rows) {
      // Seeing it grow step by step, the compiler would keep the address of each key's bias in a register.
      const Index tile_base = uniform(base);
      bool whole = true;
      UNROLLED(QUERIES) whole &= base >= first[e] && base + BLOCK_N <= end[e];
      auto adjust = [&](int slot, u32 offset, float (&scores)[4], bool whole) LAMBDA {
        Pack<float, BIAS_VECTOR> biases;
        UNROLLED(4) {
          const Index key = tile_base + (Index)offset + e;
          scores[e] = logit(scores[e]);
          if (C::BIASED && e % BIAS_VECTOR == 0)
            biases = bias(g, row[slot], quotient<Index>(whole ? key : least(key, high - 1), BIAS_VECTOR));
          if (C::BIASED) scores[e] += biases.at[e % BIAS_VECTOR];
          if (!whole && (key < first[slot] || key >= end[slot])) scores[e] = Engine::minus_infinity();
        }
      };
      engine.step(lds, lds + current, lds + current + V_OFFSET, whole, adjust);
    }
    if (STAGES == 1 && more) lds_barrier();
    if (!C::PREFETCHES && more) start(lds + vacant, base + BLOCK_N);
    if (more) complete(lds + vacant);
    const u32 used = current;
    current = vacant, vacant = used;
  }

  float inverse[QUERIES];
  bool blank[QUERIES];
  UNROLLED(QUERIES) {
    const float total = fold_query(engine.total[e], [&](float a, float b) { return a + b; });
    const bool keyless = greatest(first[e], low) >= least(end[e], high);
    blank[e] = keyless || (C::ZERO_NAN && !(total > 0.0f)) || (splits > 1 && total == 0.0f);
    inverse[e] = 1.0f / total;
    if (leads_query() && engine.first_column == 0 && first_row + engine.query(e) < rows)
      finish_row(result, row[e], engine.largest[e] * unit + op_log(total));
  }
  engine.change_output([&](int slot, float sum) LAMBDA { return blank[slot] ? 0.0f : sum * inverse[slot]; });
  epilogue<typename C::Epilogue, Index>(engine, lds, result, first_row, 0, rows, C::VALUE_DIM, finish);
}
