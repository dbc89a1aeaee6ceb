
// Up to 16 rows of activations times quantised weights, on matrix cores. Neither passes through LDS.
//
// In one turn a wave takes four units of 16 bytes from each of its columns of weights, and the activations that they
// meet. A lane holds two of each block's 64 units, which `slot_row` and `slot_unit` name. The waves that share
// columns take DEPTH turns each in rotation, and request their next before they use them. `plan/skinny.rs` describes C.
template <typename C> struct SkinnyEngine {
  typedef float Acc;
  static constexpr int TILES = C::BLOCK_N / C::WAVES_N / 16;

  Accumulator acc[TILES] = {};
  const u32 wave_n = wave_id() % C::WAVES_N, wave_k = wave_id() / C::WAVES_N;

  // The weights are the left operand, so the blocks are transposed.
  DEVICE void write_pass(int, float* out) {
    out += wave_k * (C::BLOCK_M * C::Epilogue::PITCH) + 16 * TILES * wave_n;
    UNROLL for (int j = 0; j < TILES; ++j) UNROLLED(C::BLOCK_M / 2) {
      out[acc_column(e) * C::Epilogue::PITCH + 16 * j + acc_row(e)] = acc_at(acc[j], e);
    }
  }
};

template <typename C, typename Index, typename Enter, typename Activations, typename Words, typename Scale,
          typename Zero, typename Finish>
DEVICE void skinny(Index groups, Index rows, Enter enter, Activations activations, Words words, Scale scale, Zero zero,
                   Finish finish) {
  typedef typename C::Element T;
  constexpr int TILES = SkinnyEngine<C>::TILES, N = C::N, UNITS = C::UNITS, RUNS = C::RUNS, BITS = C::BITS;
  constexpr int CHUNKS = 16 / BITS, TURNS = (UNITS + 3) / 4, ROUND = C::DEPTH * C::WAVES_K;
  SHARED_BYTES(lds, C::LDS_BYTES);

  const u32 tiles_m = quotient<Index>(rows + C::BLOCK_M - 1, C::BLOCK_M), tiles_n = (N + C::BLOCK_N - 1) / C::BLOCK_N;
  if (workgroup_id() >= (u32)groups * tiles_m * tiles_n) return;
  const Index g = workgroup_id() / tiles_m / tiles_n, first_row = workgroup_id() % tiles_m * C::BLOCK_M;
  const Index first_column = workgroup_id() / tiles_m % tiles_n * C::BLOCK_N;
  SkinnyEngine<C> engine;

  struct Turn {
    Chunk activations[CHUNKS][2];
    Pack<u32, 4> packed[TILES][2];
    decltype(scale(0, 0, 0, 0, 0, 0)) scales[TILES][2][RUNS];
    decltype(zero(0, 0, 0, 0, 0, 0)) zeros[TILES][2][RUNS];
  } next[C::DEPTH];
  // Lanes past the end of a row, of the rows or of the columns repeat the last.
  auto unit_of = [&](u32 turn, int slot) LAMBDA -> Index {
    return UNITS % 4 == 0 ? slot_unit(slot) : least<u32>(slot_unit(slot), UNITS - 1 - 4 * turn);
  };
  auto request_weights = [&](int place, u32 turn) LAMBDA {
    UNROLL for (int j = 0; j < TILES; ++j) UNROLL for (int slot = 0; slot < 2; ++slot) {
      const u32 wanted = first_column + 16 * (engine.wave_n * TILES + j) + slot_row(slot);
      const u32 column = N % C::BLOCK_N == 0 ? wanted : least<u32>(wanted, N - 1);
      const Index unit = unit_of(turn, slot);
      next[place].packed[j][slot] = words(g, column / 8, column % 8, turn, unit);
      UNROLLED(RUNS) next[place].scales[j][slot][e] = scale(g, column / 8, column % 8, turn, unit, e);
      UNROLLED(RUNS) next[place].zeros[j][slot][e] = zero(g, column / 8, column % 8, turn, unit, e);
    }
  };
  auto request_activations = [&](int place, u32 turn) LAMBDA {
    UNROLL for (int slot = 0; slot < 2; ++slot) {
      const Index row = least<Index>(first_row + slot_row(slot) % C::BLOCK_M, rows - 1);
      UNROLLED(CHUNKS) {
        next[place].activations[e][slot] =
            slot == 1 && SLOTS_ARE_ROWS && C::BLOCK_M == 8
                ? next[place].activations[e][0]
                : bits_as<Chunk>(activations(g, row, (4 * (Index)turn + unit_of(turn, slot)) * CHUNKS + e));
      }
    }
  };
  auto use = [&](const Turn& held, u32 turn) LAMBDA {
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      Chunk own[2];
      UNROLLED(2) own[e] = UNITS % 4 == 0 || 4 * turn + slot_unit(e) < UNITS ? held.activations[chunk][e] : Chunk{};
      const Fragment rows[2] = {b_from_slots(own, 0), b_from_slots(own, 1)};
      UNROLL for (int j = 0; j < TILES; ++j) {
        const int run = chunk * RUNS / CHUNKS;
        UNROLLED(2)
          own[e] = expand<BITS, C::FLOATS>(held.scales[j][e][run].at[0], held.zeros[j][e][run].at[0], held.packed[j][e],
                                           4 * chunk, 0);
        UNROLLED(2) mma((T*)nullptr, (T*)nullptr, a_from_slots(own, e), rows[e], engine.acc[j]);
      }
    }
    UNROLLED(TILES) settle(engine.acc[e]);
  };

  // Weights do not depend on the kernel before, so their first turns need not wait for it.
  if (!C::B_CONSTANT) await_predecessor();
  const u32 turns = enter(g, first_row) ? TURNS : 0;
  auto each = [&](u32 first, auto visit) LAMBDA {
    if (first < turns)
      UNROLLED(C::DEPTH)
        if (TURNS % C::DEPTH == 0 || first + e < TURNS) visit(e, first + e);
  };
  each(C::DEPTH * engine.wave_k, request_weights);
  if (C::B_CONSTANT) await_predecessor();
  each(C::DEPTH * engine.wave_k, request_activations);
  admit_successor();
  UNROLL_BY(1) for (u32 first = C::DEPTH * engine.wave_k; first < turns; first += ROUND) {
    Turn held[C::DEPTH];
    UNROLLED(C::DEPTH) held[e] = next[e];
    each(first + ROUND, request_weights), each(first + ROUND, request_activations);
    each(first, [&](int place, u32 turn) LAMBDA { use(held[place], turn); });
  }
  epilogue<typename C::Epilogue, Index>(engine, lds, g, first_row, first_column, rows, N, finish);
}
