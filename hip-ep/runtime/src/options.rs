//! What the user may set about running a program.

use hip_ep_device::{Info, compile};
use hip_ep_ir::Expr;
use hip_ep_program::Variant;

/// Windows resets a GPU after two seconds. Grids are rounded up by as much as a quarter, which makes this half a second.
const LAUNCH_LIMIT_MICROSECONDS: u32 = 400_000;

/// AMD's runtime is reported to take about as long over a graph of one node as over this many launches.
const LEAST_AMD_GRAPH: usize = 10;

#[derive(Clone, Debug)]
pub struct Options {
    pub kernels: compile::Options,
    /// A launch that is estimated to take longer is divided.
    pub launch_limit_microseconds: u32,
    /// Whether launches that recur are replayed as a graph. By default they are where that is sound and pays.
    pub graph_replay: Option<bool>,
    /// Uses one copy of the constants that it has in common with other programs that are loaded this way.
    pub shares_constants: bool,
}

impl Options {
    /// Reads `HIP_EP_LAUNCH_LIMIT_US`, `HIP_EP_GRAPH_REPLAY`, and the variables of the kernel compiler.
    pub fn from_env() -> hip_ep_device::Result<Options> {
        let text = std::env::var("HIP_EP_LAUNCH_LIMIT_US").ok().filter(|text| !text.is_empty());
        let launch_limit_microseconds = text.map_or(Ok(LAUNCH_LIMIT_MICROSECONDS), |text| {
            let complaint = format!("HIP_EP_LAUNCH_LIMIT_US must be a positive whole number, not '{text}'");
            text.parse().ok().filter(|&limit| limit > 0).ok_or(hip_ep_device::Error::Unavailable(complaint))
        })?;
        let replay = std::env::var("HIP_EP_GRAPH_REPLAY").ok().filter(|text| !text.is_empty());
        let graph_replay = replay.as_deref().map(compile::is_on);
        Ok(Options {
            kernels: compile::Options::from_env()?,
            launch_limit_microseconds,
            graph_replay,
            shares_constants: false,
        })
    }

    /// The fewest launches that are replayed as a graph on a device.
    pub(crate) fn least_graph(&self, info: &Info) -> usize {
        match (self.graph_replay, &info.amd) {
            (Some(true), _) | (None, None) => 2,
            (None, Some(amd)) if amd.has_sound_graphs() => LEAST_AMD_GRAPH,
            (Some(false), _) | (None, Some(_)) => usize::MAX,
        }
    }

    /// The parts that each turn of a variant is divided into, if its launch is of this length.
    pub(crate) fn parts(&self, variant: &Variant, nanoseconds: &Expr) -> Expr {
        let each =
            variant.turns().map_or_else(|| nanoseconds.clone(), |(_, turns)| nanoseconds.div_floor(turns.maximum(1)));
        each.div_floor(1000 * i64::from(self.launch_limit_microseconds)) + 1
    }
}
