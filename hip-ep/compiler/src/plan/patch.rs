//! Convolutions that keep a patch of their input in LDS, and so fetch each pixel once and not once for each tap.

use std::ops::Not;

use hip_ep_ir::Expr;
use hip_ep_program::Hardware;
use itertools::iproduct;
use serde::{Deserialize, Serialize};

use super::gemm::{Gemm, Lds, USUAL_GROUP_M};
use super::tile::{CHUNK_BYTES, Epilogue};
use super::{Machine, div_ceil, octaves, power_of_two, powers, ranked};

/// The rows of a product are the pixels of images, and its depth is the channels of each tap in turn.
#[derive(Clone)]
pub struct Sliding {
    /// The number of images, and their height and width in windows.
    pub pixels: [Expr; 3],
    pub taps: [i64; 2],
    pub stride: i64,
    pub channels: i64,
    /// Whether the channels lie in several tensors.
    pub is_joined: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct PatchConfig {
    /// Pixels, in lines as long as a block of the matrix cores.
    pub block_m: i64,
    pub block_n: i64,
    /// The channels of a step.
    pub block_k: i64,
    pub waves_m: i64,
    pub waves_n: i64,
    /// The steps that LDS holds at once.
    pub stages: i64,
    /// The workgroups whose registers must fit a compute unit.
    pub occupancy: i64,
    /// Whether the epilogue takes its sums straight from the accumulators, and not through LDS.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub direct: bool,
}

#[derive(Clone, Copy, Serialize)]
pub struct PitchedTile {
    rows: i64,
    chunks: i64,
    /// In bytes.
    pitch: i64,
    threads: i64,
    run: i64,
}

/// What follows from a config, for the planner and the kernel alike.
#[derive(Serialize)]
pub struct PatchLayout {
    pub threads: i64,
    patch_width: i64,
    taps_y: i64,
    taps_x: i64,
    stride: i64,
    waves_k: i64,
    lag: i64,
    group_m: i64,
    backwards: bool,
    a: PitchedTile,
    b: PitchedTile,
    epilogue: Epilogue,
    pub lds: Lds,
}

impl Gemm {
    pub fn patch_layout(&self, hardware: &Hardware, c: &PatchConfig) -> PatchLayout {
        let &Sliding { taps: [taps_y, taps_x], stride, .. } = self.sliding.as_ref().expect("it is a convolution");
        let (threads, block) = (c.waves_m * c.waves_n * hardware.wave_size, hardware.matrix.block);
        let (patch_width, chunks) = ((block - 1) * stride + taps_x, c.block_k * self.element_bytes() / CHUNK_BYTES);
        let tile = |rows, chunks: i64| PitchedTile { rows, chunks, pitch: (chunks | 1) * CHUNK_BYTES, threads, run: 0 };
        let a = tile(((c.block_m / block - 1) * stride + taps_y) * patch_width, chunks);
        let b = PitchedTile { run: self.run(c.direct), ..tile(c.block_n, div_ceil(taps_y * taps_x * chunks, 2) * 2) };
        let epilogue = Epilogue::new([c.block_m, c.block_n], block * c.waves_m, threads, self.vector);
        let epilogue = Epilogue { batch: epilogue.largest_batch(self.usual_batch(hardware).min(2)), ..epilogue };
        let (b_offset, stage_bytes) = (a.rows * a.pitch, a.rows * a.pitch + b.rows * b.pitch);
        let bytes = (c.stages.min(self.patch_steps(c)) * stage_bytes).max(if c.direct { 0 } else { epilogue.bytes(4) });
        let (lds, group_m) = (Lds { b_offset, stage_bytes, bytes }, USUAL_GROUP_M);
        PatchLayout {
            threads,
            patch_width,
            taps_y,
            taps_x,
            stride,
            waves_k: 1,
            lag: 0,
            group_m,
            backwards: false,
            a,
            b,
            epilogue,
            lds,
        }
    }

    pub fn patch_steps(&self, c: &PatchConfig) -> i64 {
        self.sliding.as_ref().map_or(0, |sliding| sliding.channels / c.block_k)
    }

    pub fn patch_workgroups(&self, hardware: &Hardware, c: &PatchConfig) -> Expr {
        let ([images, height, width], block) =
            (&self.sliding.as_ref().expect("it is a convolution").pixels, hardware.matrix.block);
        &self.groups * images * height.div_ceil(c.block_m / block) * width.div_ceil(block) * self.n.div_ceil(c.block_n)
    }

