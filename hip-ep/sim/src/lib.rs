//! A simulator of wave32 gfx11 GPUs (RDNA 3 and 3.5), opened in place of `libamdhip64`.
//!
//! `api` is the HIP runtime's C ABI, over a `device` whose `stream`s hold work until someone waits for it.
//! A `launch` spreads the workgroups of a `module`'s kernel over threads, and `isa` runs their waves.

#![allow(unsafe_code)]
// Bit formulas follow the hardware manual's, and lane loops index several arrays at once.
#![allow(clippy::precedence, clippy::needless_range_loop)]

mod api;
mod comgr;
mod device;
mod error;
mod isa;
mod launch;
mod memory;
mod module;
mod settings;
mod stats;
mod stream;

pub use api::*;
