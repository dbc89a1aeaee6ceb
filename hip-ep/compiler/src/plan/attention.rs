//! Softmax attention that never stores its scores.

use hip_ep_ir::{DType, Expr};
use hip_ep_program::Hardware;
use itertools::iproduct;
use serde::{Deserialize, Serialize};

use super::tile::{Epilogue, Tile};
use super::{Machine, Problem, Work, octaves, power_of_two, powers, ranked};

/// The queries that a workgroup takes by default.
pub const USUAL_BLOCK_M: i64 = 64;
/// A default takes less LDS than this, even where there is more.
const USUAL_LDS: i64 = 96 << 10;
/// Wider outputs pass through LDS in two halves.
const WIDEST_PASS: i64 = 128;
/// The registers that a thread's outputs and the next tile may take together.
const MOST_HELD: i64 = 128;

#[derive(Clone)]
pub struct Attention {
    pub dtype: DType,
    pub groups: Expr,
    /// The parts that the keys are dealt out to.
    pub splits: Expr,
    pub queries: Expr,
    pub keys: Expr,
    pub head_dim: i64,
    pub value_dim: i64,
    /// Whether queries differ in the keys that they see.
    pub ranged: bool,
    pub biased: bool,
    /// The neighbouring keys whose bias can be loaded at once.
    pub bias_vector: i64,
    /// The most neighbouring columns that the epilogue can take at once.
    pub vector: i64,
    pub epilogue: Work,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct AttentionConfig {
    /// Queries, and those of each wave.
    pub block_m: i64,
    #[serde(default = "one_block")]
    pub wave_m: i64,
    /// The waves that have the same queries, and divide the output's columns.
    #[serde(default = "one_wave")]
    pub waves_n: i64,
    /// Keys.
    pub block_n: i64,
    /// The tiles of keys and values that LDS holds at once.
    pub stages: i64,
    /// The workgroups whose registers must fit a compute unit.
    pub occupancy: i64,
}

fn one_wave() -> i64 {
    1
}

fn one_block() -> i64 {
    16
}

/// What follows from a config, for the planner and the kernel alike.
#[derive(Serialize)]
pub struct AttentionLayout {
    pub threads: i64,
    /// Whether the next tile is asked for before this one is used.
    pub prefetches: bool,
    pub q: Tile,
    pub k: Tile,
    pub v: Tile,
    pub epilogue: Epilogue,
    pub lds: Lds,
}

/// The queries come first. Each stage then holds a tile of keys and one of values. The epilogue takes their place.
#[derive(Serialize)]
pub struct Lds {
    pub stages_offset: i64,
    pub v_offset: i64,
    pub stage_bytes: i64,
    pub bytes: i64,
}

/// A head's size in a tile.
pub fn padded(size: i64) -> i64 {
    power_of_two(size.max(32))
}

impl Attention {
    pub fn layout(&self, hardware: &Hardware, c: &AttentionConfig) -> AttentionLayout {
        let (waves, width) = (c.block_m / c.wave_m, padded(self.value_dim));
        let threads = waves * c.waves_n * hardware.wave_size;
        let tile = |rows, size| Tile { rows, row_bytes: 2 * padded(size), threads, across: false, run: 0 };
        let (q, k) = (tile(c.block_m, self.head_dim), tile(c.block_n, self.head_dim));
        // Values that cannot be transposed as they are read are transposed as they are written.
        let v = Tile { across: !hardware.transposing_lds_reads, ..tile(c.block_n, self.value_dim) };
        let pass_rows = if width > WIDEST_PASS && waves > 1 { c.block_m / 2 } else { c.block_m };
        let (epilogue, stage_bytes) =
            (|rows| Epilogue::new([c.block_m, width], rows, threads, self.vector), k.bytes() + v.bytes());
        let loop_bytes = q.bytes() + c.stages * stage_bytes;
        // Where only other workgroups can hide a load, more passes are better than more LDS.
        let fits = |&rows: &i64| hardware.async_copies || epilogue(rows).bytes(4) <= loop_bytes;
        let epilogue = epilogue(powers(c.wave_m, pass_rows).filter(fits).last().unwrap_or(c.wave_m));
        let bytes = loop_bytes.max(epilogue.bytes(4));
        AttentionLayout {
            threads,
            prefetches: c.stages > 1
                || !hardware.async_copies
                    && 4 * (k.turns() + v.turns()) + width / c.waves_n * c.wave_m / 32 <= MOST_HELD,
            q,
            k,
            v,
            epilogue,
            lds: Lds { stages_offset: q.bytes(), v_offset: k.bytes(), stage_bytes, bytes },
        }
    }

    pub fn workgroups(&self, c: &AttentionConfig) -> Expr {
        &self.groups * &self.splits * self.queries.div_ceil(c.block_m)
    }

    fn is_narrow(&self) -> bool {
        self.head_dim.max(self.value_dim) <= 64
    }