    /// With few columns, a tile's time is that of fetching its rows.
    pub(super) fn default_patch(&self, Machine { hardware, rules }: &Machine) -> Option<(Expr, PatchConfig)> {
        // A tile's loads also cost more if they must choose their tensor, or if they pass the first cache by
        // and each tap has only one chunk.
        let &Sliding { channels, is_joined, .. } = self.sliding.as_ref()?;
        let is_costly = is_joined || (hardware.async_copies && channels * self.element_bytes() == CHUNK_BYTES);
        let n = self.n.as_const().filter(|&n| n <= rules.patch_columns * if is_costly { 2 } else { 1 })?;
        let sizes = [self.groups.as_const()?, self.m.as_const().unwrap_or(1 << 16), n];
        let mut candidates = self.patch_candidates(hardware, &sizes).into_iter();
        let c = candidates.find(|c| rules.direct_patches || !c.direct)?;
        let count = self.patch_workgroups(hardware, &c);
        let is_filled = (&self.groups * &self.m * (div_ceil(n, c.block_n) * 3)).at_least(&count * (2 * c.block_m));
        Some((is_filled.and(count.at_least(hardware.compute_units)), c))
    }

    pub(super) fn patch_candidates(&self, hardware: &Hardware, sizes: &[i64]) -> Vec<PatchConfig> {
        let (Some(sliding), Some(n)) = (self.sliding.as_ref(), self.n.as_const()) else { return Vec::new() };
        let (block, chunk) = (hardware.matrix.block, CHUNK_BYTES / self.element_bytes());
        let depths = [1, 2, 3, 4, 8].map(|chunks| chunks * chunk).into_iter().filter(|k| sliding.channels % k == 0);
        let stages = if hardware.async_copies { [2, 3] } else { [1, 2] };
        let shapes = iproduct!(powers(64, 512), powers(block, power_of_two(n).clamp(block, 128)), depths, stages);
        let configs =
            iproduct!(shapes, [2, 4, 8], [1, 2], [true, false]).filter_map(|(shape, waves_m, waves_n, direct)| {
                let (block_m, block_n, block_k, stages) = shape;
                let c = PatchConfig { block_m, block_n, block_k, waves_m, waves_n, stages, occupancy: 1, direct };
                let (lines, columns) = (block_m / block / waves_m, block_n / block / waves_n);
                let is_legal = (2..=8).contains(&lines) && (1..=4).contains(&columns) && lines * columns <= 16;
                let is_legal = is_legal && (!direct || self.can_finish_directly(hardware, block_n / waves_n));
                let layout =
                    (is_legal && (4..=8).contains(&(waves_m * waves_n))).then(|| self.patch_layout(hardware, &c))?;
                let turns: i64 = [layout.a, layout.b].iter().map(|it| div_ceil(it.rows * it.chunks, it.threads)).sum();
                let fragments = (lines - 1) * sliding.stride + sliding.taps[0] + 2;
                let held = if hardware.async_copies { 2 * turns + 4 * fragments } else { 5 * turns + 8 * fragments };
                let registers = 8 * lines * columns + held + 24;
                let most = hardware.occupancy(layout.threads, layout.lds.bytes, registers);
                let fits = most > 0 && registers <= hardware.registers_per_thread;
                let occupancy = if hardware.needs_register_caps { most.min(512 / layout.threads) } else { 1 };
                (fits && stages <= self.patch_steps(&c) + stages_beyond(hardware))
                    .then_some((PatchConfig { occupancy, ..c }, most))
            });
        let distance = |(c, most): &(PatchConfig, i64)| {
            let workgroups = sizes[0].saturating_mul(div_ceil(sizes[1], c.block_m) * div_ceil(n, c.block_n));
            let waves = c.waves_m * c.waves_n;
            2.0 * octaves(workgroups.clamp(1, 3 * hardware.compute_units / 2), 3 * hardware.compute_units / 2)
                + 2.0 * octaves(c.block_n, power_of_two(n).clamp(block, 64))
                + octaves(c.block_m, 256)
                + 0.5 * octaves(c.block_k, 4 * chunk)
                + 0.5 * octaves(c.block_m * c.block_n / waves, if hardware.async_copies { 2048 } else { 1024 })
                + octaves((most * waves).min(8), 8)
                + 0.3 * (c.stages - stages[0]) as f64
                + 0.1 * c.waves_n as f64
        };
        ranked(configs, distance).into_iter().map(|(config, _)| config).collect()
    }
}

/// An asynchronous copy needs a vacant stage even if it is never used.
fn stages_beyond(hardware: &Hardware) -> i64 {
    i64::from(hardware.async_copies)
}
