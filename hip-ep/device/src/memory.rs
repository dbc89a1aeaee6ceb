//! Device and pinned memory, recycled through a bounded pool.
//!
//! A block goes back to the pool when its owner drops, so the owner must outlive the stream work that uses it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;

use crate::driver::{self, Handle, Resource};
use crate::{Device, Error, Result, Shared, lock};

/// An address that kernels can use. The host can read it only when it lies in pinned memory.
pub type Address = u64;

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Device,
    /// Host memory that the device reaches at the same address.
    Pinned,
}

impl fmt::Display for Space {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Space::Device { "device" } else { "pinned host" })
    }
}

/// The state of one pool.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryStats {
    pub bytes_in_use: usize,
    pub peak_bytes_in_use: usize,
    /// Free blocks kept for reuse.
    pub bytes_idle: usize,
    /// How often the driver was asked for memory.
    pub driver_allocations: u64,
}

const MAX_IDLE_BLOCKS: usize = 4096;

pub(crate) struct Pool {
    /// Size and address of each free block, with the time it came back. Taking the lowest address that fits gives
    /// repeated runs the same addresses.
    idle: BTreeMap<(usize, Address), u64>,
    max_idle_bytes: usize,
    clock: u64,
    stats: MemoryStats,
}

impl Pool {
    pub(crate) fn new(max_idle_bytes: usize) -> Pool {
        Pool { idle: BTreeMap::new(), max_idle_bytes, clock: 0, stats: MemoryStats::default() }
    }

    fn take(&mut self, size: usize, largest: usize) -> Option<(usize, Address)> {
        let (&block, _) = self.idle.range((size, 0)..=(largest, Address::MAX)).next()?;
        self.idle.remove(&block);
        self.stats.bytes_idle -= block.0;
        Some(block)
    }

    /// Takes a block back, and returns those that the pool no longer has room for.
    fn put(&mut self, size: usize, address: Address) -> Vec<Address> {
        if size > self.max_idle_bytes {
            return vec![address];
        }
        self.clock += 1;
        self.idle.insert((size, address), self.clock);
        self.stats.bytes_idle += size;
        let mut evicted = Vec::new();
        while self.stats.bytes_idle > self.max_idle_bytes || self.idle.len() > MAX_IDLE_BLOCKS {
            let Some((&oldest, _)) = self.idle.iter().min_by_key(|&(_, time)| time) else { break };
            self.idle.remove(&oldest);
            self.stats.bytes_idle -= oldest.0;
            evicted.push(oldest.1);
        }
        evicted
    }
}

/// Rounds up to one of eight sizes for each doubling, and by less than 2 MB.
fn size_class(bytes: usize) -> Option<usize> {
    let step = (bytes.checked_next_power_of_two()? / 16).clamp(256, 2 << 20);
    bytes.max(1).checked_next_multiple_of(step)
}

impl Shared {
    fn pool(&self, space: Space) -> &Mutex<Pool> {
        if space == Space::Device { &self.device_pool } else { &self.pinned_pool }
    }

    fn free(&self, space: Space, address: Address) {
        driver::release(&*self.driver, Resource::Memory(space), Handle(address as usize));
    }

    pub(crate) fn trim(&self, space: Space) {
        let mut pool = lock(self.pool(space));
        pool.stats.bytes_idle = 0;
        let idle = std::mem::take(&mut pool.idle);
        drop(pool);
        idle.into_keys().for_each(|(_, address)| self.free(space, address));
    }

    fn allocate(&self, space: Space, bytes: usize) -> Result<Address> {
        let attempt = || match self.driver.allocate(space, bytes) {
            Err(Error::Driver { code: driver::OUT_OF_MEMORY, .. }) => Err(Error::OutOfMemory { space, bytes }),
            result => result.map(|memory| memory.0 as Address),
        };
        match attempt() {
            Err(Error::OutOfMemory { .. }) => {
                // On an APU both pools draw on the same memory.
                self.trim(Space::Device);
                self.trim(Space::Pinned);
                attempt()
            }
            result => result,
        }
    }
}

