//! What the compiler hands the runtime, and its file format.

mod model;
mod target;

pub use model::{
    Allocation, Argument, Buffer, Constant, Fault, KernelSource, Launch, Port, Program, Segment, Step, Variant,
};
pub use target::{Target, UnknownTarget, Vendor};
