//! What the user may set about running a program.

use hip_ep_device::compile;
use hip_ep_ir::Expr;

/// Windows resets a GPU after two seconds. Grids are rounded up by as much as a quarter, which makes this half a second.
const LAUNCH_LIMIT_MICROSECONDS: u32 = 400_000;

#[derive(Clone, Debug)]
pub struct Options {
    pub kernels: compile::Options,
    /// A launch that is estimated to take longer is divided.
    pub launch_limit_microseconds: u32,
}

impl Options {
    /// Reads `HIP_EP_LAUNCH_LIMIT_US`, and the variables of the kernel compiler.
    pub fn from_env() -> hip_ep_device::Result<Options> {
        let text = std::env::var("HIP_EP_LAUNCH_LIMIT_US").ok().filter(|text| !text.is_empty());
        let launch_limit_microseconds = text.map_or(Ok(LAUNCH_LIMIT_MICROSECONDS), |text| {
            let complaint = format!("HIP_EP_LAUNCH_LIMIT_US must be a positive whole number, not '{text}'");
            text.parse().ok().filter(|&limit| limit > 0).ok_or(hip_ep_device::Error::Unavailable(complaint))
        })?;
        Ok(Options { kernels: compile::Options::from_env()?, launch_limit_microseconds })
    }

    /// The parts that a launch of this length is divided into.
    pub(crate) fn parts(&self, nanoseconds: &Expr) -> Expr {
        nanoseconds.div_floor(1000 * i64::from(self.launch_limit_microseconds)) + 1
    }
}
