//! Depthwise convolution. A thread computes a vector of channels for a block of pixels.

use hip_ep_ir::{DType, Expr};
use hip_ep_program::Hardware;
use itertools::iproduct;
use serde::{Deserialize, Serialize};

use super::{Machine, Problem, Work, div_ceil, octaves, powers, ranked, simds};

const MOST_ACCUMULATORS: i64 = 64;
/// A longer window is walked in stretches of half this many taps.
const MOST_UNROLLED_TAPS: i64 = 16;
/// These bound a kernel's length, and so the time to compile it.
const MOST_UNROLLED_PRODUCTS: i64 = 1024;
const MOST_FINISHED_VALUES: i64 = 1024;
/// A thread needs these beside its sums, weights and inputs, and may always have the second number.
const SPARE_REGISTERS: i64 = 48;
const USUAL_REGISTERS: i64 = 160;
const LINE_BYTES: i64 = 128;
/// What stands for a dynamic batch and side, in a small problem and in a large one.
const SMALL: [i64; 2] = [1, 16];
const LARGE: [i64; 2] = [16, 64];

/// Rough costs: the instructions of a thread before its first load, and the cycles that it waits for loads.
const SETUP: i64 = 60;
const LATENCY: f64 = 500.0;

#[derive(Clone)]
pub struct Depthwise {
    pub dtype: DType,
    pub batch: Expr,
    /// Rows and columns.
    pub axes: [Axis; 2],
    pub channels: i64,
    /// The widest that divides the channels.
    pub vector: i64,
    pub prologue: Work,
    pub epilogue: Work,
}

#[derive(Clone)]
pub struct Axis {
    pub outputs: Expr,
    pub taps: i64,
    pub stride: i64,
    pub dilation: i64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct DepthwiseConfig {
    pub vector: i64,
    /// The rows and the columns of a thread's pixels.
    pub block_h: i64,
    pub block_w: i64,
    /// Whether the window's columns are written out, as its rows always are.
    pub unroll_w: bool,
    pub threads: i64,
}

#[derive(Serialize)]
pub struct DepthwiseLayout {
    pub rows: Strip,
    pub columns: Strip,
    /// The neighbouring threads that share a block of pixels.
    pub lanes: i64,
    /// The threads that have work.
    #[serde(skip)]
    pub items: Expr,
}

/// How a thread goes along one axis.
#[derive(Serialize)]
pub struct Strip {
    taps: i64,
    stride: i64,
    dilation: i64,
    block: i64,
    /// The distance between its outputs, and that between their windows in taps.
    gap: i64,
    shift: i64,
    unrolled_taps: i64,
}

impl Axis {
    fn strip(&self, block: i64, unroll: bool) -> Strip {
        let &Self { taps, stride, dilation, .. } = self;
        let (mut common, mut rest) = (stride, dilation);
        while rest > 0 {
            (common, rest) = (rest, common % rest);
        }
        let unrolled_taps = match taps {
            _ if !unroll => 1,
            ..=MOST_UNROLLED_TAPS => taps,
            _ => MOST_UNROLLED_TAPS / 2,
        };
        let gap = if block > 1 { dilation / common } else { 1 };
        Strip { taps, stride, dilation, block, gap, shift: stride / common, unrolled_taps }
    }
}

impl Strip {
    fn tiles(&self, outputs: &Expr) -> Expr {
        outputs.div_ceil(self.block * self.gap) * self.gap
    }

    /// The inputs that a thread loads for the unrolled taps.
    fn reach(&self) -> i64 {
        (self.block - 1) * self.shift + self.unrolled_taps
    }

    fn passes(&self) -> i64 {
        div_ceil(self.taps, self.unrolled_taps)
    }

    /// Whether its outputs' windows leave no input between them unused, and a block is of a size that indices can hold.
    fn is_dense(&self) -> bool {
        self.block == 1 || (self.shift <= self.unrolled_taps && self.gap < 1 << 16)
    }
}

impl Depthwise {
    fn bytes(&self, config: &DepthwiseConfig) -> i64 {
        config.vector * i64::from(self.dtype.bits() / 8)
    }

