
// Each element folded with all before it in its row. Every thread of a team takes one stretch of the row: it
// folds the stretch, learns what comes before it, and walks it again.
template <typename C, typename Index, typename T, typename Element, typename Fold, typename Finish>
DEVICE void scan_rows(Index rows, Index columns, T identity, Element element, Fold fold, Finish finish) {
  constexpr int TEAM = C::TEAM;
  const i64 wanted = (i64)workgroup_id() * (C::THREADS / TEAM) + thread_id() / TEAM;
  if (wanted >= rows) return;
  const Index row = wanted, member = thread_id() % TEAM, stretch = quotient<Index>(columns + TEAM - 1, TEAM);
  const Index first = least(member * stretch, columns), end = least(first + stretch, columns);
  T sum = identity;
  if constexpr (TEAM > 1) {
    SHARED T totals[TEAM];
    T total = identity;
    for (Index column = first; column < end; ++column) total = fold(total, widen(element(row, column).at[0]));
    totals[member] = total;
    barrier();
    for (Index earlier = 0; earlier < member; ++earlier) sum = fold(sum, totals[earlier]);
  }
  for (Index column = first; column < end; ++column)
    finish(row, column, sum = fold(sum, widen(element(row, column).at[0])));
}

// NaN counts as the largest.
template <typename T> DEVICE bool is_above(T a, T b) { return a > b || (a != a && b == b); }

// The positions of a row's keys in sorted order. Equal keys keep their order.
//
// A bitonic network in which every exchange puts the smaller first, so that a row of any length can be taken as
// padded with keys that never move.
template <typename C, typename Index, typename Key>
DEVICE void sort_rows(Index rows, Index columns, bool descending, Key key, i32* out) {
  if (workgroup_id() >= rows) return;
  const Index row = workgroup_id();
  volatile i32* const order = out + row * columns;
  for (Index at = thread_id(); at < columns; at += C::THREADS) order[at] = at;

  for (u32 run = 1; run < columns; run *= 2) {
    for (u32 distance = run; distance > 0; distance /= 2) {
      barrier();
      for (u32 pair = thread_id();; pair += C::THREADS) {
        const u32 low = pair + (pair & -distance), high = low ^ (distance == run ? 2 * run - 1 : distance);
        if (low >= columns) break;
        if (high >= columns) continue;
        const i32 i = order[low], j = order[high];
        const auto a = widen(key(row, i).at[0]), b = widen(key(row, j).at[0]);
        const bool above = is_above(a, b), below = is_above(b, a);
        if (above || below ? above != descending : i > j) order[low] = j, order[high] = i;
      }
    }
  }
}

// The positions in a row of its keys, when each two sorted runs are merged. Equal keys keep their order. A thread
// searches for the first of its ITEMS results, and merges on from there.
template <typename C, typename Index, typename Key>
DEVICE void merge_rows(Index rows, Index columns, Index run, bool descending, Key key, i32* out) {
  const Index stretches = quotient<Index>(columns + C::ITEMS - 1, C::ITEMS);
  const i64 thread = (i64)workgroup_id() * C::THREADS + thread_id();
  if (thread >= (i64)rows * stretches) return;
  const Index row = quotient<Index>(thread, stretches), start = residue<Index>(thread, stretches) * C::ITEMS;
  Index first = quotient(start, run) / 2 * 2 * run;
  Index second = first + least(run, columns - first), end = second + least(run, columns - second);
  auto overtakes = [&](Index later, Index earlier) LAMBDA {
    const auto a = widen(key(row, later).at[0]), b = widen(key(row, earlier).at[0]);
    return descending ? is_above(a, b) : is_above(b, a);
  };
  // The first run's keys up to `low` come before the start.
  Index low = greatest(start - (end - second), first), high = least(start, second);
  while (low < high) {
    const Index middle = low + (high - low) / 2;
    if (overtakes(second + (start - 1 - middle), middle)) high = middle;
    else low = middle + 1;
  }
  Index later = second + (start - low);
  UNROLL_BY(1) for (Index column = start; column < least<Index>(start + C::ITEMS, columns); ++column) {
    if (C::ITEMS > 1 && column == end) {
      low = end;
      later = second = low + least(run, columns - low);
      end = second + least(run, columns - second);
    }
    const bool is_second = low == second || (later < end && overtakes(later, low));
    out[row * columns + column] = is_second ? later++ : low++;
  }
}

// Keeps each candidate that conflicts with none that is kept before it. A workgroup takes a row, and each of its
// threads ITEMS candidates.
template <typename C, typename Index, typename Candidate, typename Conflict>
DEVICE void suppress_rows(Index rows, Index columns, Candidate candidate, Conflict conflict, bool* out) {
  if (workgroup_id() >= rows) return;
  const Index row = workgroup_id();
  SHARED u32 stands[C::THREADS * C::ITEMS];
  for (Index own = thread_id(); own < columns; own += C::THREADS) stands[own] = candidate(row, own).at[0];
  barrier();
  // A turn changes only later entries, which no other thread reads before the turn's barrier.
  for (Index at = 0; at < columns; ++at) {
    if (!stands[at]) continue;
    UNROLL_BY(1) for (int item = C::ITEMS > 1 ? at / C::THREADS : 0; item < C::ITEMS; ++item) {
      const Index own = item * C::THREADS + thread_id();
      if (own > at && own < columns && stands[own] && conflict(row, at, own).at[0]) stands[own] = false;
    }
    barrier();
  }
  for (Index own = thread_id(); own < columns; own += C::THREADS) out[row * columns + own] = stands[own];
}
