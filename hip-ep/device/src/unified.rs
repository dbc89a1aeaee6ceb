//! Small tensors on an integrated GPU, which the host writes and reads where kernels use them.
//!
//! For these a copy by the device costs a call and a wait, and gains nothing. Large ones stay in device memory: their
//! copy overlaps the host's, and the firmware may have set most of the RAM aside for the GPU.

use crate::address::Hold;
use crate::{Address, Device, Space};

const LARGEST_BYTES: usize = 1 << 20;

impl Device {
    /// Where best to keep `bytes` that pass between the host and kernels. A limit counts only device memory, so a device
    /// with one keeps everything there.
    pub fn space_for_exchange(&self, bytes: usize) -> Space {
        if self.0.unifies && self.1.is_none() && bytes <= LARGEST_BYTES { Space::Unified } else { Space::Device }
    }

    /// Where to keep a tensor that the host takes for its own memory, and that kernels use in place. A discrete GPU
    /// too should cache it, or attention would fetch its keys over the bus for each block of queries.
    pub fn space_for_host_tensors(&self) -> Space {
        if self.0.allows_unified { Space::Unified } else { Space::Pinned }
    }

    /// As [`Device::space_of`], for a pointer that may be to anything.
    pub fn space_at(&self, start: *const u8, bytes: usize) -> Option<Space> {
        self.space_of(Address::in_block(start.addr() as u64, bytes), bytes)
    }

    /// The space of `bytes` at `address`, if they lie in one of this device's blocks.
    pub fn space_of(&self, address: Address, bytes: usize) -> Option<Space> {
        self.0.find(address, bytes).map(|(space, _)| space)
    }

    fn hold_unified(&self, address: Address, bytes: usize) -> Option<Hold<'_>> {
        let (space, held) = self.0.unifies.then(|| self.0.find(address, bytes))??;
        (space == Space::Unified).then_some(held)
    }

    pub fn is_unified(&self, address: Address, bytes: usize) -> bool {
        self.hold_unified(address, bytes).is_some()
    }

    /// Writes at once if `to` is unified memory, and says whether it was. No queued work may be using it.
    #[must_use]
    pub fn write_in_place(&self, to: Address, bytes: &[u8]) -> bool {
        let Some(_held) = self.hold_unified(to, bytes.len()) else { return false };
        // SAFETY: the range is in a block of host memory, which is held, and which no reference covers.
        unsafe { (to.bits() as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
        true
    }

    /// Reads at once if `from` is unified memory, and says whether it was. The work that writes it must have finished.
    #[must_use]
    pub fn read_in_place(&self, bytes: &mut [u8], from: Address) -> bool {
        let Some(_held) = self.hold_unified(from, bytes.len()) else { return false };
        // SAFETY: as above.
        unsafe { bytes.as_mut_ptr().copy_from(from.bits() as *const u8, bytes.len()) };
        true
    }
}
