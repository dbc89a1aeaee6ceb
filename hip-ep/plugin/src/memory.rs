//! The allocators and the data transfer that ORT uses for tensors on our devices.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hip_ep_device::{Address, Buffer, Device, Kind, MemoryStats, Space};

use crate::control::Caches;
use crate::factory::{AMD, Devices};
use crate::ort::sys::{self, OrtAllocator, OrtDataTransferImpl, OrtKeyValuePairs, OrtMemoryDevice, OrtMemoryInfo};
use crate::ort::sys::{OrtStatus, OrtSyncStream, OrtValue};
use crate::ort::tensor::Tensor;
use crate::ort::{self, Result, ep_api, get, guard, guard_quietly, raw, slice, slice_mut};

const NVIDIA: u32 = 0x10de;
const FIRST_WITH_SHRINK: u32 = 25;
// Bindings to a later ORT have `Shrink` themselves.
const _: () = assert!(sys::ORT_API_VERSION < FIRST_WITH_SHRINK);

/// ORT's description of one memory of one device.
pub struct MemoryInfo(*mut OrtMemoryInfo);

// SAFETY: the description never changes, and ORT reads it from any thread.
unsafe impl Send for MemoryInfo {}
// SAFETY: as above.
unsafe impl Sync for MemoryInfo {}

impl MemoryInfo {
    /// Every kind of device goes by AMD's vendor id, so that a host's code is the same for all.
    pub fn new(device: &Device, space: Space) -> Result<MemoryInfo> {
        let (name, memory): (&CStr, _) = match space {
            // onnxruntime-genai asks for this name.
            Space::Device | Space::Unified => (c"Hip", sys::OrtDeviceMemoryType_DEFAULT),
            Space::Pinned => (c"HipPinned", sys::OrtDeviceMemoryType_HOST_ACCESSIBLE),
        };
        let (gpu, id) = (sys::OrtMemoryInfoDeviceType_GPU, device.info().ordinal as i32);
        // SAFETY: the name is static.
        unsafe { get!(CreateMemoryInfo_V2(name.as_ptr(), gpu, AMD, id, memory, 0, sys::OrtDeviceAllocator)) }
            .map(MemoryInfo)
    }

    /// # Safety
    /// `info` is live.
    unsafe fn copy(info: *const OrtMemoryInfo) -> Result<MemoryInfo> {
        // SAFETY: by this function's contract; ORT copies the name.
        unsafe {
            let (name, id) = (get!(MemoryInfoGetName(info))?, get!(MemoryInfoGetId(info))?);
            let (vendor, memory) = (raw!(MemoryInfoGetVendorId(info)), raw!(MemoryInfoGetDeviceMemType(info)));
            let (gpu, allocator) = (sys::OrtMemoryInfoDeviceType_GPU, get!(MemoryInfoGetType(info))?);
            get!(CreateMemoryInfo_V2(name, gpu, vendor, id, memory, 0, allocator)).map(MemoryInfo)
        }
    }

    pub fn as_ptr(&self) -> *const OrtMemoryInfo {
        self.0
    }
}

impl Drop for MemoryInfo {
    fn drop(&mut self) {
        // SAFETY: we own it.
        unsafe { raw!(ReleaseMemoryInfo(self.0)) }
    }
}

/// Whose memory a tensor is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    Host,
    /// Memory of the device with this ordinal, if we have one.
    Ours(u32, Space),
    Elsewhere,
}

