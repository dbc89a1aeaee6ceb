//! Optional watchers of LDS traffic: races between waves, and bank conflicts.

use super::Group;
use super::lanes::{Lanes, active};
use super::transfer::Access;

/// The waves that touched one byte between two barriers, as masks.
#[derive(Clone, Copy, Default)]
struct Touches {
    interval: u32,
    read: u32,
    written: u32,
    atomic: u32,
}

/// Finds two waves that touch one byte, one of them writing, with no barrier between.
pub struct Races {
    bytes: Vec<Touches>,
    interval: u32,
}

impl Races {
    pub fn new(lds_size: usize) -> Races {
        Races { bytes: vec![Touches::default(); lds_size], interval: 0 }
    }

    /// Forgets all accesses so far.
    pub fn barrier(&mut self) {
        self.interval = self.interval.wrapping_add(1);
    }

    fn touch(&mut self, wave: usize, access: Access, address: u32) -> Result<(), String> {
        let me = 1 << wave;
        for byte in &mut self.bytes[address as usize..][..access.size() as usize] {
            if byte.interval != self.interval {
                *byte = Touches { interval: self.interval, ..Touches::default() };
            }
            let (mine, conflicting) = if access.is(Access::ATOMIC) {
                (&mut byte.atomic, byte.read | byte.written)
            } else if access.is(Access::STORE) {
                let all = byte.read | byte.written | byte.atomic;
                (&mut byte.written, all)
            } else {
                (&mut byte.read, byte.written | byte.atomic)
            };
            *mine |= me;
            if let Some(other) = active(conflicting & !me).next() {
                let did = if (byte.written | byte.atomic) >> other & 1 != 0 { "wrote" } else { "read" };
                let verb = access.verb();
                return Err(format!(
                    "LDS race: {verb} at {address:#x}, which wave {other} {did} with no barrier between"
                ));
            }
        }
        Ok(())
    }
}

/// The extra cycles of an access. Each cycle serves consecutive lanes worth 128 bytes, and each of the
/// 32 banks gives one word a cycle to any number of them.
fn bank_conflicts(addresses: &Lanes, size: u32, exec: u32) -> u64 {
    let lanes = 32 / size.div_ceil(4).next_power_of_two();
    let mut conflicts = 0;
    for first in (0..32).step_by(lanes as usize) {
        let (mut words, mut counts, mut worst) = ([[0u16; 32]; 32], [0; 32], 1);
        for lane in active(exec & (!0 >> (32 - lanes)) << first) {
            for word in addresses[lane] / 4..(addresses[lane] + size).div_ceil(4) {
                let (seen, count) = (&mut words[word as usize % 32], &mut counts[word as usize % 32]);
                if !seen[..*count].contains(&(word as u16)) {
                    seen[*count] = word as u16;
                    *count += 1;
                    worst = worst.max(*count);
                }
            }
        }
        conflicts += worst as u64 - 1;
    }
    conflicts
}

/// Shows the watchers an access that is in bounds.
#[inline(never)]
pub(super) fn observe(g: &mut Group, wave: usize, access: Access, addresses: &Lanes, exec: u32) -> Result<(), String> {
    if let Some(counters) = &mut g.counters {
        counters.lds.add(access.is(Access::STORE), access.is(Access::ATOMIC), exec.count_ones() * access.size());
        counters.lds_bank_conflicts += bank_conflicts(addresses, access.size(), exec);
    }
    g.races
        .as_mut()
        .map_or(Ok(()), |races| active(exec).try_for_each(|lane| races.touch(wave, access, addresses[lane])))
}
