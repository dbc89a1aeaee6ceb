
// Softmax attention that never stores its scores. A workgroup takes 64 queries, sixteen to a wave, and walks over
// their keys a tile at a time, rescaling what it has summed whenever a query's largest logit grows.

template <typename T, int DEPTH, int PADDED_DEPTH, int WIDTH, int PADDED_WIDTH, int TILE_KEYS> struct AttentionEngine {
  typedef float Sum;
  static constexpr int ROWS = 64, THREADS = 128, KEYS = TILE_KEYS, KEY_BYTES = 2 * PADDED_DEPTH, VALUE_BYTES = 2 * PADDED_WIDTH;
  static constexpr int BLOCKS = KEYS / 16, WIDE = (WIDTH + 15) / 16, VALUE_WIDTH = WIDTH;
  static constexpr int COLUMNS = PADDED_WIDTH, PASSES = COLUMNS > 128 ? 2 : 1, PASS_ROWS = ROWS / PASSES, SLICES = 1, PITCH = COLUMNS + 8;

  Sums output[WIDE] = {};
  float largest[OWN_QUERIES], total[OWN_QUERIES];
  const u32 wave = thread_id() / 32;

  DEVICE static float minus_infinity() { return bits_as<float>(0xff800000u); }
  DEVICE static float power(float x) { return fast_exp2(x * 1.44269504f); }

  // `adjust` turns the score of a query slot and a key of the tile into its logit. It is told if the tile is `whole`,
  // with no key that is hidden from this thread's queries.
  template <typename Adjust> DEVICE void step(const char* q, const char* k, const char* v, bool whole, Adjust adjust) {
    Sums scores[BLOCKS] = {};
    UNROLL for (int chunk = 0; chunk < (DEPTH + 15) / 16 * 2; chunk += 2) {
      const Fragment queries = load_left<KEY_BYTES>(q, 16 * wave, chunk);
      LANES(BLOCKS) multiply_block<T>(queries, load_right<KEY_BYTES>(k, 16 * l, chunk), scores[l]);
    }

    float peak[OWN_QUERIES], shrink[OWN_QUERIES];
    LANES(OWN_QUERIES) peak[l] = largest[l];
    auto adjust_all = [&](bool whole) LAMBDA {
      UNROLL for (int block = 0; block < BLOCKS; ++block) LANES(8) {
        set_sum(scores[block], l, adjust(query_slot(l), 16 * block + block_column(l), sum_at(scores[block], l), whole));
      }
    };
    if (whole) adjust_all(true);
    else adjust_all(false);
    UNROLL for (int block = 0; block < BLOCKS; ++block) LANES(8) {
      peak[query_slot(l)] = larger_number(peak[query_slot(l)], sum_at(scores[block], l));
    }
    LANES(OWN_QUERIES) {
      const float before = largest[l];
      largest[l] = fold_query(peak[l], [&](float a, float b) { return larger_number(a, b); });
      // While every key so far is hidden, the weights must come out as zeros.
      peak[l] = largest[l] == minus_infinity() ? 0.0f : largest[l];
      shrink[l] = power(before - peak[l]);
      total[l] *= shrink[l];
    }
    UNROLL for (int j = 0; j < WIDE; ++j) LANES(8) set_sum(output[j], l, sum_at(output[j], l) * shrink[query_slot(l)]);

    UNROLL for (int block = 0; block < BLOCKS; ++block) {
      LANES(8) {
        const float weight = power(sum_at(scores[block], l) - peak[query_slot(l)]);
        set_sum(scores[block], l, weight);
        total[query_slot(l)] += weight;
      }
      const Fragment weights = as_operand<T>(scores[block]);
      LANES(WIDE) multiply_block<T>(weights, load_values<KEYS, VALUE_BYTES>(v, 16 * block, 16 * l), output[l]);
    }
    LANES(WIDE) settle(output[l]);
  }

  DEVICE void spill(int pass, float* out) {
    if (16 * wave / PASS_ROWS != pass) return;
    UNROLL for (int j = 0; j < WIDE; ++j) LANES(8) {
      out[(16 * wave % PASS_ROWS + own_query(query_slot(l))) * PITCH + 16 * j + block_column(l)] = sum_at(output[j], l);
    }
  }
};

// With RANGED, queries differ in the keys that they see.
template <typename Engine, int STAGES, int WIDTH, bool RANGED, bool ZERO_NAN, int BYTES, typename Index, typename FetchQ,
          typename FetchK, typename FetchV, typename Logit, typename Bias, typename First, typename End, typename Sink,
          typename Finish, typename FinishRow>
