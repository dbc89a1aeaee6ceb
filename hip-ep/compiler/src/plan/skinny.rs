//! Products of up to 16 rows with quantised weights, which stream from memory straight into matrix cores.

use hip_ep_ir::Expr;
use hip_ep_program::Hardware;
use itertools::iproduct;
use serde::{Deserialize, Serialize};

use super::gemm::Gemm;
use super::gemv::TURN_UNITS;
use super::tile::Epilogue;
use super::{Machine, div_ceil, octaves, powers, ranked};

/// With more, a tile in LDS is better.
pub const MOST_ROWS: i64 = 32;
/// For the addresses of a long row, which the estimate leaves out.
const SPARE_REGISTERS: i64 = 24;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct SkinnyConfig {
    pub block_m: i64,
    pub block_n: i64,
    /// How waves divide the columns and the sum.
    pub waves_n: i64,
    pub waves_k: i64,
    /// The turns that a wave has in flight.
    pub depth: i64,
    /// The workgroups whose registers must fit a compute unit.
    pub occupancy: i64,
}

/// What follows from a config, for the planner and the kernel alike.
#[derive(Serialize)]
pub struct SkinnyLayout {
    pub threads: i64,
    pub n: i64,
    /// In a row of weights.
    pub units: i64,
    /// The parts of a unit that each have one scale.
    pub runs: i64,
    pub epilogue: Epilogue,
    pub lds_bytes: i64,
}

impl Gemm {
    pub fn skinny_layout(&self, hardware: &Hardware, c: &SkinnyConfig) -> SkinnyLayout {
        let (q, units, n) = self.streamed().expect("only weights that can be streamed have such a config");
        let threads = c.waves_n * c.waves_k * hardware.wave_size;
        let epilogue =
            Epilogue { slices: c.waves_k, ..Epilogue::new([c.block_m, c.block_n], c.block_m, threads, self.ways) };
        SkinnyLayout { threads, n, units, runs: q.runs(), epilogue, lds_bytes: epilogue.bytes(4) }
    }

    pub(super) fn default_skinny(&self, Machine { hardware, rules }: &Machine) -> Vec<(Expr, SkinnyConfig)> {
        let heights = powers(hardware.matrix.least_rows, rules.skinny_rows);
        heights.filter_map(|m| Some((self.m.less_than(m + 1), *self.skinny_candidates(hardware, m).first()?))).collect()
    }

    pub(super) fn skinny_candidates(&self, hardware: &Hardware, m: i64) -> Vec<SkinnyConfig> {
        let suits = self.has_matrix_cores(hardware) && !self.m.less_than(MOST_ROWS + 1).is(0);
        let Some((q, units, n)) = self.streamed().filter(|_| suits) else { return Vec::new() };
        let (block, turns) = (hardware.matrix.block, div_ceil(units, TURN_UNITS));
        let registers = |c: &SkinnyConfig| {
            let tiles = c.block_n / c.waves_n / block;
            let per_tile = 8 + 2 * q.runs() * if q.fixed_zero { 1 } else { 2 };
            2 * c.depth * (8 * c.block_m / q.bits + tiles * per_tile) + c.block_m / 2 * tiles + 22
        };
        let shapes =
            iproduct!(powers(hardware.matrix.least_rows, block), [1, 2, 3, 4, 7], [1, 2], powers(1, 16), [1, 2]);
        let configs = shapes.filter_map(|(block_m, tiles, waves_n, waves_k, depth)| {
            let c = SkinnyConfig { block_m, block_n: block * tiles * waves_n, waves_n, waves_k, depth, occupancy: 1 };
            let layout = self.skinny_layout(hardware, &c);
            let most = hardware.occupancy(layout.threads, layout.lds_bytes, registers(&c));
            let is_legal = most > 0
                && registers(&c) <= hardware.registers_per_thread - SPARE_REGISTERS
                && waves_n * waves_k <= if hardware.async_copies { 16 } else { 8 }
                && waves_k * depth <= turns
                && c.block_n < n + block;
            let occupancy = if hardware.needs_register_caps { most.min(24 / (waves_n * waves_k).max(1)) } else { 1 };
            is_legal.then_some(SkinnyConfig { occupancy, ..c })
        });
        ranked(configs, |c| {
            // The time of the busiest unit, which needs many waves to have enough loads in flight.
            let (waves, tiles) = (c.waves_n * c.waves_k, c.block_n / c.waves_n / block);
            let each = div_ceil(self.usual_groups() * div_ceil(n, c.block_n), hardware.compute_units);
            let resident = waves * if hardware.needs_register_caps { each.min(c.occupancy) } else { each };
            let loads = (resident * tiles * c.depth) as f64;
            let work = (each * c.block_n * div_ceil(turns, c.waves_k * c.depth) * c.waves_k * c.depth) as f64;
            let rows = 1.0 + c.block_m as f64 / (16 * tiles) as f64;
            (work * rows * (1.0 + 16.0 / loads) * (1.0 + 8.0 / resident as f64)).log2()
                + 4.0 * octaves(c.block_m, m.clamp(8, block))
        })
    }
}
