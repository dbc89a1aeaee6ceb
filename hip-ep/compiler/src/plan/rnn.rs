//! Recurrent layers. A workgroup that can hold all the units goes through whole sequences; else a launch is one step.

use hip_ep_ir::{DType, Expr};
use hip_ep_program::Hardware;
use itertools::iproduct;
use serde::{Deserialize, Serialize};

use super::{Machine, Problem, div_ceil, power_of_two, powers, ranked, simds};

/// The state of one sequence must fit the LDS of every GPU.
pub const MOST_UNITS: i64 = 8192;
/// The steps of one launch, which a watchdog must not find too long.
const SPAN: i64 = 4096;
const MOST_SEQUENCES: i64 = 8;
/// The registers that a thread needs beside its weights and sums.
const SPARE_REGISTERS: i64 = 44;
/// Of the weights that a thread uses once. More would leave no room for the next step's workgroups.
const MOST_PRELOADED: i64 = 64;
/// For a dynamic batch, the largest that each default serves, and the one that it is chosen for.
const BATCHES: [(i64, i64); 2] = [(2, 1), (i64::MAX, 16)];

/// Rough costs. These two are instructions of a thread.
const UPDATE: f64 = 160.0;
const SETUP: f64 = 120.0;
/// These are cycles: between the instructions of a wave that runs alone, for a vector of weights that is not held, and of
/// a launch with its first loads, which is half as long where launches overlap.
const LONE_ISSUE: f64 = 3.0;
const STREAMED_WAIT: f64 = 100.0;
const DISPATCH: f64 = 9000.0;

#[derive(Clone)]
pub struct Rnn {
    /// Of the weights.
    pub dtype: DType,
    pub steps: Expr,
    pub directions: Expr,
    pub batch: Expr,
    pub units: i64,
    /// Of each phase.
    pub gates: Vec<i64>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct RnnConfig {
    /// The lanes that share a unit's sums.
    pub team: i64,
    pub threads: i64,
    /// The sequences of a workgroup, which share each weight that it loads. No more than `team`.
    pub block_m: i64,
}

#[derive(Serialize)]
pub struct RnnLayout {
    pub vector: i64,
    /// How many of its vectors of each gate a thread keeps in registers, and how many in LDS. The rest come from the
    /// caches at each step.
    pub held: i64,
    pub parked: i64,
    /// The most steps in a turn.
    pub span: i64,
    pub state_bytes: i64,
    pub lds_bytes: i64,
    #[serde(skip)]
    pub turns: Expr,
    #[serde(skip)]
    pub workgroups: Expr,
}

impl Rnn {
    fn vector(&self) -> i64 {
        [4, 2].into_iter().find(|vector| self.units % vector == 0).unwrap_or(1)
    }

    /// The vectors of each gate that a thread multiplies.
    fn slices(&self, config: &RnnConfig) -> i64 {
        div_ceil(self.units / self.vector(), config.team)
    }

    pub fn layout(&self, hardware: &Hardware, config: &RnnConfig) -> RnnLayout {
        let &RnnConfig { team, threads, block_m } = config;
        let (tiles_n, vector) = (div_ceil(self.units, threads / team), self.vector());
        let widest = self.gates.iter().copied().max().unwrap_or(1);
        // Each SIMD has its own registers, and some get one wave more than others.
        let even = simds(hardware) * hardware.wave_size;
        let registers =
            hardware.registers_per_thread.min(hardware.registers_per_compute_unit / (div_ceil(threads, even) * even));
        let room = registers - SPARE_REGISTERS - widest * block_m;
        let (span, turns, gates, room) = match tiles_n {
            1 => (SPAN, self.steps.div_ceil(SPAN), self.gates.iter().sum(), room),
            _ => (1, &self.steps * self.gates.len() as i64, widest, room.min(MOST_PRELOADED)),
        };
        let (slices, fitting) = (self.slices(config), room / (gates * vector));
        // The other weights pass through registers too.
        let held = if slices <= fitting { slices } else { (fitting - 1).max(1) };
        let state_bytes = div_ceil(block_m * self.units * if span > 1 { 8 } else { 4 }, 16) * 16;
        let slice_bytes = threads * gates * vector * i64::from(self.dtype.bits() / 8);
        let most_parked = if span > 1 { (hardware.lds_per_workgroup - state_bytes) / slice_bytes } else { 0 };
        let parked = (slices - held).min(most_parked).max(0);
        RnnLayout {
            vector,
            held,
            parked,
            span,
            state_bytes,
            lds_bytes: state_bytes + parked * slice_bytes,
            turns: turns.maximum(1),
            workgroups: &self.directions * self.batch.div_ceil(block_m) * tiles_n,
        }
    }

