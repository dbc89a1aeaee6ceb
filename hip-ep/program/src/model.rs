//! A compiled graph: kernel sources, and the steps that launch them.
//!
//! Every size is an expression over symbols. Inputs' shapes bind the first symbols and steps bind the rest, so a
//! program serves every shape. Kernels see buffers that are aligned to 16 bytes; an empty one still has an address.

use hip_ep_ir::{DType, Data, Expr, Symbol, TensorType};
use serde::{Deserialize, Serialize};

use crate::Target;

/// Indices up to this fit 32 bits, with room for a last tile that overhangs.
pub const LARGEST_SHORT_INDEX: i64 = (1 << 31) - (1 << 20);
/// No tensor has this many elements, so no size in bits overflows.
pub const ELEMENT_LIMIT: i64 = 1 << 48;
/// Put before a program's prelude, this gives all its kernels indices of 64 bits.
pub const LONG_INDICES: &str = "#define LONG_INDICES\n";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    pub target: Target,
    /// Each dimension is a constant or one symbol. A symbol's first appearance binds it; the rest must agree.
    pub inputs: Vec<Port>,
    /// Each is allocated by exactly one segment, outside any branch or loop, where its shape is known.
    pub outputs: Vec<Port>,
    pub symbol_count: u32,
    /// The number of [`Buffer::Held`] slots.
    pub held_count: usize,
    pub constants: Vec<Constant>,
    /// Text that goes before each kernel's source.
    pub prelude: String,
    pub kernels: Vec<KernelSource>,
    /// Run once, in order, at load, to compute the constants that have no data. They use only constants and no
    /// symbol. A constant that no later launch and no step uses is freed at once, so that loading holds little
    /// more than the packed weights.
    pub prepare: Vec<Launch>,
    pub steps: Vec<Step>,
}

