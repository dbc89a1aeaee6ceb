//! Memory as a GPU reaches it, and the running of one dispatch packet.

use std::slice;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hip_ep_sim_core::launch::{Launch, MAX_LDS, MAX_THREADS};
use hip_ep_sim_core::memory::Memory as PageTable;
use hip_ep_sim_core::settings::Settings;

use crate::lock;
use crate::memory::Space;

/// Why a queue stops for good.
pub enum Fault {
    /// An access to an address that is not mapped.
    Memory(u64, String),
    Exception(Exception, String),
}

/// The driver's codes for what else can go wrong.
#[derive(Clone, Copy)]
pub enum Exception {
    /// Also stands for what only the simulator objects to, such as a race.
    IllegalInstruction = 4,
    BadDimensions = 16,
    TooMuchLds = 17,
    BadCode = 18,
    BadPacket = 20,
    BadWorkgroup = 21,
}

impl Exception {
    pub fn because(self, reason: impl Into<String>) -> Fault {
        Fault::Exception(self, reason.into())
    }
}

/// HSA's `hsa_kernel_dispatch_packet_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Dispatch {
    header: u16,
    axes: u16,
    block: [u16; 3],
    reserved: u16,
    threads: [u32; 3],
    pub scratch_bytes: u32,
    lds_bytes: u32,
    descriptor: u64,
    arguments: u64,
    tail: [u64; 2],
}

/// By copy engines and by ROCr's shader.
pub static COPIED_BYTES: AtomicU64 = AtomicU64::new(0);

/// A GPU's memory, of which nothing is unmapped meanwhile.
#[derive(Clone, Copy)]
pub struct Bus<'a>(pub &'a PageTable);

impl<'a> Bus<'a> {
    /// The host's address of a range.
    pub fn range(self, what: &str, address: u64, len: u64) -> Result<*mut u8, Fault> {
        self.0.resolve(what, address, len as usize).map_err(|error| {
            let past_the_end = self.0.region(address).map(|region| region.base + region.len);
            Fault::Memory(past_the_end.unwrap_or(address), error.message)
        })
    }

    fn bytes(self, what: &str, address: u64, len: u64) -> Result<&'a [u8], Fault> {
        // SAFETY: the range is mapped, and the runtime leaves alone what a packet in flight refers to.
        Ok(unsafe { slice::from_raw_parts(self.range(what, address, len)?, len as usize) })
    }

    /// A structure that the host shares.
    ///
    /// # Safety
    /// Any bits must be a `T`, and what either side changes in it must be atomic.
    pub unsafe fn shared<T>(self, what: &str, address: u64) -> Result<&'a T, Fault> {
        let host = self.range(what, address, size_of::<T>() as u64)?.cast::<T>();
        if !host.is_aligned() {
            return Err(Exception::BadPacket.because(format!("misaligned {what} at {address:#x}")));
        }
        // SAFETY: it is mapped and aligned; the rest is the caller's promise.
        Ok(unsafe { &*host })
    }

    pub fn copy(self, to: u64, from: u64, len: u64) -> Result<(), Fault> {
        // SAFETY: both ranges are mapped.
        unsafe { self.range("write", to, len)?.copy_from(self.range("read", from, len)?, len as usize) };
        COPIED_BYTES.fetch_add(len, Relaxed);
        Ok(())
    }

    pub fn holds(self, address: u64, bytes: &[u8]) -> bool {
        self.bytes("read", address, bytes.len() as u64).is_ok_and(|held| held == bytes)
    }
}

impl Dispatch {
    pub fn run(&self, bus: Bus, gpu: usize, space: &Space, packet: &[u8; 64]) -> Result<(), Fault> {
        let block = self.block.map(u32::from);
        if !(1..=3).contains(&self.axes) {
            return Err(Exception::BadDimensions.because(format!("a grid of {} axes", self.axes)));
        }
        if !(1..=MAX_THREADS).contains(&block.iter().map(|&n| u64::from(n)).product()) {
            return Err(Exception::BadWorkgroup.because(format!("a workgroup of {block:?}")));
        }
        if self.lds_bytes > MAX_LDS {
            return Err(Exception::TooMuchLds.because(format!("{} bytes of LDS", self.lds_bytes)));
        }
        let descriptor = bus.bytes("read of a kernel descriptor", self.descriptor, 64)?;
        // ROCr's own shaders have an older and longer header, and no code object.
        if descriptor[16..24] == 256_u64.to_le_bytes() && descriptor[56..60] == 8_u32.to_le_bytes() {
            return self.blit(bus);
        }

        let mut settings = Settings::read().map_err(|error| Exception::BadCode.because(error.message))?;
        let region = bus.0.region(self.descriptor).unwrap_or_default();
        let buffer = (region.base, bus.bytes("read of code", region.base, region.len)?);
        let kernel = lock(&space.programs).kernel(self.descriptor, buffer, gpu, &settings);
        let kernel = kernel.map_err(|reason| Exception::BadCode.because(reason))?;
        // HIP copies and fills with kernels of its own, which are no launches of the application's.
        if kernel.name.starts_with("__amd_rocclr_") {
            (settings.stats, settings.dry, settings.check) = (None, false, false);
        }
        let arguments = match kernel.kernarg_size {
            0 => &[],
            size => bus.bytes("read of kernel arguments", self.arguments, size as u64)?,
        };
        let sizes = [self.lds_bytes, self.scratch_bytes];
        let launch = Launch::dispatched(&kernel, [self.threads, block], sizes, arguments, packet);
        let launch = launch.map_err(|error| Exception::BadDimensions.because(error.message))?;
        bus.0.take_stray_address();
        launch.run(&kernel, bus.0, &settings, None).map(drop).map_err(|error| match bus.0.take_stray_address() {
            Some(address) => Fault::Memory(address, error.message),
            None => Exception::IllegalInstruction.because(error.message),
        })
    }

    /// Does the work of ROCr's copy or fill shader, which are wave64. Each is known by where its arguments hold the
    /// number of threads.
    fn blit(&self, bus: Bus) -> Result<(), Fault> {
        let word = |index: u64| {
            let bytes = bus.bytes("read of a copy's arguments", self.arguments + 8 * index, 8)?;
            Ok(bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)))
        };
        let is_threads = |word: u64| word as u32 == self.threads[0];
        if is_threads(word(3)? >> 32) {
            let (len, value) = (word(2)?.wrapping_sub(word(0)?), word(3)? as u32);
            let to = bus.range("fill", word(0)?, len)?.cast::<u32>();
            // SAFETY: the range is mapped.
            (0..len as usize / 4).for_each(|index| unsafe { to.add(index).write_unaligned(value) });
            return Ok(());
        }
        // A copy lists the source and the destination of each of its phases, and then where both end.
        let (from, to) = (word(0)?, word(1)?);
        let end = if (from ^ to) & 3 == 0 { 8 } else { 4 };
        let len = word(end)?.wrapping_sub(from);
        if !is_threads(word(end + 2)?) || word(end + 1)?.wrapping_sub(to) != len {
            return Err(Exception::BadCode.because("a shader of ROCr's that is neither its copy nor its fill"));
        }
        bus.copy(to, from, len)
    }
}
