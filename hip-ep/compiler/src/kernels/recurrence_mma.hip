
// Linear attention on matrix cores, sixteen tokens at a time. With S the state before a chunk, d(t) the decay from
// there to token t, and d(t, s) that from token s to t:
//
//   U = T (V - d K S)    is what each token adds, where T = (I + L)^-1 rate and L(t, s < t) = rate(t) d(t, s) k(t).k(s)
//   d Q S + P U          are the readings, where P(t, s <= t) = d(t, s) q(t).k(s)
//   d(15) S + K' d(15, s) U  is the next state.
//
// T and P do not depend on the state. Two waves, the solvers, make them while the keepers multiply K and Q by S.
//
// A keeper holds 16 columns of the state as attention holds 16 queries, so a product's result is the next one's
// operand. That reorders its depth, so tiles have token or key `operand_depth(r)` in their row r.

template <typename C> struct __attribute__((aligned(16))) ChunkMemory {
  typedef typename C::Element T;
  static constexpr int ROW_BYTES = 2 * C::DEPTH, PITCH = C::BLOCK_N + 16;

  struct Stage {
    // `turned` has the transpose of each 16 x 16 block of `keys`.
    char keys[16 * ROW_BYTES], queries[16 * ROW_BYTES], turned[16 * ROW_BYTES];
    T values[16][PITCH];
    // By token: the rate, the logarithm of d(t), d(t), and d(15, t), which is zero past the end.
    Pack<float, 4> gates[16];
  } stages[2];
  float readings[16][PITCH], lower[16][16];
  // T, and beside it P.
  char mixes[16 * 64];

  template <int BYTES> DEVICE static T& at(char* tile, u32 row, u32 depth) {
    return *(T*)(tile + chunk_offset<BYTES>(row, depth / 8) + depth % 8 * 2);
  }
};

// The token or the key, within its block, that an accumulator's element belongs to.
DEVICE u32 own_depth(int element) { return operand_depth(block_column(element)); }

template <typename C> struct ChunkKeeper {
  typedef typename C::Element T;
  typedef ChunkMemory<C> Memory;
  static constexpr int BLOCKS = (C::HEAD_DIM + 15) / 16;

  Accumulator state[BLOCKS] = {};

  DEVICE static u32 column(int element) { return keeper_id<C>() / WAVE_SIZE * 16 + own_query(query_slot(element)); }

  // Visits the elements of the state that exist, with their coordinates in memory.
  template <typename Index, typename Visit> DEVICE void each(Index first_column, Index columns, Visit visit) {
    UNROLL for (int slot = 0; slot < OWN_QUERIES; ++slot) {
      const Index own = first_column + keeper_id<C>() / WAVE_SIZE * 16 + own_query(slot);
      if (own >= columns) continue;
      UNROLL for (int block = 0; block < BLOCKS; ++block) UNROLLED(8) {
        const Index key = 16 * block + own_depth(e);
        if (query_slot(e) == slot && (16 * block + 16 <= C::HEAD_DIM || key < C::HEAD_DIM))
          visit(state[block], e, C::TRANSPOSED ? own : key, C::TRANSPOSED ? key : own);
      }
    }
  }

  DEVICE void recall(const typename Memory::Stage& stage, Accumulator& recalled, Accumulator& read) {
    UNROLLED(BLOCKS) {
      const Fragment part = as_operand<T>(state[e]);
      if constexpr (C::DELTA) multiply_block<T>(part, load_b<Memory::ROW_BYTES>(stage.keys, 0, 2 * e), recalled);
      multiply_block<T>(part, load_b<Memory::ROW_BYTES>(stage.queries, 0, 2 * e), read);
    }
  }

  DEVICE void advance(Memory& memory, const typename Memory::Stage& stage, Accumulator recalled, Accumulator read) {
    Accumulator wanted, added = {};
    float remaining[8];
    UNROLLED(8) {
      const Pack<float, 4> gates = load_pack<4>(stage.gates[own_depth(e)].at);
      set_acc(wanted, e, widen(stage.values[block_column(e)][column(e)]) - gates.at[2] * acc_at(recalled, e));
      set_acc(read, e, acc_at(read, e) * gates.at[2]);
      remaining[e] = gates.at[3];
    }
    if constexpr (C::DELTA) multiply_block<T>(as_operand<T>(wanted), load_b<64>(memory.mixes, 0, 0), added);
    else added = wanted;
    multiply_block<T>(as_operand<T>(added), load_b<64>(memory.mixes, 0, 2), read);
    UNROLLED(8) set_acc(added, e, acc_at(added, e) * remaining[e]);
    const Fragment kept = as_operand<T>(added);
    const float decay = stage.gates[15].at[2];
    UNROLL for (int block = 0; block < BLOCKS; ++block) {
      UNROLLED(8) set_acc(state[block], e, acc_at(state[block], e) * decay);
      multiply_block<T>(kept, load_b<Memory::ROW_BYTES>(stage.turned, 0, 2 * block), state[block]);
    }
    UNROLLED(8) memory.readings[block_column(e)][column(e)] = acc_at(read, e);
  }
};