impl Device {
    /// At least `bytes` of uninitialised memory, aligned to 256 bytes.
    pub fn allocate(&self, space: Space, bytes: usize) -> Result<Buffer> {
        let size = size_class(bytes).ok_or(Error::OutOfMemory { space, bytes })?;
        self.block(space, size, size.saturating_add(size / 4))
    }

    /// Device memory that will be kept for long, such as weights, and so should not be rounded up to suit the pool.
    pub fn allocate_exact(&self, bytes: usize) -> Result<Buffer> {
        let space = Space::Device;
        let size = bytes.max(1).checked_next_multiple_of(256).ok_or(Error::OutOfMemory { space, bytes })?;
        self.block(space, size, size)
    }

    fn block(&self, space: Space, size: usize, largest: usize) -> Result<Buffer> {
        let recycled = lock(self.0.pool(space)).take(size, largest);
        let (capacity, address) = match recycled {
            Some(block) => block,
            None => (size, self.0.allocate(space, size)?),
        };
        let stats = &mut lock(self.0.pool(space)).stats;
        stats.driver_allocations += u64::from(recycled.is_none());
        stats.bytes_in_use += capacity;
        stats.peak_bytes_in_use = stats.peak_bytes_in_use.max(stats.bytes_in_use);
        Ok(Buffer { device: self.clone(), space, address, capacity })
    }

    /// Pinned memory that the host reads and writes.
    pub fn pinned(&self, bytes: usize) -> Result<Pinned> {
        self.allocate(Space::Pinned, bytes).map(Pinned)
    }

    /// Gives the pools' idle memory back to the driver.
    pub fn trim(&self) {
        self.0.trim(Space::Device);
        self.0.trim(Space::Pinned);
    }

    pub fn memory_stats(&self, space: Space) -> MemoryStats {
        lock(self.0.pool(space)).stats
    }
}

/// A block of memory.
pub struct Buffer {
    device: Device,
    space: Space,
    address: Address,
    capacity: usize,
}

impl Buffer {
    pub fn address(&self) -> Address {
        self.address
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let shared = &self.device.0;
        let mut pool = lock(shared.pool(self.space));
        pool.stats.bytes_in_use -= self.capacity;
        let evicted = pool.put(self.capacity, self.address);
        drop(pool);
        evicted.into_iter().for_each(|address| shared.free(self.space, address));
    }
}

/// A block of pinned memory. The device may write it, so the host copies in and out rather than borrowing it.
pub struct Pinned(Buffer);

impl Pinned {
    pub fn address(&self) -> Address {
        self.0.address
    }

    pub fn capacity(&self) -> usize {
        self.0.capacity
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: `range` checks the bounds, and no reference into the block exists, so `bytes` lies outside it.
        unsafe { self.range(offset, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: as in `write`.
        unsafe { self.range(offset, bytes.len()).copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) }
    }

    pub(crate) fn range(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.capacity() && len <= self.capacity() - offset, "access outside a pinned block");
        (self.address() as usize + offset) as *mut u8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn size_classes_waste_little() {
        for bytes in [0, 1, 256, 257, 5000, (1 << 20) + 1, (3 << 30) + 1] {
            let size = size_class(bytes).unwrap();
            assert!(size >= bytes.max(1) && size - bytes <= (bytes / 8).clamp(256, 2 << 20), "{bytes} -> {size}");
        }
        assert_eq!(size_class(usize::MAX), None);
    }

    #[test]
    fn a_full_pool_evicts_its_oldest_block() {
        let mut pool = Pool::new(1024);
        assert!(pool.put(512, 0x2000).is_empty() && pool.put(256, 0x1000).is_empty());
        assert_eq!(pool.put(512, 0x3000), [0x2000]);
        assert_eq!(pool.put(2048, 0x4000), [0x4000]);
        assert_eq!(pool.take(300, 400), None);
        assert_eq!(pool.take(512, 600), Some((512, 0x3000)));
    }
}
