//! Every legal tile of a product, and a rough model of time that says which to try first.

use hip_ep_ir::Expr;
use hip_ep_program::Hardware;
use itertools::{Itertools, iproduct};
use rustc_hash::FxHashMap;

use super::gemm::{Fetch, Gemm, GemmConfig, TileConfig, TileLayout, USUAL_GROUP_M};
use super::rules::Row;
use super::{div_ceil, power_of_two, powers, ranked};

const BLOCKS_M: [i64; 5] = [16, 32, 64, 128, 256];
const BLOCKS_N: [i64; 9] = [16, 32, 48, 64, 96, 128, 160, 192, 256];
const ROW_BYTES: [i64; 4] = [64, 128, 256, 512];
/// The depth that a wave takes from LDS at once.
const FRAGMENT_BYTES: i64 = 32;
const STAGES: [i64; 7] = [2, 3, 4, 5, 6, 8, 12];
pub(super) const MOST_ACCUMULATORS: i64 = 128;
/// What a thread needs beside its accumulators and the chunks on their way.
const OTHER_REGISTERS: i64 = 40;
/// So few rows of the operand and the result stay in the last cache, in whatever order they are visited.
const CACHED_BYTES: i64 = 8 << 20;
/// Cycles from asking for a tile to having it, and those of a step and a pass that does nothing.
const LOAD_LATENCY: f64 = 700.0;
const BARRIER_LATENCY: f64 = 60.0;
const LDS_BYTES_PER_CYCLE: f64 = 128.0;

impl Gemm {
    /// The likeliest config of each shape of tile comes before the second of any.
    pub(super) fn tile_candidates(&self, hardware: &Hardware, sizes: &[i64]) -> Vec<GemmConfig> {
        let cycles = |(warpgroups, c): &(bool, TileConfig)| self.cycles(hardware, *warpgroups, c, sizes);
        let configs = self.tiles(hardware).flat_map(|row| self.configs(hardware, row));
        let mut earlier = FxHashMap::default();
        let spread = ranked(configs, cycles).into_iter().map(|config @ (warpgroups, c)| {
            let alike: &mut f64 = earlier.entry((warpgroups, c.block_m, c.block_n)).or_default();
            *alike += 1.0;
            (cycles(&config) * alike.sqrt(), self.on_engine(hardware, warpgroups, c))
        });
        ranked(spread, |(cost, _)| *cost).into_iter().map(|(_, config)| config).collect()
    }

