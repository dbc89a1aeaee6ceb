//! With fixed sizes, the tile with which the busiest compute units finish first, and about how long they take.

use hip_ep_ir::{DType, Expr};
use hip_ep_program::Hardware;

use super::gemm::{Fetch, Gemm};
use super::gemm_space::MOST_ACCUMULATORS;
use super::rules::{Ratings, Row};
use super::{Machine, div_ceil};

/// The depth that takes as long as starting and finishing a tile does, where another tile's steps hide some of it and
/// where none do. It is in halves on matrix cores.
const SHARED_ENDS: f64 = 190.0;
const LONE_ENDS: f64 = 270.0;

impl Gemm {
    /// The tile and its microseconds.
    pub(super) fn balanced_tile(&self, Machine { hardware, rules }: &Machine) -> Option<(Row, f64)> {
        let Ratings { per_microsecond, tiles } = match self.dtype {
            _ if self.quantized.is_some() && hardware.async_copies => return None,
            dtype if dtype.is_half() => &rules.halves,
            dtype if dtype.is_byte() => &rules.bytes,
            DType::F32 if self.quantized.is_none() => &rules.floats,
            _ => return None,
        };
        let [groups, m, n] = [&self.groups, &self.m, &self.n].map(Expr::as_const);
        let (groups, m, n) = (groups? as f64, m?, n?);
        let time = |&(rating, row): &(i64, Row)| {
            let tiles = groups * div_ceil(m, row.block[0]) as f64 * div_ceil(n, row.block[1]) as f64;
            let block_k = row.row_bytes / self.element_bytes();
            let depth = self.k.as_const().map(|k| (div_ceil(k.max(1), block_k) * block_k) as f64);
            let work = match hardware.async_copies {
                true => self.pipelined_work(hardware, &row, tiles, depth.unwrap_or(1024.0) * rating as f64 / 100.0),
                false => depth.unwrap_or(1.0) * self.staged_work(hardware, &row, tiles, [m, n], rating as f64 / 100.0),
            };
            (row, work * (row.block[0] * row.block[1]) as f64 / per_microsecond)
        };
        tiles
            .iter()
            .filter(|(_, row)| self.has_registers_for(hardware, row))
            .map(time)
            .min_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// With the most accumulators, no register is left for computing an operand or for a long epilogue.
    fn has_registers_for(&self, hardware: &Hardware, row: &Row) -> bool {
        let accumulators = row.block[0] * row.block[1] / (row.waves.iter().product::<i64>() * hardware.wave_size);
        let are_all = |wanted: fn(Fetch) -> bool| wanted(self.a.fetch) && wanted(self.b.fetch);
        match hardware.async_copies {
            true => accumulators <= 64 || are_all(|fetch| fetch != Fetch::Computed),
            false => {
                accumulators < MOST_ACCUMULATORS
                    || (are_all(|fetch| fetch == Fetch::Direct) && self.epilogue.values <= 8)
            }
        }
    }

    /// The multiplications for each result of a tile, over all the tiles of the busiest unit, where loads are far ahead.
    fn pipelined_work(&self, hardware: &Hardware, row: &Row, tiles: f64, depth: f64) -> f64 {
        let each = (tiles / hardware.compute_units as f64).ceil().max(1.0);
        let together = row.occupancy.max(1) as f64;
        // A tile that was rated in company waits more when it has none.
        let waiting = if each < together { 1.3 } else { 1.0 };
        let ends = if each.min(together) > 1.0 { SHARED_ENDS } else { LONE_ENDS };
        // However small, a tile waits for its first load and its last store.
        let small = (4096.0 / (row.block[0] * row.block[1]) as f64).max(1.0);
        let pace = if self.has_matrix_cores(hardware) { 2.0 / self.element_bytes() as f64 } else { 0.125 };
        each * (depth * waiting + small * ends * pace)
    }

    /// The same for each unit of depth, where loads wait in registers and two compute units share their tiles.
    fn staged_work(&self, hardware: &Hardware, row: &Row, tiles: f64, [m, n]: [i64; 2], rating: f64) -> f64 {
        let each = (2.0 * tiles / hardware.compute_units as f64).ceil().max(1.0);
        let streams = hardware.chip.filter(|_| self.has_matrix_cores(hardware)).is_some_and(|chip| {
            let peak = hardware.matrix.flops_per_cycle * i64::from(chip.compute_units * chip.megahertz) / 1000;
            m as f64 * n as f64 * f64::from(chip.dram_rate) < (m + n) as f64 * peak as f64
        });
        // Each tile expands its weights anew, and a SIMD with few waves waits for their loads.
        let expansion = if self.quantized.is_some() { 13.0 / row.block[0] as f64 } else { 0.0 };
        // A product that waits for memory does best to ask for whole cache lines.
        let half_lines = if streams && self.quantized.is_none() && row.row_bytes < 128 { 0.08 } else { 0.0 };
        let per_simd = each * row.waves.iter().product::<i64>() as f64 / 4.0;
        each / 2.0 * (rating + expansion + half_lines) * (1.0 + 0.8 / per_simd.powi(2))
    }
}
