//! Moves data between registers and host addresses that were already checked.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use super::lanes::{Lanes, active};
use super::{Inst, Wave};

/// The shape of a memory access, as kept in a step's flags.
#[derive(Clone, Copy)]
pub struct Access(pub u16);

impl Access {
    const SIZE: u16 = 0x1f;
    pub const STORE: u16 = 0x20;
    pub const ATOMIC: u16 = 0x40;
    pub const SIGNED: u16 = 0x80;
    /// The vector address has 64 bits.
    pub const WIDE_ADDRESS: u16 = 0x100;

    /// Bytes a lane.
    #[inline(always)]
    pub fn size(self) -> u32 {
        (self.0 & Self::SIZE).into()
    }

    #[inline(always)]
    pub fn is(self, flag: u16) -> bool {
        self.0 & flag != 0
    }

    pub fn verb(self) -> &'static str {
        match (self.is(Self::ATOMIC), self.is(Self::STORE)) {
            (true, _) => "atomic",
            (_, true) => "write",
            _ => "read",
        }
    }
}

/// A host address for each lane.
pub type Places = [usize; 32];

#[inline(always)]
unsafe fn load_narrow<T: Into<i64>>(w: &mut Wave, dst: u16, places: &Places) {
    // SAFETY: the contract of `transfer`.
    let values = Lanes::from_fn(|lane| unsafe { (places[lane] as *const T).read_unaligned() }.into() as u32);
    w.write(dst, &values);
}

#[inline(always)]
unsafe fn load<const WORDS: usize>(w: &mut Wave, dst: u16, places: &Places) {
    let mut rows = [[0; WORDS]; 32];
    for (row, &place) in rows.iter_mut().zip(places) {
        // SAFETY: the contract of `transfer`.
        *row = unsafe { (place as *const [u32; WORDS]).read_unaligned() };
    }
    let mut columns = [Lanes::splat(0); WORDS];
    for (lane, row) in rows.iter().enumerate() {
        for (column, &word) in columns.iter_mut().zip(row) {
            column[lane] = word;
        }
    }
    for (column, register) in columns.iter().zip(dst..) {
        w.write(register, column);
    }
}

#[inline(always)]
unsafe fn store<T>(places: &Places, value: impl Fn(usize) -> T) {
    for (lane, &place) in places.iter().enumerate() {
        // SAFETY: the contract of `transfer`.
        unsafe { (place as *mut T).write_unaligned(value(lane)) };
    }
}

/// The step's lane function takes the old value, the data, and the value to compare with.
#[inline(never)]
unsafe fn atomic(w: &mut Wave, i: &Inst, places: &Places) {
    let (words, data, dst) = (Access(i.flags).size() as usize / 4, i.src[1].0 as usize, i.dst as usize);
    for lane in active(w.exec()) {
        let operand = |first: usize| u64::from(w.v[first][lane]) | u64::from(w.v[first + 1][lane]) << 32;
        let update = |old| Some((i.lane)(old, operand(data), operand(data + words)));
        let (Ok(old) | Err(old)) = if words == 2 {
            // SAFETY: the contract of `transfer`.
            unsafe { AtomicU64::from_ptr(places[lane] as *mut u64) }.fetch_update(SeqCst, SeqCst, update)
        } else {
            // SAFETY: the contract of `transfer`.
            let word = unsafe { AtomicU32::from_ptr(places[lane] as *mut u32) };
            let (Ok(old) | Err(old)) =
                word.fetch_update(SeqCst, SeqCst, |old| update(old.into()).map(|new| new as u32));
            Ok(old.into())
        };
        for word in 0..words {
            w.v[dst + word][lane] = (old >> (32 * word)) as u32;
        }
    }
}

/// Does the access that the step describes, or returns false for a misaligned atomic.
///
/// # Safety
/// Every active lane's place must be valid for the access's size. Workgroups on other threads may touch the
/// same bytes only where the kernel itself has a race, and then it reads arbitrary integers, as on a GPU.
#[inline(always)]
pub(super) unsafe fn transfer(w: &mut Wave, i: &Inst, places: &mut Places) -> bool {
    let (access, exec) = (Access(i.flags), w.exec());
    // Inactive lanes use this, which spares the loops a branch.
    let mut unused = [0u32; 4];
    if exec != !0 {
        let unused = unused.as_mut_ptr() as usize;
        for (lane, place) in places.iter_mut().enumerate() {
            *place = if u64::from(exec) & 1 << lane != 0 { *place } else { unused };
        }
    }
    // SAFETY: every place is now valid, and atomics are checked for alignment.
    unsafe {
        if access.is(Access::ATOMIC) {
            if active(exec).any(|lane| !places[lane].is_multiple_of(access.size() as usize)) {
                return false;
            }
            atomic(w, i, places);
        } else if access.is(Access::STORE) {
            let data = &w.v[i.src[1].0 as usize..][..4];
            match access.size() {
                1 => store(places, |l| data[0][l] as u8),
                2 => store(places, |l| data[0][l] as u16),
                4 => store(places, |l| data[0][l]),
                8 => store(places, |l| [data[0][l], data[1][l]]),
                12 => store(places, |l| [data[0][l], data[1][l], data[2][l]]),
                _ => store(places, |l| [data[0][l], data[1][l], data[2][l], data[3][l]]),
            }
        } else {
            match (access.size(), access.is(Access::SIGNED)) {
                (1, false) => load_narrow::<u8>(w, i.dst, places),
                (1, true) => load_narrow::<i8>(w, i.dst, places),
                (2, false) => load_narrow::<u16>(w, i.dst, places),
                (2, true) => load_narrow::<i16>(w, i.dst, places),
                (4, _) => load_narrow::<u32>(w, i.dst, places),
                (8, _) => load::<2>(w, i.dst, places),
                (12, _) => load::<3>(w, i.dst, places),
                _ => load::<4>(w, i.dst, places),
            }
        }
    }
    true
}
