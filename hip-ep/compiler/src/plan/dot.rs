//! Products of a few rows of half floats with a few long columns, as gates and routers are at decode. Tiles would leave
//! nearly all of the chip idle.

use hip_ep_ir::Expr;
use hip_ep_program::Hardware;
use serde::{Deserialize, Serialize};

use super::gemm::{Fetch, Gemm};
use super::tile::CHUNK_BYTES;
use super::{div_ceil, octaves, powers, ranked};

pub const MOST_ROWS: i64 = 16;
/// The chunks that a thread holds at once.
const MOST_HELD: i64 = 16;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct DotConfig {
    pub threads: i64,
}

impl Gemm {
    /// The chunks of a row, if the product is of this kind.
    pub fn dot_chunks(&self) -> Option<i64> {
        let (k, width) = (self.k.as_const()?, CHUNK_BYTES / self.element_bytes());
        let suits = self.dtype.is_half()
            && self.quantized.is_none()
            && self.groups.is(1)
            && self.is_gate()
            && !self.m.less_than(MOST_ROWS + 1).is(0)
            && self.b.fetch == Fetch::Direct
            && self.window.is_empty();
        (suits && k % width == 0).then_some(k / width)
    }

    pub(super) fn default_dot(&self, hardware: &Hardware) -> Option<(Expr, DotConfig)> {
        Some((self.m.less_than(MOST_ROWS + 1), *self.dot_candidates(hardware).first()?))
    }

    pub(super) fn dot_candidates(&self, hardware: &Hardware) -> Vec<DotConfig> {
        let Some(chunks) = self.dot_chunks() else { return Vec::new() };
        let fits = |&threads: &i64| div_ceil(chunks, threads) * (1 + self.ways) <= MOST_HELD;
        let configs = powers(hardware.wave_size, 512).filter(fits).map(|threads| DotConfig { threads });
        ranked(configs, |c| octaves(c.threads, chunks / 2))
    }
}