    pub(super) fn tiles(&self, hardware: &Hardware) -> impl Iterator<Item = Row> {
        let (matrix, block) = (self.has_matrix_cores(hardware), hardware.matrix.block);
        // Half of a tile beyond a fixed size is the most that may go to waste.
        let suits = |size: &Expr, side: i64, least: i64| {
            size.as_const().is_none_or(|size| side <= power_of_two(size).max(least))
        };
        let shapes = iproduct!(BLOCKS_M, BLOCKS_N, ROW_BYTES).filter(move |&(m, n, row_bytes)| {
            suits(&self.m, m, 16)
                && suits(&self.n, n, 32)
                && suits(&(&self.k * self.element_bytes()), row_bytes, 128)
                && m.max(n) <= 8 * m.min(n)
                // Only a tile too small to hide its barriers gains by the longest steps.
                && (row_bytes <= 256 || (matrix && self.quantized.is_none() && m * n <= 2048))
        });
        let splits = move |(m, n, row_bytes): (i64, i64, i64)| {
            let is_legal = move |&(waves @ [waves_m, waves_n, waves_k], warpgroups): &([i64; 3], bool)| {
                let (count, wave_tile) = (waves.iter().product::<i64>(), [m / waves_m, n / waves_n]);
                match (matrix, warpgroups) {
                    (false, _) => !warpgroups && waves == [256 / hardware.wave_size, 1, 1] && n % 32 == 0,
                    (true, true) => {
                        hardware.matrix.warpgroups
                            && self.dtype.is_half()
                            && row_bytes == 128
                            && n >= 64
                            && waves_m % 4 == 0
                            && count == waves_m
                            && m % (block * waves_m) == 0
                    }
                    (true, false) => {
                        (if m * n <= 1024 { 2 } else { 4 }..=8).contains(&count)
                            && m % (block * waves_m) == 0
                            && n % (block * waves_n) == 0
                            && row_bytes % (FRAGMENT_BYTES * waves_k) == 0
                            && wave_tile[0].max(wave_tile[1]) <= 3 * wave_tile[0].min(wave_tile[1])
                            // Waves share the depth only where the tile is too small to share.
                            && (waves_k == 1 || wave_tile[0] * wave_tile[1] <= 1536)
                    }
                }
            };
            let waves = iproduct!(powers(1, 16), powers(1, 8), powers(1, 8)).map(<[i64; 3]>::from);
            iproduct!(waves, [false, true]).filter(is_legal).map(move |(waves, warpgroups)| Row {
                block: [m, n],
                row_bytes,
                waves,
                stages: 2,
                warpgroups,
                lag: 0,
                general: false,
                occupancy: 0,
                direct: false,
            })
        };
        // A chunk that waits in registers can be only one step ahead, and needs no stage of its own.
        let stages: &[i64] = if hardware.async_copies { &STAGES } else { &[2, 1] };
        shapes.flat_map(splits).flat_map(move |row| {
            let steps = self.k.div_ceil(row.row_bytes / self.element_bytes()).as_const().unwrap_or(i64::MAX);
            let can_be_direct = row.waves[2] == 1 && self.can_finish_directly(hardware, row.block[1] / row.waves[1]);
            let depths = iproduct!(stages, 0..=i64::from(row.warpgroups), [false, true]);
            depths
                .filter(move |&(&stages, lag, _)| stages == 1 || (1..=steps).contains(&(stages - 1 - lag)))
                .filter(move |&(.., direct)| can_be_direct || !direct)
                .map(move |(&stages, lag, direct)| Row { stages, lag, direct, ..row })
        })
    }

    /// The configs of one tile, the usual one first, each with whether it uses warpgroups. There are none if it does
    /// not fit the hardware.
    pub(super) fn configs(&self, hardware: &Hardware, row: Row) -> Vec<(bool, TileConfig)> {
        let usual = self.fit(hardware, &row);
        let layout = self.layout(hardware, &usual);
        let registers = self.registers(hardware, &usual, &layout);
        let most = hardware.occupancy(layout.threads, layout.lds.bytes, registers);
        let accumulators = self.accumulators(&usual, &layout);
        if !(layout.a.is_even() && layout.b.is_even())
            || most == 0
            || accumulators > MOST_ACCUMULATORS
            || registers > hardware.registers_per_thread
        {
            return Vec::new();
        }
        let usual = TileConfig { occupancy: usual.occupancy.min(most), ..usual };
        let batches = match self.epilogue.loads {
            0 => powers(1, 1),
            _ if usual.direct => powers(self.usual_batch(hardware), 4 * self.usual_batch(hardware)),
            _ => powers(1, 8),
        };
        let batches = batches.map(|most| layout.epilogue.largest_batch(most));
        let batches: Vec<i64> = batches.dedup().collect();
        let occupancies = (1..=if hardware.needs_register_caps { most.min(6) } else { 1 }).filter(|&count| count != 5);
        let has_bands = |size: &Expr, side: i64, least: i64| size.as_const().is_none_or(|size| size > least * side);
        let bands = has_bands(&self.m, usual.block_m, USUAL_GROUP_M) && has_bands(&self.n, usual.block_n, 1);
        let groups = [USUAL_GROUP_M, 1, 32].into_iter().take(if bands { 3 } else { 1 });
        let bytes = &self.groups * &self.m * (&self.k + &self.n) * self.element_bytes();
        let reversed = (!bytes.never_exceeds(&CACHED_BYTES.into())).then_some((USUAL_GROUP_M, true));
        let orders = groups.map(|group_m| (group_m, false)).chain(reversed);
        let others = iproduct!(batches, occupancies, orders).map(|(epilogue_batch, occupancy, (group_m, reversed))| {
            TileConfig { epilogue_batch, occupancy, group_m, reversed, ..usual }
        });
        [usual].into_iter().chain(others.filter(|other| *other != usual)).map(|c| (row.warpgroups, c)).collect()
    }