    /// Roughly the cycles of a step.
    fn cost(&self, hardware: &Hardware, config: &RnnConfig, directions: i64, batch: i64) -> f64 {
        let (&RnnConfig { team, threads, block_m }, layout) = (config, self.layout(hardware, config));
        let (gates, phases, slices) = (self.gates.iter().sum::<i64>(), self.gates.len() as f64, self.slices(config));
        let workgroups = directions * div_ceil(batch, block_m) * div_ceil(self.units, threads / team);
        let rounds = div_ceil(workgroups, hardware.compute_units);
        let streamed = slices - layout.held - layout.parked;
        let loaded = if layout.span > 1 { streamed } else { slices };

        let exchanges = gates * (2 * (block_m - 1) + i64::from((team / block_m).ilog2()));
        let own = (slices * block_m * (gates * layout.vector + 2)
            + 2 * exchanges
            + 4 * (loaded + layout.parked) * gates) as f64;
        let instructions = own + UPDATE + if layout.span > 1 { 0.0 } else { SETUP * phases };
        let waves = (rounds * threads / hardware.wave_size) as f64 / simds(hardware) as f64;

        // A team reads whole lines only if it is wide enough.
        let vector_bytes = layout.vector * i64::from(self.dtype.bits() / 8);
        let weights = threads / team * gates * loaded * (team * vector_bytes).max(64);
        let bytes = rounds * (weights + if layout.span > 1 { 0 } else { layout.state_bytes });
        let dispatch = if hardware.overlapping_launches { DISPATCH / 2.0 } else { DISPATCH };
        let waits = streamed as f64 * STREAMED_WAIT + if layout.span > 1 { 0.0 } else { dispatch * phases };
        instructions * waves.max(LONE_ISSUE) + (bytes / hardware.cache_bytes_per_cycle) as f64 + waits
    }
}

impl Problem for Rnn {
    type Config = RnnConfig;
    const FAMILY: &str = "rnn";

    fn sizes(&self) -> Vec<(&'static str, Expr)> {
        vec![("steps", self.steps.clone()), ("directions", self.directions.clone()), ("batch", self.batch.clone())]
    }

    fn details(&self) -> Vec<String> {
        let gates: Vec<String> = self.gates.iter().map(i64::to_string).collect();
        vec![self.dtype.to_string(), format!("units={} gates={}", self.units, gates.join("+"))]
    }

    fn defaults(&self, Machine { hardware, .. }: &Machine) -> Vec<(Expr, RnnConfig)> {
        let directions = self.directions.as_const().unwrap_or(1);
        let best = |&(most, typical): &(i64, i64)| {
            let sizes = [0, directions, self.batch.as_const().unwrap_or(typical)];
            let within = if most == i64::MAX { 1.into() } else { self.batch.less_than(most + 1) };
            Some((within, *self.candidates(hardware, &sizes).first()?))
        };
        let mut configs: Vec<(Expr, RnnConfig)> = BATCHES.iter().rev().filter_map(best).collect();
        configs.dedup_by_key(|(_, config)| *config);
        configs.into_iter().rev().collect()
    }

    fn candidates(&self, hardware: &Hardware, sizes: &[i64]) -> Vec<RnnConfig> {
        let (wave, directions, batch) = (hardware.wave_size, sizes[1], sizes[2].clamp(1, 1 << 20));
        let teams = powers(1, wave.min(power_of_two(self.units / self.vector())));
        let shapes = teams.flat_map(|team| {
            let whole = div_ceil(self.units * team, wave) * wave;
            // A step is short only if a unit's weights are spread widely.
            let parts = powers(2 * wave, 16 * wave).filter(move |&threads| threads < whole && 4 * team >= wave);
            parts.chain((whole <= hardware.threads_per_workgroup).then_some(whole)).map(move |threads| (team, threads))
        });
        let configs = iproduct!(shapes, powers(1, MOST_SEQUENCES.min(power_of_two(batch))))
            .map(|((team, threads), block_m)| RnnConfig { team, threads, block_m })
            .filter(|config| config.block_m <= config.team)
            // The state passes through registers on its way to LDS.
            .filter(|config| config.block_m * self.units <= 32 * config.threads)
            .filter(|config| self.layout(hardware, config).state_bytes <= hardware.static_lds);
        ranked(configs, |config| self.cost(hardware, config, directions, batch))
    }
}
