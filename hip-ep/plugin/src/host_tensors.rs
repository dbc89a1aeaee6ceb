//! Puts a host's tensors where kernels can use them, by serving ORT's default CPU allocator from pinned memory.
//!
//! onnxruntime-genai takes its cache from that allocator unless it knows the provider by name, and ORT has no call that
//! replaces it. So two entries of its table are. Pinning the host's own memory instead would not be safe: nothing says
//! when it is freed, and a driver goes on using the old pages when the address comes back.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak};

use hip_ep_device::{Buffer, Device, threads};

use crate::ort::sys::{OrtAllocator, OrtApi};
use crate::ort::{Result, get, guard_quietly};

/// A provider that is registered under a name with this ending takes and gives host tensors, and uses them in place.
pub const SUFFIX: &str = "_host";
/// A driver pins whole pages. What is smaller stays in ORT's memory, and is copied.
const LEAST_BYTES: usize = 4096;

type DeclaredAlloc = unsafe extern "C" fn(*mut OrtAllocator, usize) -> *mut c_void;
type Alloc = unsafe extern "C-unwind" fn(*mut OrtAllocator, usize) -> *mut c_void;
type Free = unsafe extern "C" fn(*mut OrtAllocator, *mut c_void);

struct Heap {
    /// ORT's own functions, by the address of their table. Each copy of ORT in the process has one.
    originals: BTreeMap<usize, (Alloc, Free)>,
    /// The newest that is still open serves.
    suppliers: Vec<Weak<Supplier>>,
    /// By address. They outlive their suppliers, as tensors outlive sessions.
    blocks: BTreeMap<u64, Buffer>,
}

fn heap() -> MutexGuard<'static, Heap> {
    static HEAP: Mutex<Heap> =
        Mutex::new(Heap { originals: BTreeMap::new(), suppliers: Vec::new(), blocks: BTreeMap::new() });
    HEAP.lock().unwrap_or_else(PoisonError::into_inner)
}

/// While a session holds this, the default allocator gives memory that the session's GPU can use.
pub struct Supplier {
    device: Device,
    /// A forked process cannot use the driver.
    process: u32,
    refusal: Once,
}

impl Supplier {
    /// `api` is that of the session's ORT, which need not be the first in the process.
    pub fn start(api: &OrtApi, device: Device) -> Result<Arc<Supplier>> {
        // SAFETY: the call has no precondition.
        let table: *mut OrtAllocator = unsafe { get!(api, GetAllocatorWithDefaultOptions()) }?;
        let mut heap = heap();
        if let Entry::Vacant(place) = heap.originals.entry(table.addr()) {
            // SAFETY: the table is a mutable static of ORT's, whose entries are aligned pointers. Another thread finds
            // either function in each, and ours for freeing before it can have a block of ours. They stay for good,
            // since this library is never unloaded. The two types of `Alloc` differ only in allowing an exception.
            unsafe {
                let (alloc, release) = (*table).Alloc.zip((*table).Free).ok_or("ORT's allocator is incomplete")?;
                place.insert((std::mem::transmute::<DeclaredAlloc, Alloc>(alloc), release));
                AtomicPtr::from_ptr((&raw mut (*table).Free).cast()).store(free as Free as *mut (), Ordering::SeqCst);
                AtomicPtr::from_ptr((&raw mut (*table).Alloc).cast())
                    .store(allocate as Alloc as *mut (), Ordering::SeqCst);
            }
        }
        let supplier = Arc::new(Supplier { device, process: std::process::id(), refusal: Once::new() });
        heap.suppliers.retain(|supplier| supplier.strong_count() > 0);
        heap.suppliers.push(Arc::downgrade(&supplier));
        Ok(supplier)
    }

    fn supply(&self, bytes: usize) -> Option<Buffer> {
        if self.process != std::process::id() {
            return None;
        }
        let warn = |error: &_| self.refusal.call_once(|| log::warn!("hip-ep: each run will copy a tensor: {error}"));
        self.device.allocate(self.device.space_for_host_tensors(), bytes).inspect_err(warn).ok()
    }
}

fn originals(table: *mut OrtAllocator) -> Result<(Alloc, Free)> {
    heap().originals.get(&table.addr()).copied().ok_or_else(|| "called for an allocator that is not ORT's".into())
}

/// ORT's own function throws when memory runs out, and ORT catches that.
unsafe extern "C-unwind" fn allocate(table: *mut OrtAllocator, bytes: usize) -> *mut c_void {
    if threads::are_gone() {
        return null_mut();
    }
    let ours = || {
        let supplier = heap().suppliers.iter().rev().find_map(Weak::upgrade)?;
        let buffer = supplier.supply(bytes)?;
        let address = buffer.address().bits();
        heap().blocks.insert(address, buffer);
        Some(address as *mut c_void)
    };
    match guard_quietly(|| Ok(((bytes >= LEAST_BYTES).then(ours).flatten(), originals(table)?.0))) {
        Some((Some(memory), _)) => memory,
        // SAFETY: it is the function that the caller meant.
        Some((None, original)) => unsafe { original(table, bytes) },
        None => null_mut(),
    }
}

unsafe extern "C" fn free(table: *mut OrtAllocator, memory: *mut c_void) {
    if threads::are_gone() {
        return;
    }
    guard_quietly(|| {
        // The driver may wait for the GPU, so the block is dropped without the lock.
        let block = heap().blocks.remove(&(memory as u64));
        if block.is_none() {
            // SAFETY: it is the function that the caller meant, and the memory came from its fellow.
            unsafe { originals(table)?.1(table, memory) };
        }
        Ok(())
    });
}