impl Location {
    /// # Safety
    /// `memory` is null or live.
    pub unsafe fn of(memory: *const OrtMemoryDevice, kind: Kind) -> Location {
        if memory.is_null() {
            return Location::Elsewhere;
        }
        // SAFETY: by this function's contract.
        unsafe {
            let device = raw!(ep_api(), MemoryDevice_GetDeviceType(memory));
            if device == sys::OrtMemoryInfoDeviceType_CPU {
                return Location::Host;
            }
            let vendor = raw!(ep_api(), MemoryDevice_GetVendorId(memory));
            let pinned = raw!(ep_api(), MemoryDevice_GetMemoryType(memory)) == sys::OrtDeviceMemoryType_HOST_ACCESSIBLE;
            // PyTorch's tensors on an NVIDIA GPU are in the context that we use.
            let is_ours = vendor == AMD || (vendor == NVIDIA && kind == Kind::Cuda);
            match (device == sys::OrtMemoryInfoDeviceType_GPU && is_ours, pinned) {
                (true, _) => {
                    let space = if pinned { Space::Pinned } else { Space::Device };
                    Location::Ours(raw!(ep_api(), MemoryDevice_GetDeviceId(memory)), space)
                }
                (false, true) => Location::Host,
                (false, false) => Location::Elsewhere,
            }
        }
    }

    /// onnxruntime-genai labels slices of device tensors as the host's.
    fn of_alleged_host(address: *const u8, bytes: usize, devices: &[Device]) -> Location {
        let owner = devices.iter().find(|device| device.space_at(address, bytes) == Some(Space::Device));
        owner.map_or(Location::Host, |device| Location::Ours(device.info().ordinal, Space::Device))
    }

    fn is_host_readable(self) -> bool {
        matches!(self, Location::Host | Location::Ours(_, Space::Pinned))
    }
}

#[repr(C)]
pub struct Allocator {
    table: OrtAllocator,
    /// The table's next entry from ORT 1.25 on. An older one does not look at it.
    shrink: unsafe extern "C" fn(*mut OrtAllocator) -> *mut OrtStatus,
    device: Device,
    /// Those of the session that it belongs to, if any.
    caches: Caches,
    space: Space,
    info: MemoryInfo,
}

/// The blocks that allocators have given out, by address. A host may release an allocator before its tensors, and free
/// them through that one or through its successor. So each block keeps its allocator, and any of them frees it.
fn live() -> MutexGuard<'static, BTreeMap<u64, (Buffer, Arc<Allocator>)>> {
    static LIVE: Mutex<BTreeMap<u64, (Buffer, Arc<Allocator>)>> = Mutex::new(BTreeMap::new());
    LIVE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Allocator {
    /// An allocator for the memory that `info` describes. Its name does not matter: hosts use names of their own.
    /// `device` gives the device with the ordinal that it names.
    ///
    /// # Safety
    /// `info` is live.
    pub unsafe fn create(
        info: *const OrtMemoryInfo,
        device: impl FnOnce(u32) -> Result<Device>,
        caches: Caches,
    ) -> Result<*mut OrtAllocator> {
        // SAFETY: by this function's contract.
        let (id, memory, info) =
            unsafe { (get!(MemoryInfoGetId(info))?, raw!(MemoryInfoGetDeviceMemType(info)), MemoryInfo::copy(info)?) };
        let table = OrtAllocator {
            version: FIRST_WITH_SHRINK,
            Alloc: Some(allocate),
            Reserve: Some(allocate),
            Free: Some(free),
            Info: Some(describe),
            GetStats: Some(statistics),
            AllocOnStream: None,
        };
        let space = if memory == sys::OrtDeviceMemoryType_HOST_ACCESSIBLE { Space::Pinned } else { Space::Device };
        let device = device(id as u32)?;
        Ok(Arc::into_raw(Arc::new(Allocator { table, shrink, device, caches, space, info })).cast_mut().cast())
    }

    /// # Safety
    /// `allocator` is null or came from [`Allocator::create`], and is released once.
    pub unsafe fn release(allocator: *mut OrtAllocator) {
        if !allocator.is_null() && !hip_ep_device::threads::are_gone() {
            guard_quietly(|| {
                // SAFETY: by this function's contract.
                drop(unsafe { Arc::from_raw(allocator.cast::<Allocator>()) });
                Ok(())
            });
        }
    }
}

