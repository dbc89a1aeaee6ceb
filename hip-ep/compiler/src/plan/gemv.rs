//! Products of a few rows with quantised weights. They are bound by the bytes of the weights, and stream those.

use hip_ep_ir::{DType, Expr};
use hip_ep_program::Hardware;
use itertools::iproduct;
use serde::{Deserialize, Serialize};

use super::gemm::{Gemm, Quantized};
use super::tile::CHUNK_BYTES;
use super::{Machine, div_ceil, octaves, ranked};

/// Up to this many rows, streaming the weights once for every four may beat the smallest tile.
pub const MOST_ROWS: i64 = 8;
/// A wave loads this many units from each of this many columns at once.
pub const TURN_UNITS: i64 = 4;
pub const TILE_COLUMNS: i64 = 8;
/// The shares of LDS for the activations, for the sums of a row's runs, and for the sums of its slices.
pub const MOST_STAGED_BYTES: i64 = 32 << 10;
const MOST_RUNS: i64 = 1024;
const MOST_SLICES: i64 = 128;
const USUAL_WAVES: i64 = 8;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct GemvConfig {
    pub block_m: i64,
    pub block_n: i64,
    /// The turns that a wave has in flight: a slice.
    pub unroll_k: i64,
    pub waves: i64,
    /// The workgroups whose registers must fit a compute unit.
    pub occupancy: i64,
}

/// What follows from a config, for the planner and the kernel alike.
#[derive(Serialize)]
pub struct GemvLayout {
    pub threads: i64,
    pub n: i64,
    /// In a row of weights.
    pub units: i64,
    pub slices: i64,
    /// The parts of a unit that each have one scale.
    pub runs: i64,
    /// The chunks of each row of activations, if they are copied to LDS; else zero.
    pub staged_chunks: i64,
    pub lds_bytes: i64,
}

impl Quantized {
    pub(super) fn runs(&self) -> i64 {
        (8 * CHUNK_BYTES / self.bits / self.block_size).max(1)
    }

    pub fn can_stream(&self) -> bool {
        self.units.is_some_and(|units| (1..=MOST_RUNS).contains(&(units * self.runs())))
    }
}

impl Gemm {
    /// The weights, their units and their columns, if they can be streamed.
    pub(super) fn streamed(&self) -> Option<(Quantized, i64, i64)> {
        let q = self.quantized.filter(Quantized::can_stream)?;
        Some((q, q.units?, self.n.as_const()?))
    }

    /// Where their number is dynamic, the groups are most likely the few experts of a token.
    pub(super) fn usual_groups(&self) -> i64 {
        self.groups.as_const().map_or(4, |groups| groups.clamp(1, 64))
    }

    pub fn gemv_layout(&self, hardware: &Hardware, c: &GemvConfig) -> GemvLayout {
        let (q, units, n) = self.streamed().expect("only weights that can be streamed have such a config");
        let (slices, absorbed) =
            (div_ceil(units, TURN_UNITS * c.unroll_k), q.absorbed_bytes.filter(|_| c.block_m == 1));
        let chunks = self.k.div_floor(CHUNK_BYTES / self.element_bytes()).as_const();
        let is_staged = |chunks: &i64| {
            c.block_m <= 2 && absorbed.is_none() && c.block_m * chunks * CHUNK_BYTES <= MOST_STAGED_BYTES
        };
        let staged_chunks = chunks.filter(is_staged).unwrap_or(0);
        let threads = c.waves * hardware.wave_size;
        let sums = c.block_m * (4 * slices * c.block_n + 8 * units * q.runs());
        let lds_bytes = sums + absorbed.map_or(c.block_m * staged_chunks * CHUNK_BYTES, |row| row + 8 * threads);
        GemvLayout { threads, n, units, slices, runs: q.runs(), staged_chunks, lds_bytes }
    }