    pub fn layout(&self, config: &DepthwiseConfig) -> DepthwiseLayout {
        let (rows, columns) =
            (self.axes[0].strip(config.block_h, true), self.axes[1].strip(config.block_w, config.unroll_w));
        let (vectors, line) = (self.channels / config.vector, LINE_BYTES / self.bytes(config));
        let items = &self.batch * rows.tiles(&self.axes[0].outputs) * columns.tiles(&self.axes[1].outputs) * vectors;
        DepthwiseLayout { rows, columns, lanes: if vectors % line == 0 { line } else { vectors }, items }
    }

    /// The workgroups that a compute unit should hold.
    pub fn occupancy(&self, hardware: &Hardware, config: &DepthwiseConfig) -> i64 {
        let DepthwiseLayout { rows, columns, .. } = self.layout(config);
        let weights = rows.unrolled_taps * columns.unrolled_taps.min(config.block_w * columns.shift);
        let values = (config.block_h * config.block_w + weights) * config.vector;
        let column = rows.reach() * div_ceil(self.bytes(config), 4);
        let registers = SPARE_REGISTERS + column + values * i64::from(self.dtype.bits().max(32) / 32);
        // A SIMD's registers go to whole waves.
        let available = hardware.registers_per_compute_unit / (simds(hardware) * hardware.wave_size);
        let waves = (available / registers.max(USUAL_REGISTERS)).max(1);
        hardware.occupancy(config.threads, 0, available / waves).max(1)
    }

    fn fits(&self, config: &DepthwiseConfig, [height, width]: [i64; 2]) -> bool {
        let DepthwiseLayout { rows, columns, .. } = self.layout(config);
        let outputs = config.vector * config.block_h * config.block_w;
        let is_least = config.block_h * config.block_w == 1 && !config.unroll_w;
        // With these, every config adds an output's products in the same order.
        let may_unroll = columns.taps > 1 && rows.passes() == 1;
        is_least
            || (outputs * i64::from(self.dtype.bits().max(32) / 32) <= MOST_ACCUMULATORS
                && outputs * rows.unrolled_taps * columns.unrolled_taps <= MOST_UNROLLED_PRODUCTS
                && outputs * self.epilogue.values as i64 <= MOST_FINISHED_VALUES
                && (may_unroll || !config.unroll_w)
                && (config.block_h <= height && config.block_w <= width)
                && (rows.is_dense() && columns.is_dense()))
    }

    /// Roughly the cycles that the busiest compute unit takes, but for those that memory does.
    fn cost(&self, hardware: &Hardware, config: &DepthwiseConfig, sizes: &[i64]) -> f64 {
        let (DepthwiseLayout { rows, columns, lanes, .. }, vector) = (self.layout(config), config.vector);
        let tiles = |strip: &Strip, outputs: i64| strip.tiles(&outputs.into()).eval(&[]) as f64;
        let items =
            sizes[0] as f64 * tiles(&rows, sizes[1]) * tiles(&columns, sizes[2]) * (self.channels / vector) as f64;
        let workgroups = (items / (config.threads * hardware.compute_units) as f64).ceil();
        let waves = workgroups * (config.threads / hardware.wave_size) as f64;

        let (pixels, passes) = (config.block_h * config.block_w, rows.passes() * columns.passes());
        let (inputs, taps) = (rows.reach() * columns.reach(), rows.unrolled_taps * columns.unrolled_taps);
        let (words, widening) = (div_ceil(self.bytes(config), 4), if self.dtype.is_half() { vector } else { 0 });
        let per_input = 4 + words + widening + vector * (self.prologue.values as i64 - 1).max(0) / 2;
        let pass = inputs * per_input + taps * (1 + widening + pixels * vector);
        let finishing = pixels * (8 + vector * (1 + self.epilogue.values as i64));
        let instructions = (SETUP + passes * pass + finishing) as f64;
        let issuing = instructions * (waves / simds(hardware) as f64).max(1.5);

        // A wave's access costs each line that it touches. With few channels, that depends on how far apart its pixels are.
        let (wave, bytes) = (hardware.wave_size, self.bytes(config));
        let lines = |apart: i64| {
            let pitch = (self.channels / vector * bytes).saturating_mul(apart).min(LINE_BYTES);
            div_ceil((wave * bytes).max(wave / lanes * pitch), LINE_BYTES)
        };
        let finished = pixels * (self.epilogue.loads + self.epilogue.stores) as i64 * lines(config.block_w);
        let fetched =
            inputs * lines(config.block_w * columns.stride) + taps * div_ceil(lanes.min(wave) * bytes, LINE_BYTES);
        // The nearest cache is three times as fast as the next, which gives a workgroup its block of the image once. A
        // rolled loop comes back to a line too late to be sure of finding it.
        let across = (div_ceil(config.threads, lanes) * config.block_w).min(sizes[2].max(1)) as f64;
        let (halo, stride) = ((columns.taps - 1) as f64, columns.stride.min(columns.taps) as f64);
        let visits = (stride + halo / across) * config.block_w as f64 + (passes - 1) as f64 / 4.0;
        let missed = (rows.reach() * wave * bytes) as f64 * visits;
        let touched = ((passes * fetched + finished) * LINE_BYTES) as f64;
        let loading = waves * (touched / 3.0 + missed) / hardware.cache_bytes_per_cycle as f64;

        let resident = self.occupancy(hardware, config) as f64;
        let waiting = LATENCY * (1 + passes) as f64 * (workgroups / resident).max(1.0);
        // A compiler starts all of a pass's loads at once, and may spill what they bring.
        let in_flight = (inputs + taps) * (words + 1) + pixels * vector;
        let risk = if in_flight > hardware.registers_per_thread { 1.5 } else { 1.0 };
        risk * (issuing.hypot(loading) + waiting / 2.0) * (1.0 + 0.02 * octaves(config.threads, 256))
    }
}

impl Problem for Depthwise {
    type Config = DepthwiseConfig;
    const FAMILY: &str = "depthwise";

