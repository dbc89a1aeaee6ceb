
// What both engines of linear attention share. The columns of a state evolve apart from each other, so a workgroup's
// last waves, the keepers, hold BLOCK_N of them in registers from the first token to the last. They never wait for
// global memory: other waves compute the next chunk's operands into LDS, and finish the readings of the chunk before.
// `plan/recurrence.rs` describes the config C.

template <typename C> DEVICE u32 keeper_id() { return thread_id() - (C::THREADS - C::WAVES * WAVE_SIZE); }

// A workgroup's share: columns of state `g`, and the queries from `start` to `end` in row `head` of the operands.
template <typename C, typename Index> struct Stretch {
  Index g, head, first_column, start, end;

  // False if there is none. Each sequence has `heads` of the `groups` states, and the tokens that `bound` gives it.
  template <typename Bound> DEVICE bool find(Index groups, Index heads, Index tokens, Index columns, Bound bound) {
    const u32 tiles_n = quotient<Index>(columns + C::BLOCK_N - 1, C::BLOCK_N);
    if (workgroup_id() >= (u32)groups * tiles_n) return false;
    g = workgroup_id() / tiles_n, head = residue(g, heads), first_column = workgroup_id() % tiles_n * C::BLOCK_N;
    auto row_at = [&](Index at) LAMBDA { return least(greatest<Index>(bound(at).at[0], 0), tokens) * C::SHARING; };
    start = row_at(quotient(g, heads)), end = row_at(quotient(g, heads) + 1);
    return true;
  }
};

// Deals the ITEMS items of each step of a chunk out to the helpers, a workgroup's first waves. Neighbouring threads
// take neighbouring items, or if ACROSS, steps.
template <typename C, int ITEMS, bool ACROSS = false> struct Errands {
  static constexpr int HELPERS = C::HELPERS * WAVE_SIZE, COUNT = C::CHUNK * ITEMS,
                       TURNS = (COUNT + HELPERS - 1) / HELPERS;

  template <typename Visit> DEVICE static void each(Visit visit) {
    UNROLLED(TURNS) {
      const u32 at = e * HELPERS + thread_id() % HELPERS;
      if (COUNT % HELPERS == 0 || at < COUNT)
        visit(e, ACROSS ? at % C::CHUNK : at / ITEMS, ACROSS ? at / C::CHUNK : at % ITEMS);
    }
  }
};
