//! Places a segment's temporaries in one block of memory, so that those never alive together share it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::{Argument, Buffer, Segment};

/// Every offset is a multiple of this, so that no two temporaries share a cache line.
const ALIGNMENT: u64 = 256;
/// How many others a temporary may overlap in time, on average, for the tighter placement to be tried.
const MOST_NEIGHBOURS: usize = 64;

/// Where each temporary lies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Arena {
    pub offsets: Vec<u64>,
    /// Saturates for sizes that no device has.
    pub bytes: u64,
}

/// The order in which a segment's temporaries come and go, which is the same for all sizes.
#[derive(Clone, Debug)]
pub struct Lifetimes {
    /// The launch, whether the temporary ends rather than begins there, and the temporary.
    events: Vec<(usize, bool, usize)>,
}

impl Lifetimes {
    pub fn new(segment: &Segment) -> Self {
        let mut spans = BTreeMap::new();
        for (position, launch) in segment.launches.iter().enumerate() {
            for argument in launch.variants.iter().flat_map(|variant| &variant.arguments) {
                if let Argument::Buffer(Buffer::Temporary(temporary)) = argument {
                    spans.entry(*temporary).or_insert((position, position)).1 = position;
                }
            }
        }
        let events = spans.into_iter().flat_map(|(id, (first, last))| [(first, false, id), (last, true, id)]);
        let mut events: Vec<_> = events.collect();
        events.sort_unstable();
        Self { events }
    }

    /// The most bytes that are alive at once, which no arena can be smaller than.
    pub fn peak(&self, sizes: &[u64]) -> u64 {
        let step = |live: &mut u64, &(_, ends, id): &(usize, bool, usize)| {
            *live = if ends { live.saturating_sub(sizes[id]) } else { live.saturating_add(sizes[id]) };
            Some(*live)
        };
        self.events.iter().scan(0, step).max().unwrap_or(0)
    }

    pub fn place(&self, sizes: &[u64]) -> Arena {
        let (quick, peak) = (self.in_order(sizes), self.peak(sizes));
        if quick.bytes == u64::MAX || quick.bytes - quick.bytes / 32 <= peak {
            return quick;
        }
        self.largest_first(sizes).filter(|tight| tight.bytes < quick.bytes).unwrap_or(quick)
    }

    /// Gives each temporary, from the largest down, the lowest offset that is free for all its life. It gives up
    /// where so many are alive together that this would take long.
    fn largest_first(&self, sizes: &[u64]) -> Option<Arena> {
        let (mut neighbours, mut live) = (vec![Vec::new(); sizes.len()], BTreeSet::new());
        let (mut order, mut pairs) = (Vec::new(), 0);
        for &(_, ends, temporary) in &self.events {
            if ends {
                live.remove(&temporary);
                continue;
            }
            pairs += live.len();
            if pairs > MOST_NEIGHBOURS * sizes.len() {
                return None;
            }
            live.iter().for_each(|&other: &usize| neighbours[other].push(temporary));
            neighbours[temporary].extend(&live);
            live.insert(temporary);
            order.push(temporary);
        }
        order.sort_by_key(|&temporary| Reverse(sizes[temporary]));
        let mut ranges = vec![(0, 0); sizes.len()];
        for temporary in order {
            let mut taken: Vec<(u64, u64)> = neighbours[temporary].iter().map(|&other| ranges[other]).collect();
            taken.sort_unstable();
            let size = sizes[temporary].max(1).next_multiple_of(ALIGNMENT);
            let offset =
                taken.into_iter().fold(0, |at, (start, end)| if at + size <= start { at } else { at.max(end) });
            ranges[temporary] = (offset, offset.checked_add(size).filter(|&end| end < 1 << 48)?);
        }
        let bytes = ranges.iter().map(|range| range.1).max()?;
        Some(Arena { offsets: ranges.into_iter().map(|range| range.0).collect(), bytes })
    }