    pub(super) fn default_gemvs(&self, Machine { hardware, rules }: &Machine) -> Vec<(Expr, GemvConfig)> {
        let Some((q, units, n)) = self.streamed() else { return Vec::new() };
        let (all, turns) = (self.usual_groups() * div_ceil(n, TILE_COLUMNS), div_ceil(units, TURN_UNITS));
        let tiles_for = |each: i64| div_ceil(all, hardware.compute_units * each).max(1);
        // A wave that fills its registers has a slice twice as long, and leaves no room for one more workgroup.
        let load = |tiles: i64, unroll_k: i64| {
            div_ceil(div_ceil(all, tiles), hardware.compute_units) * tiles * div_ceil(turns, unroll_k) * unroll_k
        };
        let (usual, more) = (tiles_for(rules.gemv_workgroups), tiles_for(rules.gemv_workgroups + 1));
        let spreads =
            rules.fills_registers && more * div_ceil(turns, 4) <= MOST_SLICES && 8 * load(more, 4) < 7 * load(usual, 8);
        let config = |block_m: i64| {
            let is_light = block_m == 1 && q.runs() == 1 && q.fixed_zero;
            // Weights that are looked up cannot be asked for early, so more waves must wait for them together.
            let is_late = rules.fills_registers && block_m == 1 && q.runs() == 1 && !self.b_constant;
            let (tiles, together) = if is_late || (is_light && spreads) { (more, 3) } else { (usual, 2) };
            let crowds = hardware.overlapping_launches && together == 2 && all >= hardware.compute_units;
            let turns_each = |unroll_k: i64| div_ceil(tiles * div_ceil(turns, unroll_k), USUAL_WAVES) * unroll_k;
            let unroll_k = match tiles * div_ceil(units, 16) {
                // With all their registers in use, workgroups that start early cannot crowd onto a few compute units.
                _ if crowds && is_light && rules.fills_registers => 8,
                // Shorter slices give every wave some work.
                slices if slices < USUAL_WAVES * rules.gemv_slices => 2,
                _ if is_light && turns % 5 == 0 && turns_each(5) < turns_each(4) => 5,
                _ => 4,
            };
            let block_n = TILE_COLUMNS * tiles.min(MOST_SLICES / div_ceil(units, TURN_UNITS * unroll_k));
            GemvConfig {
                block_m,
                block_n,
                unroll_k,
                waves: USUAL_WAVES,
                occupancy: if hardware.needs_register_caps { together } else { 1 },
            }
        };
        let few = (!self.has_matrix_cores(hardware)).then(|| (self.m.less_than(MOST_ROWS + 1), config(4)));
        let pairs = |c: &GemvConfig| {
            let layout = self.gemv_layout(hardware, c);
            rules.pairs_rows
                && self.groups.is(1)
                && self.dtype == DType::F16
                && layout.staged_chunks > 0
                && layout.lds_bytes <= hardware.static_lds
        };
        let pair = Some(config(2)).filter(pairs).map(|c| (self.m.less_than(3), c));
        [(self.m.less_than(2), config(1))].into_iter().chain(pair).chain(few).collect()
    }

    pub(super) fn gemv_candidates(&self, hardware: &Hardware, m: i64) -> Vec<GemvConfig> {
        let Some((_, units, n)) = self.streamed().filter(|_| !self.m.less_than(4 * MOST_ROWS + 1).is(0)) else {
            return Vec::new();
        };
        let all = self.usual_groups() * div_ceil(n, TILE_COLUMNS);
        // Each gives the compute units equal shares.
        let mut tiles: Vec<i64> =
            [1, 2, 3, 4, 6, 8, 12, 16, 32].map(|each| div_ceil(all, each * hardware.compute_units)).into();
        tiles.extend([1, 2, 4].into_iter().filter(|&tiles| tiles <= all));
        tiles.sort_unstable();
        tiles.dedup();
        let rows: &[i64] = if self.m.less_than(2).is(1) { &[1] } else { &[1, 2, 4] };
        let occupancies = 1..=if hardware.needs_register_caps { 4 } else { 1 };
        let configs = iproduct!(rows, tiles, [1, 2, 4, 5, 7, 8], [4, 8, 16], occupancies).map(
            |(&block_m, tiles, unroll_k, waves, occupancy)| GemvConfig {
                block_m,
                block_n: TILE_COLUMNS * tiles,
                unroll_k,
                waves,
                occupancy,
            },
        );
        let is_legal = |c: &GemvConfig| {
            let layout = self.gemv_layout(hardware, c);
            let turns = div_ceil(units, TURN_UNITS);
            // Two slices are in flight, each turn with four words and its scales.
            let registers = 2 * c.unroll_k * (4 + layout.runs) + 24;
            layout.lds_bytes <= hardware.static_lds
                && c.unroll_k <= turns
                && (c.unroll_k % 2 == 0 || turns % c.unroll_k == 0)
                && hardware.occupancy(layout.threads, layout.lds_bytes, registers) >= c.occupancy
        };
        let distance = |c: &GemvConfig| {
            let waves = self.usual_groups() * div_ceil(n, c.block_n) * c.waves;
            let items = c.block_n / TILE_COLUMNS * div_ceil(units, TURN_UNITS * c.unroll_k);
            let idle = (div_ceil(items, c.waves) * c.waves) as f64 / items as f64;
            let resident = if hardware.needs_register_caps { octaves(c.waves * c.occupancy, 16) } else { 0.0 };
            4.0 * octaves(c.block_m, m.clamp(1, 4))
                + octaves(waves, 20 * hardware.compute_units)
                + 0.5 * octaves(c.unroll_k, 6)
                + 3.0 * idle
                + resident
        };
        ranked(configs.filter(is_legal), distance)
    }
}
