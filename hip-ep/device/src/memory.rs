//! Device and pinned memory, recycled through a bounded pool.
//!
//! A block goes back to the pool when its owner drops, so the owner must outlive the stream work that uses it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use crate::{Address, Device, Error, Info, Result, Shared, lock};

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Device,
    /// Host memory that the device reaches at the same address.
    Pinned,
    /// Host memory that an AMD GPU also caches, as it does its own. Each side sees the other's writes only across
    /// a synchronisation.
    Unified,
}

impl fmt::Display for Space {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Space::Pinned { "pinned host" } else { "device" })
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
    idle: BTreeMap<(usize, u64), u64>,
    max_idle_bytes: usize,
    /// The most that it may have of the driver, in use or idle.
    limit: usize,
    clock: u64,
    stats: MemoryStats,
}

impl Pool {
    fn new(max_idle_bytes: usize, limit: usize) -> Pool {
        Pool { idle: BTreeMap::new(), max_idle_bytes, limit, clock: 0, stats: MemoryStats::default() }
    }

    pub(crate) fn of_device(info: &Info, limit: usize) -> Pool {
        Pool::new((info.memory_bytes / 16).min(2 << 30), limit)
    }

    /// As large as the device's, since a decoder whose cache grows frees all of it at each step, and asks for it again.
    pub(crate) fn of_host(info: &Info) -> Pool {
        Pool::new(Pool::of_device(info, usize::MAX).max_idle_bytes.max(128 << 20), usize::MAX)
    }

    fn take(&mut self, size: usize, largest: usize) -> Option<(usize, u64)> {
        let (&block, _) = self.idle.range((size, 0)..=(largest, u64::MAX)).next()?;
        self.idle.remove(&block);
        self.stats.bytes_idle -= block.0;
        self.stats.bytes_in_use += block.0;
        Some(block)
    }

    /// Counts a block that the driver is about to be asked for, and returns the idle ones that must go first.
    fn reserve(&mut self, bytes: usize) -> Result<Vec<u64>> {
        let (in_use, limit) = (self.stats.bytes_in_use, self.limit);
        let after = in_use.checked_add(bytes).ok_or(beyond_all_memory(Space::Device, bytes))?;
        let room = limit.checked_sub(after).ok_or(Error::OverLimit { bytes, in_use, limit })?;
        self.stats.bytes_in_use = after;
        Ok(self.evict_down_to(room))
    }

    /// Takes a block back, and returns those that the pool no longer has room for.
    fn put(&mut self, size: usize, address: u64) -> Vec<u64> {
        if size > self.max_idle_bytes {
            return vec![address];
        }
        self.clock += 1;
        self.idle.insert((size, address), self.clock);
        self.stats.bytes_idle += size;
        self.evict_down_to(self.max_idle_bytes)
    }

    fn evict_down_to(&mut self, bytes: usize) -> Vec<u64> {
        let mut evicted = Vec::new();
        while self.stats.bytes_idle > bytes || self.idle.len() > MAX_IDLE_BLOCKS {
            let Some((&oldest, _)) = self.idle.iter().min_by_key(|&(_, time)| time) else { break };
            self.idle.remove(&oldest);
            self.stats.bytes_idle -= oldest.0;
            evicted.push(oldest.1);
        }
        evicted
    }
}

fn beyond_all_memory(space: Space, bytes: usize) -> Error {
    Error::OutOfMemory { space, bytes, advice: None }
}

/// Rounds up to one of eight sizes for each doubling, and by less than 2 MB.
fn size_class(bytes: usize) -> Option<usize> {
    let step = (bytes.checked_next_power_of_two()? / 16).clamp(256, 2 << 20);
    bytes.max(1).checked_next_multiple_of(step)
}

/// The device memory of one user, who has a limit.
pub(crate) struct Allowance {
    shared: Arc<Shared>,
    pool: Mutex<Pool>,
    reclaim: Box<dyn Fn() + Send + Sync>,
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.shared.trim(&self.pool);
    }
}

impl Shared {
    pub(crate) fn pools(&self) -> [&Mutex<Pool>; 3] {
        [&self.device_pool, &self.pinned_pool, &self.unified_pool]
    }

    pub(crate) fn trim(&self, pool: &Mutex<Pool>) {
        let mut pool = lock(pool);
        pool.stats.bytes_idle = 0;
        let idle = std::mem::take(&mut pool.idle);
        drop(pool);
        idle.into_keys().for_each(|(_, address)| self.free(address));
    }
}

impl Device {
    /// The same GPU, through which no more than `limit` bytes of device memory can be had, idle blocks included. Before
    /// a request is refused, `reclaim` is asked to drop the buffers that are not needed.
    pub fn limited(&self, limit: usize, reclaim: impl Fn() + Send + Sync + 'static) -> Device {
        let pool = Mutex::new(Pool::of_device(self.info(), limit));
        Device(self.0.clone(), Some(Arc::new(Allowance { shared: self.0.clone(), pool, reclaim: Box::new(reclaim) })))
    }

    fn pool(&self, space: Space) -> &Mutex<Pool> {
        match (space, &self.1) {
            (Space::Pinned, _) => &self.0.pinned_pool,
            (Space::Unified, _) => &self.0.unified_pool,
            (Space::Device, Some(allowance)) => &allowance.pool,
            (Space::Device, None) => &self.0.device_pool,
        }
    }