    /// Gives each temporary, as it begins, the smallest gap that holds it.
    fn in_order(&self, sizes: &[u64]) -> Arena {
        let mut arena = Arena { offsets: vec![0; sizes.len()], bytes: 0 };
        let mut gaps = Gaps::default();
        for &(_, ends, temporary) in &self.events {
            let Some(size) = sizes[temporary].max(1).checked_next_multiple_of(ALIGNMENT).filter(|&size| size < 1 << 48)
            else {
                return Arena { bytes: u64::MAX, ..arena };
            };
            if ends {
                gaps.give(arena.offsets[temporary], size);
            } else if let Some(offset) = gaps.take(size) {
                arena.offsets[temporary] = offset;
            } else {
                let offset = gaps.take_ending_at(arena.bytes).unwrap_or(arena.bytes);
                arena.offsets[temporary] = offset;
                arena.bytes = offset + size;
                if arena.bytes >= 1 << 48 {
                    return Arena { bytes: u64::MAX, ..arena };
                }
            }
        }
        arena
    }
}

/// Free ranges, none of them adjacent.
#[derive(Default)]
struct Gaps {
    by_offset: BTreeMap<u64, u64>,
    by_size: BTreeSet<(u64, u64)>,
}

impl Gaps {
    fn remove(&mut self, offset: u64) -> Option<u64> {
        let size = self.by_offset.remove(&offset)?;
        self.by_size.remove(&(size, offset));
        Some(size)
    }

    fn take(&mut self, size: u64) -> Option<u64> {
        let &(found, offset) = self.by_size.range((size, 0)..).next()?;
        self.remove(offset);
        if found > size {
            self.give(offset + size, found - size);
        }
        Some(offset)
    }

    fn take_ending_at(&mut self, end: u64) -> Option<u64> {
        let (&offset, _) = self.by_offset.range(..end).next_back().filter(|&(offset, size)| offset + size == end)?;
        self.remove(offset).map(|_| offset)
    }

    fn give(&mut self, offset: u64, size: u64) {
        let end = offset + size + self.remove(offset + size).unwrap_or(0);
        let start = self.take_ending_at(offset).unwrap_or(offset);
        self.by_offset.insert(start, end - start);
        self.by_size.insert((end - start, start));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lifetimes(spans: &[(usize, usize)]) -> Lifetimes {
        let events = spans.iter().enumerate().flat_map(|(id, &(first, last))| [(first, false, id), (last, true, id)]);
        let mut events: Vec<_> = events.collect();
        events.sort_unstable();
        Lifetimes { events }
    }

    #[test]
    fn a_chain_needs_two_buffers() {
        let spans: Vec<_> = (0..100).map(|launch| (launch, launch + 1)).collect();
        assert_eq!(lifetimes(&spans).place(&[1000; 100]).bytes, 2048);
        assert_eq!(lifetimes(&spans).place(&[u64::MAX / 2; 100]).bytes, u64::MAX);
    }

    #[test]
    fn a_small_early_temporary_does_not_split_the_arena() {
        let (lifetimes, sizes) = (lifetimes(&[(0, 0), (0, 1), (1, 2)]), [256, 512, 1024]);
        assert_eq!((lifetimes.in_order(&sizes).bytes, lifetimes.peak(&sizes)), (1792, 1536));
        assert_eq!(lifetimes.place(&sizes).bytes, 1536);
    }

    #[test]
    fn live_temporaries_never_overlap() {
        let mut state = 1u64;
        let mut random = |limit: u64| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) % limit
        };
        for _ in 0..100 {
            let mut span = |_| (random(30) as usize, random(8) as usize);
            let spans: Vec<_> = (0..40).map(&mut span).map(|(first, length)| (first, first + length)).collect();
            let sizes: Vec<_> = (0..40).map(|_| random(5000)).collect();
            let Arena { offsets, bytes } = lifetimes(&spans).place(&sizes);
            for a in 0..40 {
                assert!(offsets[a] % ALIGNMENT == 0 && offsets[a] + sizes[a] <= bytes);
                for b in (0..a).filter(|&b| spans[a].0 <= spans[b].1 && spans[b].0 <= spans[a].1) {
                    assert!(offsets[a] + sizes[a] <= offsets[b] || offsets[b] + sizes[b] <= offsets[a]);
                }
            }
        }
    }
}