impl Program {
    /// A program that does nothing.
    pub fn empty(target: Target) -> Self {
        let (inputs, outputs, constants, prelude, kernels, prepare, steps) = Default::default();
        Self { target, inputs, outputs, symbol_count: 0, held_count: 0, constants, prelude, kernels, prepare, steps }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub ty: TensorType,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Constant {
    /// The model's name for it; empty for most that are computed.
    pub name: String,
    /// Of a fixed shape.
    pub ty: TensorType,
    /// Absent when a launch of [`Program::prepare`] writes it. Never a splat. Stored apart from the program.
    #[serde(skip)]
    pub data: Option<Data>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KernelSource {
    /// The `extern "C"` entry point: a few words on what it does, then a hash of the source.
    pub name: String,
    /// HIP C++ that needs the program's prelude and nothing else.
    pub source: String,
    /// Threads in a workgroup, all along x.
    pub threads: u32,
    /// Shared memory to ask for at launch, beyond what the kernel declares.
    pub shared_bytes: u32,
    /// How it works, as `name=value` words, for people to read. Older artifacts lack it.
    #[serde(default)]
    pub config: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Buffer {
    Input(usize),
    Output(usize),
    Constant(usize),
    /// Lives within one segment, in the arena, from the first launch that names it to the last.
    /// The number is its position in [`Segment::temporaries`].
    Temporary(usize),
    /// Outlives a segment: a counted reference to pooled memory, or after a move to any buffer but a temporary.
    Held(usize),
}

impl Buffer {
    /// Whether the address may change from run to run, so that kernels must read it from the parameter block.
    pub fn is_indirect(self) -> bool {
        matches!(self, Self::Input(_) | Self::Output(_) | Self::Held(_))
    }
}

/// A kernel's argument. Each takes 64 bits.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Argument {
    /// The buffer's address or, if it [is indirect](Buffer::is_indirect), the address of 8 bytes that hold it.
    Buffer(Buffer),
    /// The address of these values as consecutive 64-bit integers.
    Sizes(Vec<Expr>),
    /// The address of the run's 32-bit fault flag: zero at the start, and set to a [`Fault`] by a kernel.
    Fault,
    /// The number of the workgroup at which this part of a launch starts. Only a kernel whose first argument this is
    /// can be launched in parts.
    FirstWorkgroup,
    /// The kernel is launched at least this many times in a row, and the argument counts them from zero. Turns beyond
    /// these do nothing, so their number may be rounded up.
    Turn(Expr),
}

/// Why a kernel failed a run. It carries on without touching memory out of range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    IndexOutOfRange = 1,
    LengthOutOfRange = 2,
}

const OVERFLOW: &str = "a value is too large for float16, which precision=fp16 or an accuracy_level has asked for; \
                        precision=bf16 has the range of float32 (tensor class ";

impl Fault {
    /// A flag with this bit says that a value is too large for `float16`. The other bits are its tensor's class.
    pub const OVERFLOW: u32 = 1 << 31;

    /// The message for a non-zero fault flag.
    pub fn describe(flag: u32) -> String {
        match flag {
            1 => "an index is out of range".into(),
            2 => "a sequence length is negative or past the end of its cache".into(),
            Self::OVERFLOW.. => format!("{OVERFLOW}{})", flag - Self::OVERFLOW),
            _ => "a kernel reported an unknown fault".into(),
        }
    }

    /// The class that the message for an overflow names.
    pub fn overflowed_class(message: &str) -> Option<u32> {
        message.rsplit_once(OVERFLOW)?.1.strip_suffix(')')?.parse().ok()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    /// The first whose condition is non-zero runs. If there is none, nothing does.
    pub variants: Vec<Variant>,
    /// A copy's source and destination. If the host has bound them to one address, nothing runs.
    /// A held source is not read again, so a held destination of the same size may take over its memory.
    /// No other output may be written while it shares memory with an input.
    pub unless_same: Option<[Buffer; 2]>,
    /// The names of the ONNX nodes fused into it.
    pub nodes: Vec<String>,
    /// The arithmetic that it must do, and the bytes that it must move.
    pub flops: Expr,
    pub bytes: Expr,
    /// A generous estimate of its time, with all its turns.
    pub nanoseconds: Expr,
    /// Known only to the compilation that made it, and only if it has a choice of configs.
    #[serde(skip)]
    pub planned: Option<Planned>,
}

impl Launch {
    /// One that has no kernel, and only says that the host may bind these two to one address.
    pub fn permitting(pair: [Buffer; 2]) -> Self {
        let (variants, nodes, planned) = Default::default();
        let [flops, bytes, nanoseconds] = [0; 3].map(Expr::from);
        Launch { variants, unless_same: Some(pair), nodes, flops, bytes, nanoseconds, planned }
    }
}

/// What a tuner needs to know of a launch.
#[derive(Clone, Debug, PartialEq)]
pub struct Planned {
    /// The position of its problem among those that were planned.
    pub site: usize,
    /// The buffers that it writes.
    pub results: Vec<(Buffer, TensorType)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Variant {
    pub condition: Expr,
    /// A position in [`Program::kernels`].
    pub kernel: usize,
    /// Workgroups along x. Zero skips the launch; more than this is harmless, so it may be rounded up.
    pub workgroups: Expr,
    pub arguments: Vec<Argument>,
    /// Whether the launch's last variant gives the same bits, and so can stand in for it. Not stored.
    #[serde(skip)]
    pub is_optional: bool,
}

/// Launches whose sizes are all known before the first of them, and which replay as one device graph.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Segment {
    /// Outputs and held buffers to allocate first. Allocating a held slot drops what it held.
    pub allocations: Vec<Allocation>,
    /// The size in bytes of each [`Buffer::Temporary`].
    pub temporaries: Vec<Expr>,
    pub launches: Vec<Launch>,
    /// While any of these sizes exceeds [`LARGEST_SHORT_INDEX`], the launches need [`LONG_INDICES`].
    pub extents: Vec<Expr>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    pub buffer: Buffer,
    pub bytes: Expr,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// Fails the run with `message` unless `condition` is non-zero. Each `{}` shows the next of `values`.
    Check {
        condition: Expr,
        message: String,
        values: Vec<Expr>,
    },
    Run(Segment),
    /// Waits for the device, fails if a kernel has, and binds each symbol to the next integer in `buffer`,
    /// which is not a temporary. A negative value for a symbol that is not signed fails the run.
    Read {
        buffer: Buffer,
        dtype: DType,
        symbols: Vec<Symbol>,
    },
    /// Evaluates all the expressions, then binds the symbols.
    Bind(Vec<(Symbol, Expr)>),
    /// Binds the symbol to the next of this step's own stream of random numbers, which goes on from run to run.
    /// Without a seed, each load of the program starts another stream.
    Draw {
        symbol: Symbol,
        seed: Option<i64>,
    },
    /// Reads all the sources, then makes each held slot refer to its source. No bytes are copied.
    Move(Vec<(usize, Buffer)>),
    /// Drops what these held slots refer to. Whatever is still held is dropped when the run ends.
    Release(Vec<usize>),
    If {
        condition: Expr,
        then: Vec<Step>,
        otherwise: Vec<Step>,
    },
    While {
        condition: Expr,
        body: Vec<Step>,
    },
}