thread_local! {
    static LAST_REFUSAL: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Why a tensor with elements has no address: ORT goes on with the null that an allocator gave it.
pub fn why_unallocated() -> String {
    LAST_REFUSAL.with_borrow(Clone::clone).unwrap_or_else(|| "out of device memory: a tensor has no address".into())
}

unsafe extern "C" fn allocate(this: *mut OrtAllocator, bytes: usize) -> *mut c_void {
    // SAFETY: ORT passes the allocator that we made, which lies in an `Arc`.
    let this = unsafe {
        Arc::increment_strong_count(this.cast::<Allocator>());
        Arc::from_raw(this.cast::<Allocator>())
    };
    let allocate = || {
        let space = if this.space == Space::Device { this.device.space_for_exchange(bytes) } else { this.space };
        let buffer =
            this.device.allocate(space, bytes).inspect_err(|error| LAST_REFUSAL.set(Some(error.to_string())))?;
        let address = buffer.address().bits();
        live().insert(address, (buffer, this));
        Ok(address as *mut c_void)
    };
    guard_quietly(allocate).unwrap_or(null_mut())
}

unsafe extern "C" fn free(_: *mut OrtAllocator, memory: *mut c_void) {
    if hip_ep_device::threads::are_gone() {
        return;
    }
    guard_quietly(|| {
        // The driver may wait for the GPU, so the block is dropped without the lock.
        let block = live().remove(&(memory as u64));
        if block.is_none() && !memory.is_null() { Err("asked to free memory that is not ours".into()) } else { Ok(()) }
    });
}

unsafe extern "C" fn describe(this: *const OrtAllocator) -> *const OrtMemoryInfo {
    // SAFETY: ORT passes the allocator that we made.
    unsafe { &*this.cast::<Allocator>() }.info.as_ptr()
}

/// ORT calls this after a run that has the entry `memory.enable_memory_arena_shrinkage`.
unsafe extern "C" fn shrink(this: *mut OrtAllocator) -> *mut OrtStatus {
    // SAFETY: ORT passes the allocator that we made.
    let this = unsafe { &*this.cast::<Allocator>() };
    guard(|| {
        this.caches.release(&this.device);
        Ok(())
    })
}

/// The figures are those of the device's pools, which all sessions without a limit share.
unsafe extern "C" fn statistics(this: *const OrtAllocator, out: *mut *mut OrtKeyValuePairs) -> *mut OrtStatus {
    // SAFETY: ORT passes the allocator that we made, and room for the result.
    let (this, out) = unsafe { (&*this.cast::<Allocator>(), &mut *out) };
    guard(|| {
        let has_unified = this.space == Space::Device && this.device.space_for_exchange(0) == Space::Unified;
        let spaces = [Some(this.space), has_unified.then_some(Space::Unified)].into_iter().flatten();
        let pools: Vec<_> = spaces.map(|space| this.device.memory_stats(space)).collect();
        let total = |figure: fn(&MemoryStats) -> usize| pools.iter().map(figure).sum::<usize>().to_string();
        *out = ort::create_pairs(&[
            ("InUse", total(|stats| stats.bytes_in_use)),
            ("MaxInUse", total(|stats| stats.peak_bytes_in_use)),
            ("TotalAllocated", total(|stats| stats.bytes_in_use + stats.bytes_idle)),
            ("NumArenaExtensions", total(|stats| stats.driver_allocations as usize)),
        ]);
        Ok(())
    })
}

#[repr(C)]
pub struct DataTransfer {
    table: OrtDataTransferImpl,
    devices: Arc<Devices>,
}

impl DataTransfer {
    pub fn create(devices: Arc<Devices>) -> *mut OrtDataTransferImpl {
        let table = OrtDataTransferImpl {
            ort_version_supported: sys::ORT_API_VERSION,
            Release: Some(release_transfer),
            CanCopy: Some(can_copy),
            CopyTensors: Some(copy_tensors),
        };
        Box::into_raw(Box::new(DataTransfer { table, devices })).cast()
    }
}

unsafe extern "C" fn release_transfer(this: *mut OrtDataTransferImpl) {
    // SAFETY: ORT passes the object that we made, once.
    unsafe { ort::release::<DataTransfer, _>(this) }
}

unsafe extern "C" fn can_copy(
    this: *const OrtDataTransferImpl,
    from: *const OrtMemoryDevice,
    to: *const OrtMemoryDevice,
) -> bool {
    let answer = || {
        // SAFETY: ORT passes the object that we made, and two live descriptions.
        let ends = unsafe {
            (*this.cast::<DataTransfer>()).devices.kind().map(|kind| [from, to].map(|end| Location::of(end, kind)))
        };
        Ok(ends.is_some_and(|ends| ends != [Location::Host; 2] && !ends.contains(&Location::Elsewhere)))
    };
    guard_quietly(answer).unwrap_or(false)
}

/// One tensor's copy.
struct Move {
    from: (*mut u8, Location),
    to: (*mut u8, Location),
    bytes: usize,
}

impl Move {
    /// The device that makes the copy; `None` when the host can.
    fn ordinal(&self) -> Option<u32> {
        let on_device =
            |location| if let Location::Ours(ordinal, Space::Device) = location { Some(ordinal) } else { None };
        on_device(self.to.1).or(on_device(self.from.1))
    }
}

/// The copies are complete on return: the provider is not stream-aware, and hosts do not synchronise.
unsafe extern "C" fn copy_tensors(
    this: *mut OrtDataTransferImpl,
    sources: *mut *const OrtValue,
    destinations: *mut *mut OrtValue,
    _streams: *mut *mut OrtSyncStream,
    count: usize,
) -> *mut OrtStatus {
    // SAFETY: ORT passes the object that we made, and `count` pairs of live tensors. A tensor is read or written as host
    // memory only where its location says that it is.
    guard(|| unsafe {
        let devices = &(*this.cast::<DataTransfer>()).devices;
        let kind = devices.kind().ok_or("there is no device to copy with")?;
        let mut moves = Vec::with_capacity(count);
        for (&from, &to) in slice(sources, count).iter().zip(slice(destinations, count)) {
            let (from, to) = (Tensor::new(from)?, Tensor::new(to)?);
            let (bytes, room) = (from.byte_size()?, to.byte_size()?);
            let end = |tensor: Tensor<'_>| match (tensor.address()?, Location::of(tensor.device(), kind)) {
                (_, Location::Elsewhere) => Err("cannot copy a tensor of another provider's device".into()),
                (address, _) if address.is_null() && bytes > 0 => Err(why_unallocated().into()),
                (address, Location::Host) => Ok((address, Location::of_alleged_host(address, bytes, devices.all()?))),
                end => Result::Ok(end),
            };
            if bytes != room {
                return Err(format!("cannot copy a tensor of {bytes} bytes to one of {room}").into());
            }
            moves.push(Move { from: end(from)?, to: end(to)?, bytes });
        }
        moves.retain(|copy| copy.bytes > 0);
        for batch in moves.chunk_by(|a, b| a.ordinal() == b.ordinal()) {
            let Some(ordinal) = batch[0].ordinal() else {
                batch.iter().for_each(|copy| copy.to.0.copy_from(copy.from.0, copy.bytes));
                continue;
            };
            devices.by_ordinal(ordinal)?.transfer(|transfer| {
                batch.iter().try_for_each(|&Move { from, to, bytes }| {
                    let on_device = |address: *mut u8| Address::lent(address, bytes);
                    match (from.1.is_host_readable(), to.1.is_host_readable()) {
                        (true, _) => transfer.upload(on_device(to.0), slice(from.0, bytes)),
                        (_, true) => transfer.download(slice_mut(to.0, bytes), on_device(from.0)),
                        _ => transfer.copy(on_device(to.0), on_device(from.0), bytes),
                    }
                })
            })?;
        }
        Ok(())
    })
}