    /// One block of queries waits for memory alone, which many workgroups with little LDS hide best.
    fn decoding(&self, hardware: &Hardware) -> Option<(Expr, AttentionConfig)> {
        let (block, [keys, values]) = (hardware.matrix.block, [self.head_dim, self.value_dim].map(padded));
        let (is_few, narrower) = (self.queries.less_than(block + 1), keys.min(values));
        let (waves_n, block_n) = ((narrower / 32).min(4), if self.is_narrow() { 32 } else { 16 });
        let config = AttentionConfig { block_m: block, wave_m: block, waves_n, block_n, stages: 1, occupancy: 1 };
        // Without a cache, few queries are too rare to be worth one more kernel.
        ((is_few.is(1) || !self.splits.is(1)) && keys.max(values) <= 2 * narrower).then_some((is_few, config))
    }
}

impl Problem for Attention {
    type Config = AttentionConfig;
    const FAMILY: &str = "attention";

    fn sizes(&self) -> Vec<(&'static str, Expr)> {
        let sizes =
            [("groups", &self.groups), ("splits", &self.splits), ("queries", &self.queries), ("keys", &self.keys)];
        sizes.map(|(name, size)| (name, size.clone())).into()
    }

    fn details(&self) -> Vec<String> {
        let flags = [(self.ranged, "ranged"), (self.biased, "biased")]
            .map(|(holds, word)| if holds { word } else { "" }.to_owned());
        let head = format!("{} head_dim={} value_dim={}", self.dtype, self.head_dim, self.value_dim);
        [head].into_iter().chain(flags).chain([format!("vector={}", self.vector), self.epilogue.word()]).collect()
    }

    fn defaults(&self, Machine { hardware, .. }: &Machine) -> Vec<(Expr, AttentionConfig)> {
        // Narrow heads leave room in LDS for a third workgroup.
        let occupancy = if hardware.needs_register_caps && self.is_narrow() { 3 } else { 1 };
        let config = |block_n, stages| AttentionConfig {
            block_m: USUAL_BLOCK_M,
            wave_m: hardware.matrix.block,
            waves_n: 1,
            block_n,
            stages,
            occupancy,
        };
        if !hardware.async_copies {
            // The next tile waits in registers, and the LDS that a second stage would take holds more workgroups.
            let usual = config(if self.is_narrow() { 64 } else { 32 }, 1);
            // Wider outputs would leave no registers for it.
            let usual = AttentionConfig { waves_n: (padded(self.value_dim) / WIDEST_PASS).max(1), ..usual };
            return self.decoding(hardware).into_iter().chain([(1.into(), usual)]).collect();
        }
        let fits = |c: &AttentionConfig| {
            let Lds { stages_offset, stage_bytes, .. } = self.layout(hardware, c).lds;
            stages_offset + c.stages * stage_bytes < hardware.lds_per_workgroup.min(USUAL_LDS)
        };
        let usual = [config(64, 2), config(32, 2)].into_iter().find(fits).unwrap_or(config(32, 1));
        // Twice the queries halve what is read of the keys, from the cache and from LDS.
        let wide = AttentionConfig { block_m: 2 * usual.block_m, wave_m: 2 * usual.wave_m, ..usual };
        let is_plenty = self.workgroups(&wide).at_least(hardware.compute_units * 5 / 2).and(self.queries.at_least(512));
        vec![(if occupancy > 1 && is_plenty.is(1) { 1 } else { 0 }.into(), wide), (1.into(), usual)]
    }

    fn candidates(&self, hardware: &Hardware, sizes: &[i64]) -> Vec<AttentionConfig> {
        let most = |size: &Expr, least: i64| size.as_const().map_or(128, |size| power_of_two(size).clamp(least, 128));
        let occupancies = [1, 2, 3, 4, 6].into_iter().filter(|&count| count == 1 || hardware.needs_register_caps);
        let configs = iproduct!(
            powers(16, most(&self.queries, USUAL_BLOCK_M)),
            [16, 32],
            powers(1, (padded(self.value_dim) / 32).min(4)),
            powers(if hardware.async_copies { 32 } else { 16 }, most(&self.keys, 32)),
            [2, 1],
            occupancies
        )
        .filter(|(block_m, wave_m, waves_n, ..)| block_m >= wave_m && block_m / wave_m * waves_n <= 8)
        .map(|(block_m, wave_m, waves_n, block_n, stages, occupancy)| AttentionConfig {
            block_m,
            wave_m,
            waves_n,
            block_n,
            stages,
            occupancy,
        });
        let is_legal = |c: &AttentionConfig| {
            let AttentionLayout { threads, q, k, v, lds, .. } = self.layout(hardware, c);
            let waiting = if hardware.async_copies { 0 } else { 4 * (k.turns() + v.turns()) };
            let registers = (self.value_dim / c.waves_n + c.block_n) * c.wave_m / 32 + waiting + 32;
            [q, k, v].iter().all(Tile::is_even)
                && (!v.across || threads % v.rows == 0)
                && registers <= hardware.registers_per_thread
                && hardware.occupancy(threads, lds.bytes, registers) >= c.occupancy
        };
        let distance = |c: &AttentionConfig| {
            let workgroups = (sizes[0] * sizes[1]).saturating_mul(super::div_ceil(sizes[2], c.block_m));
            let starved = octaves(workgroups.clamp(1, 2 * hardware.compute_units), 2 * hardware.compute_units);
            starved
                + 0.5 * octaves(c.block_m / c.wave_m * c.waves_n, 4)
                + if sizes[2] > c.block_m { octaves(c.waves_n, 1) } else { 0.0 }
                + 0.5 * octaves(c.block_n, 64)
                + 0.3 * octaves(c.occupancy * c.stages, 4)
        };
        ranked(configs.filter(is_legal), distance)
    }
}
