//! GPUs: finding them, their memory and streams, and compiling kernels for them.
//!
//! This crate knows nothing of graphs or programs. The simulator is driven by the HIP driver, with no branch for it.
//! Every call may come from any thread, and leaves that thread's current device or context as it found it.
#![allow(unsafe_code)]

mod address;
pub mod code_object;
pub mod compile;
mod discover;
mod driver;
mod library;
mod logging;
mod memory;
mod staging;
mod stream;
pub mod threads;
mod unified;

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

pub use address::Address;
pub use discover::{Choice, discover};
pub use driver::hip::probe as probe_hip_runtime;
pub use logging::log_to_stderr;
pub use memory::{Buffer, MemoryStats, Pinned, Space};
pub use stream::{Event, Function, Geometry, Graph, Launch, Module, Stream, Transfer};

use driver::Driver;
use memory::{Allowance, Pool};

/// What can go wrong with a device or a kernel compiler.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A GPU, driver or compiler is missing or unusable.
    #[error("{0}")]
    Unavailable(String),
    #[error("{call} failed: {message} (error {code})")]
    Driver { call: &'static str, code: u32, message: String },
    #[error("out of {space} memory: cannot allocate {bytes} bytes{}", advice.map(|a| format!("; {a}")).unwrap_or_default())]
    OutOfMemory { space: Space, bytes: usize, advice: Option<&'static str> },
    #[error(
        "out of device memory: {bytes} bytes beside the {in_use} in use would pass gpu_mem_limit, which is {limit}"
    )]
    OverLimit { bytes: usize, in_use: usize, limit: usize },
    #[error("cannot copy {bytes} bytes at {at:#x}: {why}")]
    BadAddress { at: u64, bytes: usize, why: &'static str },
    #[error("interrupted while compiling kernels ({0})")]
    Interrupted(String),
    #[error("cannot compile kernel {kernel} for {arch}: {log}")]
    Compile { kernel: String, arch: String, log: String },
}

impl Error {
    /// Whether freeing memory could mend it.
    pub fn is_lack_of_memory(&self) -> bool {
        matches!(self, Error::OutOfMemory { .. } | Error::OverLimit { .. })
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// The three ways a kernel can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Hip,
    Cuda,
    Sim,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Kind::Hip => "hip",
            Kind::Cuda => "cuda",
            Kind::Sim => "sim",
        })
    }
}

/// A device's fixed properties.
#[derive(Clone, Debug)]
pub struct Info {
    pub kind: Kind,
    /// The driver's number for the device.
    pub ordinal: u32,
    pub name: String,
    /// What its kernels are compiled for, such as `gfx1151` or `sm_90a`.
    pub arch: String,
    /// Multiprocessors as the driver counts them: on RDNA, pairs of compute units.
    pub processors: u32,
    pub memory_bytes: usize,
    /// What only HIP tells us.
    pub amd: Option<AmdInfo>,
}

#[derive(Clone, Debug)]
pub struct AmdInfo {
    /// Whether the GPU's memory is a part of the host's.
    pub integrated: bool,
    /// Its place as Linux writes it, such as `0000:c5:00.0`.
    pub pci_bus_id: String,
    /// Its identity on Windows.
    pub luid: Option<u64>,
    /// The HIP runtime that drives it, and that one's major, minor and patch version.
    pub runtime: PathBuf,
    pub runtime_version: [u32; 3],
}

impl AmdInfo {
    /// Whether graphs can be trusted. On HIP 7.2 their kernels are reported to miss a copy that was queued just before,
    /// which is how ours get their sizes and addresses (ROCm/hip#3887 and #3902, ROCm/clr#279).
    pub fn has_sound_graphs(&self) -> bool {
        self.runtime_version[..2] != [7, 2]
    }
}

impl Info {
    pub fn is_integrated(&self) -> bool {
        self.amd.as_ref().is_some_and(|amd| amd.integrated)
    }

    pub fn is_discrete_amd(&self) -> bool {
        self.amd.as_ref().is_some_and(|amd| !amd.integrated)
    }
}

/// A GPU, or the simulator. Clones share one memory pool.
#[derive(Clone)]
pub struct Device(Arc<Shared>, Option<Arc<Allowance>>);

struct Shared {
    info: Info,
    driver: Box<dyn Driver>,
    blocks: Mutex<address::Blocks>,
    device_pool: Mutex<Pool>,
    pinned_pool: Mutex<Pool>,
    unified_pool: Mutex<Pool>,
    /// Whether [`Space::Unified`] may be used at all, and whether it stands in for small blocks of device memory.
    allows_unified: bool,
    unifies: bool,
    /// Streams that [`Transfer`]s have finished with.
    idle_streams: Mutex<Vec<driver::Handle>>,
    /// Started by the first large upload.
    helpers: OnceLock<staging::Helpers>,
}

impl Device {
    fn new(info: Info, driver: Box<dyn Driver>) -> Device {
        let device_pool = Mutex::new(Pool::of_device(&info, usize::MAX));
        let [pinned_pool, unified_pool] = [(); 2].map(|()| Mutex::new(Pool::of_host(&info)));
        let allows_unified =
            std::env::var("HIP_EP_UNIFIED_MEMORY").map_or(true, |text| text.is_empty() || compile::is_on(&text));
        let unifies = allows_unified && info.is_integrated();
        let (blocks, idle_streams, helpers) = Default::default();
        let shared = Shared {
            info,
            driver,
            blocks,
            device_pool,
            pinned_pool,
            unified_pool,
            allows_unified,
            unifies,
            idle_streams,
            helpers,
        };
        Device(Arc::new(shared), None)
    }

    pub fn info(&self) -> &Info {
        &self.0.info
    }

    fn driver(&self) -> &dyn Driver {
        &*self.0.driver
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        for stream in lock(&self.idle_streams).drain(..) {
            driver::release(&*self.driver, driver::Resource::Stream, stream);
        }
        self.pools().into_iter().for_each(|pool| self.trim(pool));
    }
}

/// Locks `mutex` even after a panic: our critical sections leave their data whole.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