    fn sizes(&self) -> Vec<(&'static str, Expr)> {
        let [height, width] = self.axes.each_ref().map(|axis| axis.outputs.clone());
        vec![("batch", self.batch.clone()), ("height", height), ("width", width)]
    }

    fn details(&self) -> Vec<String> {
        let pair = |of: fn(&Axis) -> i64| format!("{}x{}", of(&self.axes[0]), of(&self.axes[1]));
        let (taps, stride, dilation) = (pair(|it| it.taps), pair(|it| it.stride), pair(|it| it.dilation));
        let window = format!("channels={} window={taps} stride={stride} dilation={dilation}", self.channels);
        vec![window, format!("{} prologue={}", self.dtype, self.prologue.values), self.epilogue.word()]
    }

    fn defaults(&self, Machine { hardware, rules }: &Machine) -> Vec<(Expr, DepthwiseConfig)> {
        let [small, large] = [SMALL, LARGE].map(|[batch, side]| {
            let sizes = self.sizes().into_iter().zip([batch, side, side]);
            let sizes: Vec<i64> = sizes.map(|((_, size), typical)| size.as_const().unwrap_or(typical)).collect();
            let is_column =
                |c: &&DepthwiseConfig| c.vector == self.vector && c.block_w == 1 && c.threads >= 4 * hardware.wave_size;
            let all = self.candidates(hardware, &sizes);
            *all.iter().find(is_column).filter(|_| rules.depthwise_columns).unwrap_or(&all[0])
        });
        let is_few =
            self.layout(&large).items.less_than(hardware.compute_units * simds(hardware) * 2 * hardware.wave_size);
        vec![(is_few.and(i64::from(small != large)), small), (1.into(), large)]
    }

    fn can_stand_in(&self, _: &DepthwiseConfig, _: &DepthwiseConfig) -> bool {
        true
    }

    fn candidates(&self, hardware: &Hardware, sizes: &[i64]) -> Vec<DepthwiseConfig> {
        let (vectors, threads) =
            (powers((self.vector / 4).max(1), self.vector), powers(2 * hardware.wave_size, 8 * hardware.wave_size));
        let configs = iproduct!(vectors, [1, 2, 4, 7, 8], [1, 2, 4], [false, true], threads).map(
            |(vector, block_h, block_w, unroll_w, threads)| DepthwiseConfig {
                vector,
                block_h,
                block_w,
                unroll_w,
                threads,
            },
        );
        ranked(configs.filter(|config| self.fits(config, [sizes[1], sizes[2]])), |config| {
            self.cost(hardware, config, sizes)
        })
    }
}