// One wave makes T if it `inverts`, and else P.
template <typename C>
DEVICE void solve(ChunkMemory<C>& memory, const typename ChunkMemory<C>::Stage& stage, bool inverts) {
  typedef typename C::Element T;
  typedef ChunkMemory<C> Memory;
  Accumulator products = {};
  UNROLLED(ChunkKeeper<C>::BLOCKS) {
    multiply_block<T>(load_a<Memory::ROW_BYTES>(inverts ? stage.keys : stage.queries, 0, 2 * e),
                      load_b<Memory::ROW_BYTES>(stage.keys, 0, 2 * e), products);
  }
  UNROLLED(8) {
    const u32 row = own_query(query_slot(e)), t = operand_depth(row), s = own_depth(e);
    const float decayed = acc_at(products, e) * fast_exp2(stage.gates[t].at[1] - stage.gates[s].at[1]);
    if (inverts) memory.lower[t][s] = decayed * stage.gates[t].at[0];
    else Memory::template at<64>(memory.mixes, row, 16 + s) = narrow<T>(s <= t ? decayed : 0.0f);
  }
  if (!inverts) return;
  wave_barrier();
  // Each lane finds a column by substitution.
  const u32 own = thread_id() % 16;
  const float rate = stage.gates[own].at[0];
  float solved[16];
  UNROLL for (int t = 0; t < 16; ++t) {
    solved[t] = t == own ? rate : 0.0f;
    UNROLLED(t) solved[t] -= load_pack<4>(memory.lower[t] + e / 4 * 4).at[e % 4] * solved[e];
  }
  if (thread_id() % WAVE_SIZE < 16)
    UNROLLED(16) Memory::template at<64>(memory.mixes, operand_row(e), own) = narrow<T>(solved[e]);
}

// Sums over the lanes, of 16, up to and including each. `total` becomes the sum of all.
template <int MASK = 1> DEVICE float running_sum(float sum, float& total) {
  if constexpr (MASK == 16) return sum;
  else {
    const float other = exchange<MASK>(total);
    total += other;
    return running_sum<2 * MASK>(thread_id() & MASK ? sum + other : sum, total);
  }
}

template <typename C, typename Index, typename Bound, typename Query, typename Key, typename Value, typename Decay,
          typename Rate, typename Past, typename Finish, typename Present>