    fn accumulators(&self, c: &TileConfig, layout: &TileLayout) -> i64 {
        c.block_m * c.block_n * c.waves_k / layout.threads * (self.element_bytes() / 4).max(1)
    }

    /// An estimate of what each thread needs.
    fn registers(&self, hardware: &Hardware, c: &TileConfig, layout: &TileLayout) -> i64 {
        let waits = |fetch: Fetch| !hardware.async_copies || fetch == Fetch::Computed;
        let chunks = [(self.a, layout.a), (self.b, layout.b)]
            .map(|(operand, tile)| i64::from(waits(operand.fetch)) * tile.turns());
        self.accumulators(c, layout) + 4 * (chunks[0] + chunks[1]) + OTHER_REGISTERS
    }

    /// The cycles of the busiest compute unit. It only has to put good configs near the front.
    fn cycles(&self, hardware: &Hardware, warpgroups: bool, c: &TileConfig, sizes: &[i64]) -> f64 {
        let (&[groups, m, n, k], layout) = (sizes, self.layout(hardware, c)) else { return f64::INFINITY };
        let tiles = groups as f64 * div_ceil(m, c.block_m) as f64 * div_ceil(n, c.block_n) as f64;
        let each = (tiles / hardware.compute_units as f64).ceil().max(1.0);
        let registers = self.registers(hardware, c, &layout) + 24;
        let together = each.min(hardware.occupancy(layout.threads, layout.lds.bytes, registers).max(1) as f64);

        let (rate, lds_rows) = match self.has_matrix_cores(hardware) {
            true if warpgroups => (hardware.matrix.flops_per_cycle, c.block_m + c.block_n * c.block_m / 64),
            true => {
                let rate = hardware.matrix.flops_per_cycle * if hardware.matrix.warpgroups { 5 } else { 8 } / 8;
                (rate, c.block_m * c.waves_n + c.block_n * c.waves_m)
            }
            false => (256, (c.block_m + c.block_n) * 8),
        };
        let products = (2 * c.block_m * c.block_n * c.block_k) as f64 / rate as f64;
        let lds = (lds_rows * layout.a.row_bytes + layout.lds.stage_bytes) as f64 / LDS_BYTES_PER_CYCLE;
        let loads = layout.lds.stage_bytes as f64 / hardware.cache_bytes_per_cycle as f64;
        let busy = products.max(lds).max(loads) + 0.2 * (products + lds + loads);
        let overlap = if c.lag > 0 { 0.0 } else { BARRIER_LATENCY };
        let step = (busy * together).max(busy + overlap).max(LOAD_LATENCY / (c.stages - 1 - c.lag).max(1) as f64);

        let epilogue = &layout.epilogue;
        let items = (c.block_m * c.block_n / epilogue.vector) as f64 / layout.threads as f64;
        let waits =
            if self.epilogue.loads > 0 { (items / epilogue.batch as f64).ceil() * LOAD_LATENCY / 2.0 } else { 0.0 };
        let arithmetic = (c.block_m * c.block_n) as f64 * (self.epilogue.values + 4) as f64 / 128.0;
        let barriers = if c.direct { 0.0 } else { epilogue.passes as f64 * 2.0 * BARRIER_LATENCY };
        let ending = barriers + waits + arithmetic * together;
        let unusual = if c.group_m == USUAL_GROUP_M && !c.reversed { 1.0 } else { 1.02 };
        each / together * (LOAD_LATENCY + div_ceil(k, c.block_k) as f64 * step + ending) * unusual
    }
}
