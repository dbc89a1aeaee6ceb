//! Addresses that safe code cannot forge, and the check that every copy makes of them.
//!
//! A driver copies between any two addresses, the host's heap included. So an [`Address`] comes only from a block of
//! ours or from an `unsafe` loan, knows where its block ends, and is refused once that block has gone back to the driver.
//! A driver waits for queued work before it frees memory. Kernels are beyond this: they are programs, and trusted as such.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::driver::{self, Handle, Resource};
use crate::{Error, Result, Shared, Space, lock};

/// A place in device or pinned memory. The default has no room.
#[derive(Clone, Copy, Debug, Default)]
pub struct Address {
    at: u64,
    end: u64,
    /// The memory is someone else's.
    lent: bool,
}

impl Address {
    pub(crate) fn in_block(at: u64, bytes: usize) -> Address {
        Address { at, end: at.saturating_add(bytes as u64), lent: false }
    }

    /// The address of memory that is not this crate's, such as a host application's tensor.
    ///
    /// # Safety
    /// The device can read and write `bytes` at `start`, which no Rust reference covers, for as long as the result and
    /// its copies are used.
    pub unsafe fn lent(start: *const u8, bytes: usize) -> Address {
        let at = start.expose_provenance() as u64;
        Address { at, end: at.saturating_add(bytes as u64), lent: true }
    }

    /// The number that a kernel is given.
    pub fn bits(self) -> u64 {
        self.at
    }

    /// This far on, or the block's end.
    pub fn offset(self, bytes: usize) -> Address {
        Address { at: self.at.saturating_add(bytes as u64).min(self.end), ..self }
    }
}

/// Memory that the driver has given us.
pub(crate) struct Block {
    space: Space,
    start: u64,
    end: u64,
}

/// By their starts.
pub(crate) type Blocks = BTreeMap<u64, Arc<Block>>;

/// Keeps a block from being freed while a copy is queued.
pub(crate) struct Hold<'a>(&'a Shared, Option<Arc<Block>>);

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        if let Some(Block { space, start, .. }) = self.1.take().and_then(Arc::into_inner) {
            driver::release(&*self.0.driver, Resource::Memory(space), Handle(start as usize));
        }
    }
}

impl Shared {
    pub(crate) fn allocate(&self, space: Space, bytes: usize) -> Result<u64> {
        let start = match self.driver.allocate(space, bytes) {
            Err(Error::Driver { code: driver::OUT_OF_MEMORY, .. }) => {
                let advice = self.info.is_integrated().then_some(hip_ep_locate::RAISE_SHARED_MEMORY);
                return Err(Error::OutOfMemory { space, bytes, advice });
            }
            result => result?.0 as u64,
        };
        lock(&self.blocks).insert(start, Arc::new(Block { space, start, end: start + bytes as u64 }));
        Ok(start)
    }

    pub(crate) fn free(&self, start: u64) {
        let block = lock(&self.blocks).remove(&start);
        drop(Hold(self, block));
    }

    /// The block that has all of `bytes` at `address`, though the address may have come back to us as a loan.
    pub(crate) fn find(&self, Address { at, end, .. }: Address, bytes: usize) -> Option<(Space, Hold<'_>)> {
        let blocks = lock(&self.blocks);
        let (_, block) = blocks.range(..=at).next_back()?;
        (bytes as u64 <= end.min(block.end).checked_sub(at)?).then(|| (block.space, Hold(self, Some(block.clone()))))
    }

    /// Fails unless `bytes` at `address` are this device's to copy.
    pub(crate) fn hold(&self, address: Address, bytes: usize) -> Result<Hold<'_>> {
        let Address { at, end, lent } = address;
        let refusal = |why| Error::BadAddress { at, bytes, why };
        if bytes as u64 > end - at {
            return Err(refusal("that passes the end of their block"));
        }
        if lent {
            return Ok(Hold(self, None));
        }
        match lock(&self.blocks).range(..=at).next_back() {
            Some((_, block)) if end <= block.end => Ok(Hold(self, Some(block.clone()))),
            _ => Err(refusal("their block has been freed, or is another device's")),
        }
    }
}