    /// At least `bytes` of uninitialised memory, aligned to 256 bytes.
    pub fn allocate(&self, space: Space, bytes: usize) -> Result<Buffer> {
        let size = size_class(bytes).ok_or(beyond_all_memory(space, bytes))?;
        self.block(space, size, size.saturating_add(size / 4))
    }

    /// Device memory that will be kept for long, such as weights, and so should not be rounded up to suit the pool.
    pub fn allocate_exact(&self, bytes: usize) -> Result<Buffer> {
        let space = Space::Device;
        let size = bytes.max(1).checked_next_multiple_of(256).ok_or(beyond_all_memory(space, bytes))?;
        self.block(space, size, size)
    }

    fn block(&self, space: Space, size: usize, largest: usize) -> Result<Buffer> {
        let (capacity, address) = self.obtain(space, size, largest).or_else(|error| {
            match (&error, &self.1) {
                (Error::OverLimit { .. }, Some(allowance)) => (allowance.reclaim)(),
                // On an APU all pools draw on the same memory.
                (Error::OutOfMemory { .. }, _) => self.trim(),
                _ => return Err(error),
            }
            self.obtain(space, size, largest)
        })?;
        let stats = &mut lock(self.pool(space)).stats;
        stats.peak_bytes_in_use = stats.peak_bytes_in_use.max(stats.bytes_in_use);
        Ok(Buffer { device: self.clone(), space, address, capacity })
    }

    /// The size and address of a block from the pool, else from the driver.
    fn obtain(&self, space: Space, size: usize, largest: usize) -> Result<(usize, u64)> {
        let mut pool = lock(self.pool(space));
        if let Some(block) = pool.take(size, largest) {
            return Ok(block);
        }
        let evicted = pool.reserve(size)?;
        drop(pool);
        evicted.into_iter().for_each(|address| self.0.free(address));
        let allocated = self.0.allocate(space, size);
        let stats = &mut lock(self.pool(space)).stats;
        match allocated {
            Ok(_) => stats.driver_allocations += 1,
            Err(_) => stats.bytes_in_use -= size,
        }
        Ok((size, allocated?))
    }

    /// Pinned memory that the host reads and writes.
    pub fn pinned(&self, bytes: usize) -> Result<Pinned> {
        self.allocate(Space::Pinned, bytes).map(Pinned)
    }

    /// Gives the pools' idle memory back to the driver.
    pub fn trim(&self) {
        let own = self.1.as_ref().map(|allowance| &allowance.pool);
        own.into_iter().chain(self.0.pools()).for_each(|pool| self.0.trim(pool));
    }

    pub fn memory_stats(&self, space: Space) -> MemoryStats {
        lock(self.pool(space)).stats
    }
}

/// A block of memory.
pub struct Buffer {
    device: Device,
    space: Space,
    address: u64,
    capacity: usize,
}

impl Buffer {
    pub fn address(&self) -> Address {
        Address::in_block(self.address, self.capacity)
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Whether `device` can use it, whatever the limits of the two.
    pub fn is_on(&self, device: &Device) -> bool {
        Arc::ptr_eq(&self.device.0, &device.0)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let mut pool = lock(self.device.pool(self.space));
        pool.stats.bytes_in_use -= self.capacity;
        let evicted = pool.put(self.capacity, self.address);
        drop(pool);
        evicted.into_iter().for_each(|address| self.device.0.free(address));
    }
}

/// A block of pinned memory. The device may write it, so no reference into it outlasts a call.
pub struct Pinned(Buffer);

impl Pinned {
    pub fn address(&self) -> Address {
        self.0.address()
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

    /// Has `fill` write `len` bytes from `offset` on. No queued work may be using them.
    pub fn fill_with<T>(&mut self, offset: usize, len: usize, fill: impl FnOnce(&mut [u8]) -> T) -> T {
        // SAFETY: `range` checks the bounds, the block is ours alone, and a driver hands out initialised pages.
        fill(unsafe { std::slice::from_raw_parts_mut(self.range(offset, len), len) })
    }

    pub(crate) fn range(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.capacity() && len <= self.capacity() - offset, "access outside a pinned block");
        (self.0.address as usize + offset) as *mut u8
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
        let mut pool = Pool::new(1024, usize::MAX);
        assert!(pool.put(512, 0x2000).is_empty() && pool.put(256, 0x1000).is_empty());
        assert_eq!(pool.put(512, 0x3000), [0x2000]);
        assert_eq!(pool.put(2048, 0x4000), [0x4000]);
        assert_eq!(pool.take(300, 400), None);
        assert_eq!(pool.take(512, 600), Some((512, 0x3000)));
    }

    #[test]
    fn idle_blocks_make_way_within_a_limit() {
        let mut pool = Pool::new(4096, 1024);
        assert!(pool.put(512, 0x2000).is_empty() && pool.put(256, 0x1000).is_empty());
        assert!(pool.reserve(256).unwrap().is_empty());
        assert_eq!(pool.reserve(512).unwrap(), [0x2000]);
        assert!(matches!(pool.reserve(512), Err(Error::OverLimit { bytes: 512, in_use: 768, limit: 1024 })));
    }
}
