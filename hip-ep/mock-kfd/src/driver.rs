//! The requests that `/dev/kfd` takes.

use std::ffi::c_void;
use std::slice;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;

use crate::abi::request::*;
use crate::abi::{self, Apertures, ClockCounters, GetApertures, Map, PerGpu, UpdateQueue, WaitEvents};
use crate::events::Events;
use crate::memory::Memory;
use crate::queue::Queues;
use crate::{Answer, log, topology};

/// Of the counter that stamps signals.
pub const GPU_HERTZ: u64 = 100_000_000;
const SYSTEM_HERTZ: u64 = 1_000_000_000;

pub struct Driver {
    pub memory: Memory,
    pub events: Events,
    pub queues: Queues,
}

fn nanoseconds() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local. The call fails only for a clock that does not exist.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut time) }, 0);
    time.tv_sec as u64 * SYSTEM_HERTZ + time.tv_nsec as u64
}

pub fn gpu_clock() -> u64 {
    nanoseconds() / (SYSTEM_HERTZ / GPU_HERTZ)
}

impl Driver {
    pub fn get() -> Answer<&'static Driver> {
        static DRIVER: LazyLock<Answer<Driver>> = LazyLock::new(|| {
            let memory = Memory::new(topology::gpus()?.len())?;
            Ok(Driver { memory, events: Events::default(), queues: Queues::default() })
        });
        DRIVER.as_ref().map_err(|&errno| errno)
    }

    /// # Safety
    /// `argument` is the request's structure, and the lists in it have the lengths that it states.
    pub unsafe fn request(&'static self, number: u8, argument: *mut c_void) -> Answer {
        macro_rules! given {
            ($ty:ty) => {
                // SAFETY: the caller's promise.
                unsafe { argument.cast::<$ty>().as_mut() }.ok_or(libc::EFAULT)?
            };
        }
        match number {
            GET_VERSION => *given!([u32; 2]) = abi::VERSION,
            GET_CLOCK_COUNTERS => {
                let now = nanoseconds();
                *given!(ClockCounters) =
                    ClockCounters { gpu: gpu_clock(), cpu: now, system: now, system_hertz: SYSTEM_HERTZ };
            }
            GET_APERTURES => {
                let (asked, gpus) = (given!(GetApertures), topology::gpus()?);
                for (index, gpu) in gpus.iter().take(asked.count as usize).enumerate() {
                    let [lds, scratch] = [1, 2].map(|n: u64| [n << 48, (n << 48) + 0xffff_ffff]);
                    let apertures =
                        Apertures { lds, scratch, virtual_memory: [1 << 16, (1 << 47) - 1], gpu_id: gpu.id };
                    // SAFETY: the list has room for `count`.
                    unsafe { asked.list.add(index).write(apertures) };
                }
                asked.count = gpus.len() as u32;
            }
            // RDNA cannot retry a faulting access. A negative mode is a question.
            SET_XNACK_MODE if *given!(i32) > 0 => return Err(libc::EPERM),
            SET_XNACK_MODE => *given!(i32) = 0,

            AVAILABLE_MEMORY => {
                let asked = given!(PerGpu);
                asked.value = self.memory.available(topology::number_of(asked.gpu_id)?)?;
            }
            ALLOCATE => self.memory.allocate(given!(abi::Allocate))?,
            FREE => self.memory.free(*given!(u64))?,
            MAP | UNMAP => {
                let asked = given!(Map);
                // SAFETY: the caller's promise.
                let ids = unsafe { slice::from_raw_parts(asked.gpu_ids, asked.count as usize) };
                for &id in ids.iter().skip(asked.done as usize) {
                    self.memory.set_mapped(asked.handle, topology::number_of(id)?, number == MAP)?;
                    asked.done += 1;
                }
            }
            // Since gfx9, each queue has the whole address of its scratch.
            SET_SCRATCH_BACKING => {}

            CREATE_EVENT => self.events.create(given!(abi::CreateEvent))?,
            DESTROY_EVENT => self.events.destroy(*given!(u32))?,
            SET_EVENT => self.events.set(*given!(u32))?,
            RESET_EVENT => self.events.reset(*given!(u32))?,
            WAIT_EVENTS => {
                let asked = given!(WaitEvents);
                self.queues.wake();
                // SAFETY: the caller's promise.
                let list = unsafe { slice::from_raw_parts_mut(asked.list, asked.count as usize) };
                asked.timed_out = (!self.events.wait(list, asked.for_all != 0, asked.milliseconds)?).into();
            }

            CREATE_QUEUE => self.queues.create(self, given!(abi::CreateQueue))?,
            DESTROY_QUEUE => self.queues.destroy(*given!(u32))?,
            UPDATE_QUEUE => {
                let asked = given!(UpdateQueue);
                self.queues.set_running(asked.id, asked.percentage & 0xff > 0)?;
            }

            // These set up caches, image tiling, traps, debuggers and scheduling, none of which the simulator has.
            ACQUIRE_VM | SET_MEMORY_POLICY | GET_TILE_CONFIG | SET_TRAP_HANDLER | RUNTIME_ENABLE | SET_CU_MASK => {}
            _ => {
                log(format_args!("request {number:#x} is not mocked"));
                return Err(libc::ENOTTY);
            }
        }
        Ok(())
    }

    pub fn report(&self) -> String {
        let (allocations, device_bytes) = self.memory.live();
        let (queues, events) = (self.queues.count(), self.events.count());
        let live =
            json!({"device_bytes": device_bytes, "allocations": allocations, "queues": queues, "events": events});
        json!({
            "version": 1,
            "live": live,
            "totals": {"copied_bytes": crate::dispatch::COPIED_BYTES.load(Relaxed)},
            "scratch_requests": self.queues.scratch_requests.load(Relaxed),
            "copy_engine_bytes": self.queues.copy_engine_bytes.load(Relaxed),
        })
        .to_string()
    }
}