DEVICE void recur(Index groups, Index heads, Index tokens, Index columns, Bound bound, Query query, Key key,
                  Value value, Decay decay, Rate rate, Past past, Finish finish, Present present) {
  typedef typename C::Element T;
  typedef ChunkMemory<C> Memory;
  typedef typename Memory::Stage Stage;
  constexpr int COLUMNS = C::COLUMNS, ITEMS = C::HEAD_DIM / 8;
  typedef Errands<C, 2 * ChunkKeeper<C>::BLOCKS, true> AlongKeys;
  typedef Errands<C, C::BLOCK_N / COLUMNS> AlongValues;
  static_assert(sizeof(Memory) == C::LDS_BYTES && C::CHUNK == 16, "the planner must know the layout");
  SHARED_BYTES(lds, C::LDS_BYTES);
  Memory& memory = *(Memory*)lds;

  Stretch<C, Index> own;
  if (!own.find(groups, heads, tokens, columns, bound)) return;
  const Index first_item = own.first_column / COLUMNS, items = quotient<Index>(columns, COLUMNS);
  // Tokens past the end repeat the last, with no rate and no decay.
  auto token = [&](Index first, u32 step) LAMBDA { return least<Index>(first + step, own.end - 1); };

  auto bring_gates = [&](Stage& stage, Index first) LAMBDA {
    const u32 step = thread_id() % 16;
    const bool exists = first + (Index)step < own.end;
    const float given = decay(own.head, token(first, step), 0).at[0],
                speed = rate(own.head, token(first, step), 0).at[0];
    // Past this floor nothing remains, and differences of the sums would lose their digits.
    float total = exists ? op_max(given * 1.44269504f, -64.0f) : 0.0f;
    const float sum = running_sum(total, total);
    const Pack<float, 4> gates = {{exists ? speed : 0.0f, sum, fast_exp2(sum), exists ? fast_exp2(total - sum) : 0.0f}};
    if (thread_id() % WAVE_SIZE < 16) store_pack(stage.gates[step].at, 0, gates);
  };
  auto bring_values = [&](Stage& stage, Index first, int half) LAMBDA {
    AlongValues::each([&](int turn, u32 step, u32 item) LAMBDA {
      if (turn % 2 != half) return;
      store_pack(stage.values[operand_row(step)], (i32)(item * COLUMNS),
                 value(own.head, token(first, step), least<Index>(first_item + item, items - 1)));
    });
  };
  auto deliver = [&](Index first) LAMBDA {
    AlongValues::each([&](int, u32 step, u32 item) LAMBDA {
      if (first + (Index)step >= own.end || first_item + (Index)item >= items) return;
      const Pack<float, COLUMNS> readings = load_pack<COLUMNS>(memory.readings[operand_row(step)] + item * COLUMNS);
      finish(own.head, first + step, first_item + item, readings.at, [] { return true; });
    });
  };

  // Every wave goes through this loop, each in its own role. A turn has two halves, and while the keepers take the
  // chunk at `first` from one stage, the next is brought to the other.
  auto each_turn = [&](auto first_half, auto second_half) LAMBDA {
    u32 stage = 0;
    UNROLL_BY(1) for (Index first = own.start - 16; first < own.end; first += 16, stage ^= 1) {
      first_half(first, memory.stages[stage], memory.stages[stage ^ 1]);
      role_barrier();
      second_half(first, memory.stages[stage], memory.stages[stage ^ 1]);
      role_barrier();
    }
  };
  if (const u32 wave = wave_id(); wave >= C::HELPERS + 2) {
    ChunkKeeper<C> keeper;
    keeper.each(own.first_column, columns, [&](Accumulator& block, int e, Index row, Index column) LAMBDA {
      set_acc(block, e, widen(past(own.g, row, column).at[0]));
    });
    Accumulator recalled = {}, read = {};
    auto recall = [&](Index first, Stage& current, Stage&) LAMBDA {
      recalled = read = Accumulator{};
      if (first >= own.start) keeper.recall(current, recalled, read);
    };
    each_turn(recall, [&](Index first, Stage& current, Stage&) LAMBDA {
      if (first >= own.start) keeper.advance(memory, current, recalled, read);
    });
    keeper.each(own.first_column, columns, [&](Accumulator& block, int e, Index row, Index column) LAMBDA {
      const float element = acc_at(block, e);
      present(own.g, row, column, &element);
    });
  } else if (wave >= C::HELPERS) {
    const bool inverts = wave == C::HELPERS;
    auto prepare = [&](Index first, Stage& current, Stage&) LAMBDA {
      if (first >= own.start && (C::DELTA || !inverts)) solve<C>(memory, current, inverts);
    };
    each_turn(prepare, [&](Index first, Stage&, Stage& next) LAMBDA {
      if (!inverts && first + 16 < own.end) bring_gates(next, first + 16);
    });
  } else {
    Chunk keys[AlongKeys::TURNS] = {}, queries[AlongKeys::TURNS] = {};
    auto request = [&](Index first, Stage&, Stage& next) LAMBDA {
      if (first > own.start) deliver(first - 16);
      if (first + 16 >= own.end) return;
      AlongKeys::each([&](int turn, u32 step, u32 item) LAMBDA {
        if (ITEMS % 2 != 0 && item == ITEMS) return;
        keys[turn] = bits_as<Chunk>(key(own.head, token(first + 16, step), item));
        queries[turn] = bits_as<Chunk>(query(own.head, token(first + 16, step), item));
      });
      bring_values(next, first + 16, 0);
    };
    each_turn(request, [&](Index first, Stage&, Stage& next) LAMBDA {
      if (first + 16 >= own.end) return;
      bring_values(next, first + 16, 1);
      AlongKeys::each([&](int turn, u32 step, u32 item) LAMBDA {
        const u32 offset = chunk_offset<Memory::ROW_BYTES>(operand_row(step), item);
        *(Chunk*)(next.keys + offset) = keys[turn], *(Chunk*)(next.queries + offset) = queries[turn];
        UNROLLED(8) {
          Memory::template at<Memory::ROW_BYTES>(next.turned, operand_row(item % 2 * 8 + e), item / 2 * 16 + step) =
              bits_as<Pack<T, 8>>(keys[turn]).at[e];
        }
      });
    });
    if (own.start < own.end) deliver(own.start + (own.end - own.start - 1) / 16 * 16);
  }
}
