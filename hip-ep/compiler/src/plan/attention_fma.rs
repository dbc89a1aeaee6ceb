//! Softmax attention in `float32`, which has no matrix cores. Its products are multiplied in registers.

use hip_ep_ir::Expr;
use hip_ep_program::Hardware;
use serde::{Deserialize, Serialize};

use super::attention::{Attention, padded};
use super::tile::Tile;
use super::{Machine, Problem, div_ceil, octaves, power_of_two, powers, ranked};

/// The keys of a step, and the most columns of a head that LDS holds at once.
const BLOCK_N: i64 = 64;
const WIDEST_STEP: i64 = 64;
/// The threads that share a query.
const TEAM: i64 = 16;
const MOST_OUTPUTS: i64 = 64;

#[derive(Clone)]
pub struct FmaAttention(pub Attention);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct FmaAttentionConfig {
    /// Queries.
    pub block_m: i64,
    pub threads: i64,
}

/// What follows from a config, for the planner and the kernel alike.
#[derive(Serialize)]
pub struct FmaAttentionLayout {
    pub q: Tile,
    pub k: Tile,
    pub v: Tile,
    /// The neighbouring results that the epilogue takes at once.
    pub vector: i64,
    /// Queries and then weights come first in LDS. Keys and then values start here.
    pub second_offset: i64,
    pub lds_bytes: i64,
}

impl FmaAttention {
    pub fn layout(&self, &FmaAttentionConfig { block_m, threads }: &FmaAttentionConfig) -> FmaAttentionLayout {
        let Attention { head_dim, value_dim, vector, .. } = self.0;
        let tile =
            |rows, size| Tile { rows, row_bytes: 4 * padded(size).min(WIDEST_STEP), threads, across: false, run: 0 };
        let (q, k, v) = (tile(block_m, head_dim), tile(BLOCK_N, head_dim), tile(BLOCK_N, value_dim));
        let (vector, second_offset) = (vector.min(v.row_bytes / 4 / TEAM), 4 * block_m * BLOCK_N);
        FmaAttentionLayout { q, k, v, vector, second_offset, lds_bytes: second_offset + k.bytes().max(v.bytes()) }
    }

    pub fn workgroups(&self, c: &FmaAttentionConfig) -> Expr {
        &self.0.groups * &self.0.splits * self.0.queries.div_ceil(c.block_m)
    }

    fn fits(&self, c: &FmaAttentionConfig) -> bool {
        let (FmaAttentionLayout { q, k, v, .. }, queries) = (self.layout(c), c.block_m * TEAM / c.threads);
        let columns = div_ceil(self.0.value_dim, WIDEST_STEP) * WIDEST_STEP / TEAM;
        (1..=8).contains(&queries) && queries * columns <= MOST_OUTPUTS && [q, k, v].iter().all(Tile::is_even)
    }
}

impl Problem for FmaAttention {
    type Config = FmaAttentionConfig;
    const FAMILY: &str = Attention::FAMILY;

    fn sizes(&self) -> Vec<(&'static str, Expr)> {
        self.0.sizes()
    }

    fn details(&self) -> Vec<String> {
        self.0.details()
    }

    fn defaults(&self, Machine { hardware, .. }: &Machine) -> Vec<(Expr, FmaAttentionConfig)> {
        let large =
            [64, 32].map(|block_m| FmaAttentionConfig { block_m, threads: 256 }).into_iter().find(|c| self.fits(c));
        let is_filled = |c: &FmaAttentionConfig| {
            self.0.queries.at_least(c.block_m / 2 + 1).and(self.workgroups(c).at_least(hardware.compute_units))
        };
        let small = (1.into(), FmaAttentionConfig { block_m: 16, threads: 128 });
        large.map(|c| (is_filled(&c), c)).into_iter().chain([small]).collect()
    }

    fn candidates(&self, hardware: &Hardware, sizes: &[i64]) -> Vec<FmaAttentionConfig> {
        let most = self.0.queries.as_const().map_or(128, |queries| power_of_two(queries).clamp(16, 128));
        let configs =
            powers(16, most).flat_map(|block_m| [128, 256].map(|threads| FmaAttentionConfig { block_m, threads }));
        ranked(configs.filter(|c| self.fits(c)), |c| {
            let workgroups = (sizes[0] * sizes[1]).saturating_mul(div_ceil(sizes[2], c.block_m));
            octaves(workgroups.clamp(1, 2 * hardware.compute_units), 2 * hardware.compute_units)
                + 0.5 * octaves(c.block_m * TEAM / c.threads, 4)
        })
    }
}