DEVICE void attend(Index groups, Index parts, Index rows, Index keys, FetchQ fetch_q, FetchK fetch_k, FetchV fetch_v,
                   Logit logit, Bias bias, First first_key, End end_key, Sink sink, Finish finish, FinishRow finish_row) {
  constexpr int KEYS = Engine::KEYS, Q_BYTES = Engine::ROWS * Engine::KEY_BYTES, K_BYTES = KEYS * Engine::KEY_BYTES;
  constexpr int STAGE_BYTES = K_BYTES + KEYS * Engine::VALUE_BYTES;
  static_assert(BYTES >= Q_BYTES + STAGES * STAGE_BYTES, "the stages must fit shared memory");
  SHARED_BYTES(shared, BYTES);

  // Later queries go first, since under a causal mask they take longest.
  const u32 tiles = quotient<Index>(rows + Engine::ROWS - 1, Engine::ROWS);
  if (workgroup_id() >= (u32)(groups * parts) * tiles) return;
  const Index result = workgroup_id() / tiles, g = quotient(result, parts), part = residue(result, parts);
  const Index first_row = (Index)(tiles - 1 - workgroup_id() % tiles) * Engine::ROWS;

  Engine engine;
  Index row[OWN_QUERIES], first[OWN_QUERIES], end[OWN_QUERIES], low = keys, high = 0;
  LANES(OWN_QUERIES) {
    row[l] = least<Index>(first_row + 16 * engine.wave + own_query(l), rows - 1);
    first[l] = greatest<Index>(first_key(g, row[l]).at[0], 0);
    end[l] = least<Index>(end_key(g, row[l]).at[0], keys);
    if (first[l] < end[l]) low = least(low, first[l]), high = greatest(high, end[l]);
    engine.largest[l] = part == 0 ? sink(g, row[l]).at[0] : Engine::minus_infinity();
    engine.total[l] = leads_query() && engine.largest[l] != Engine::minus_infinity();
  }
  if constexpr (RANGED) {
    Index* const bounds = (Index*)shared;
    low = fold_lanes<1, 32, Index>(low, [&](Index a, Index b) { return least(a, b); });
    high = fold_lanes<1, 32, Index>(high, [&](Index a, Index b) { return greatest(a, b); });
    if (thread_id() % 32 == 0) bounds[2 * engine.wave] = low, bounds[2 * engine.wave + 1] = high;
    barrier();
    LANES(4) low = least(low, bounds[2 * l]), high = greatest(high, bounds[2 * l + 1]);
    barrier();
  }
  const Index share = quotient<Index>(greatest<Index>(high - low, 0) + parts * KEYS - 1, parts * KEYS) * KEYS;
  low += part * share;
  high = least(high, low + share);

  // Keys past the last that any query sees repeat it: what lies there in a cache may be NaN, which no weight hides.
  Feed<Engine::ROWS, Engine::KEY_BYTES, Engine::THREADS, false, Index, FetchQ> q{fetch_q, g, first_row, rows - 1};
  Feed<KEYS, Engine::KEY_BYTES, Engine::THREADS, false, Index, FetchK> k{fetch_k, g, low, high - 1};
  ValueFeed<KEYS, Engine::VALUE_BYTES, Engine::THREADS, Index, FetchV> v{{fetch_v, g, low, high - 1}};
  auto start = [&](char* tile, Index key) LAMBDA {
    k.first_row = v.first_row = key;
    k.start(tile, 0), v.start(tile + K_BYTES, 0);
    close_copies();
  };
  auto complete = [&](char* tile) LAMBDA { k.finish(tile), v.finish(tile + K_BYTES); };

  u32 current = Q_BYTES, vacant = Q_BYTES + (STAGES - 1) * STAGE_BYTES;
  if (low < high) {
    start(shared + current, low);
    q.bring(shared), close_copies();
    complete(shared + current);
  }
  _Pragma("unroll 1") for (Index base = low; base < high; base += KEYS) {
    await_copies<0>();
    barrier();
    const bool more = base + KEYS < high;
    if (STAGES > 1 && more) start(shared + vacant, base + KEYS);
    if (first_row + 16 * engine.wave < rows) {
      // Seeing it grow step by step, the compiler would keep the address of each key's bias in a register.
      const Index tile_base = uniform(base);
      bool whole = true;
      LANES(OWN_QUERIES) whole &= base >= first[l] && base + KEYS <= end[l];
      engine.step(shared, shared + current, shared + current + K_BYTES, whole, [&](int slot, u32 offset, float score, bool whole) LAMBDA {
        const Index key = tile_base + (Index)offset;
        const float value = logit(score) + bias(g, row[slot], whole ? key : least(key, high - 1)).at[0];
        return whole || (key >= first[slot] && key < end[slot]) ? value : Engine::minus_infinity();
      });
    }
    if (STAGES == 1 && more) barrier(), start(shared + vacant, base + KEYS);
    if (more) complete(shared + vacant);
    const u32 used = current;
    current = vacant, vacant = used;
  }

  float inverse[OWN_QUERIES];
  bool blank[OWN_QUERIES];
  LANES(OWN_QUERIES) {
    const float total = fold_query(engine.total[l], [&](float a, float b) { return a + b; });
    const bool keyless = greatest(first[l], low) >= least(end[l], high);
    blank[l] = keyless || (ZERO_NAN && !(total > 0.0f)) || (parts > 1 && total == 0.0f);
    inverse[l] = 1.0f / total;
    if (leads_query() && first_row + 16 * engine.wave + own_query(l) < rows) finish_row(result, row[l], engine.largest[l] + op_log(total));
  }
  UNROLL for (int j = 0; j < Engine::WIDE; ++j) LANES(8) {
    set_sum(engine.output[j], l, blank[query_slot(l)] ? 0.0f : sum_at(engine.output[j], l) * inverse[query_slot(l)]);
  }
  drain<Engine, WIDTH, 1, Index>(engine, shared, result, first_row, 0, rows, Engine::VALUE_WIDTH, finish);
}
