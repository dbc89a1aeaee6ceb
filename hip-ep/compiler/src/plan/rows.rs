//! Reductions along rows. A team of threads shares each row.

use hip_ep_ir::Expr;
use hip_ep_program::Hardware;
use itertools::iproduct;
use serde::{Deserialize, Serialize};

use super::{Machine, Problem, Work, div_ceil, octaves, power_of_two, powers, ranked, reachable};

/// The most elements of a row that a thread keeps in registers, and the most steps that are written out for that.
const HELD_ELEMENTS: i64 = 32;
const HELD_STEPS: i64 = 9;
/// Up to this many, it also has room for what they are combined with afterwards.
const PRELOADED_ELEMENTS: i64 = 16;
const MOST_UNROLLED_VALUES: usize = 40;
/// With more, a few rows wait for one thread's instructions and not for memory.
const MOST_VECTOR_VALUES: usize = 100;
/// The same where a team takes one step across its rows, and then waits for the one thread that finishes them.
const MOST_LEADER_VALUES: usize = 20;

#[derive(Clone)]
pub struct Rows {
    pub rows: Expr,
    pub columns: Expr,
    /// Whether neighbours in memory are in neighbouring rows, not columns. Vectors and threads follow them.
    pub across: bool,
    /// The widest that keeps most accesses whole.
    pub vector: i64,
    /// The bytes of each reduction's total.
    pub totals: Vec<i64>,
    /// Whether no total depends on the order of its terms.
    pub is_exact: bool,
    /// Whether it runs at load, where rows of any length had best share a kernel.
    pub runs_once: bool,
    pub work: Work,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct RowsConfig {
    pub vector: i64,
    /// The threads that share a row.
    pub team: i64,
    pub threads: i64,
}

/// How much of its row a thread keeps in registers, from the first reduction to the last store.
#[derive(Clone, Copy, PartialEq)]
pub enum Held {
    /// The row is read again for each reduction.
    Nothing,
    /// Its share of so many steps.
    Steps(i64),
    /// The row's length is dynamic, and no more than the team's size.
    OneStep,
}

/// What follows from a config, for the planner and the kernel alike.
#[derive(Clone, Serialize)]
pub struct RowsLayout {
    /// The distance between threads of one team. Within a wave they need no barrier, but their loads are shorter.
    pub stride: i64,
    #[serde(skip)]
    pub across: bool,
    /// The rows and the columns, in units of what a thread handles at once.
    #[serde(skip)]
    pub items: Expr,
    #[serde(skip)]
    pub steps: Expr,
    #[serde(skip)]
    pub held: Held,
    /// Whether everything is loaded before the first reduction.
    #[serde(skip)]
    pub preloads: bool,
    /// The steps of a loop whose loads are in flight together.
    #[serde(skip)]
    pub unroll: i64,
    /// For the totals of waves.
    pub lds_bytes: i64,
}

impl Rows {
    pub fn layout(&self, hardware: &Hardware, &RowsConfig { vector, team, threads }: &RowsConfig) -> RowsLayout {
        let (row_vector, column_vector) = if self.across { (vector, 1) } else { (1, vector) };
        let (items, steps) = (self.rows.div_floor(row_vector), self.columns.div_floor(column_vector));
        let most_steps = if self.across { HELD_STEPS } else { (HELD_ELEMENTS / vector).min(HELD_STEPS) };
        let (held, stride) = match (steps.as_const(), self.across) {
            (None, true) if team > 1 && steps.range().1 <= team.into() => (Held::OneStep, hardware.wave_size / team),
            (steps, across) => {
                let held = steps
                    .filter(|&steps| steps <= most_steps * team && !self.runs_once)
                    .map_or(Held::Nothing, Held::Steps);
                (held, if across { threads / team } else { 1 })
            }
        };
        let preloads = match held {
            _ if team == 1 => false,
            Held::Nothing => false,
            Held::Steps(steps) => div_ceil(steps, team) * vector <= PRELOADED_ELEMENTS,
            Held::OneStep => true,
        };
        let spans_waves = team > 1 && stride * team > hardware.wave_size;
        let lds_bytes = if spans_waves { self.totals.iter().max().unwrap_or(&0) * row_vector * threads } else { 0 };
        // A thread that is alone with its rows, as with a window's taps, has no other way to hide its loads.
        let is_alone = self.across && team == 1 && self.work.values <= MOST_UNROLLED_VALUES;
        let unroll =
            [7, 5, 4].into_iter().find(|unroll| is_alone && steps.as_const().is_some_and(|steps| steps % unroll == 0));
        RowsLayout { stride, across: self.across, items, steps, held, preloads, unroll: unroll.unwrap_or(1), lds_bytes }
    }
}

impl Problem for Rows {
    type Config = RowsConfig;
    const FAMILY: &str = "rows";

    fn sizes(&self) -> Vec<(&'static str, Expr)> {
        vec![("rows", self.rows.clone()), ("columns", self.columns.clone())]
    }

    fn details(&self) -> Vec<String> {
        let way = if self.across { "across" } else { "along" };
        vec![format!("{way} vector={} reductions={}", self.vector, self.totals.len()), self.work.word()]
    }

    fn defaults(&self, Machine { hardware, rules }: &Machine) -> Vec<(Expr, RowsConfig)> {
        let (across, vector, wave) = (self.across, self.vector, hardware.wave_size);
        let config = |team: i64| RowsConfig { vector, team, threads: team.max(if across { 256 } else { 128 }) };
        let RowsLayout { items, steps, .. } = self.layout(hardware, &config(1));
        // With few rows, larger teams are the only way to keep the chip busy.
        let few = items.less_than(hardware.compute_units * if across { 128 } else { 8 });
        let teams: Vec<(Expr, i64)> = match (steps.as_const(), across) {
            (Some(16..=4096), false) if self.runs_once => vec![(1.into(), wave)],
            (Some(steps), true) if steps <= HELD_STEPS => vec![(1.into(), 1)],
            (Some(steps), true) => {
                vec![(few.clone(), power_of_two(steps / 4).min(wave)), (1.into(), power_of_two(steps / 64).min(8))]
            }
            (None, true) => {
                let needs_wave = rules.spreads_teams && (17..=wave.into()).contains(&steps.range().1);
                vec![(few.and(steps.at_least(3)), if needs_wave { wave } else { 16 }), (1.into(), 1)]
            }
            (Some(steps), false) => {
                let thrifty = power_of_two((steps + 3) / 4).max(power_of_two(steps).min(8)).min(256);
                let largest = if steps > 2048 { hardware.threads_per_workgroup } else { 256 };
                vec![(few.clone(), power_of_two(steps).min(largest)), (1.into(), thrifty)]
            }
            (None, false) => vec![(steps.at_least(512), 256), (1.into(), wave)],
        };
        let mut teams = reachable(teams);
        teams.dedup_by_key(|(_, team)| *team);
        let narrower = (vector / if self.work.values > 2 * MOST_VECTOR_VALUES { 8 } else { 4 }).max(1);
        let spread = steps.as_const().map(|steps| power_of_two(steps * vector / narrower));
        let spread =
            spread.filter(|&team| !across && !self.runs_once && self.work.values > MOST_VECTOR_VALUES && team <= 256);
        let is_sparse = |team: i64| {
            let workgroups = (&items * team).div_ceil(config(team).threads);
            let is_fixed = across && team > 1 && steps.as_const().is_some();
            rules.spreads_teams && is_fixed && workgroups.less_than(hardware.compute_units).is(1)
        };
        let chosen = |(condition, team): (Expr, i64)| match spread.filter(|_| condition == few) {
            Some(team) => (condition, RowsConfig { vector: narrower, team, threads: team.max(2 * wave) }),
            None if is_sparse(team) => {
                (condition, RowsConfig { vector, team: (2 * team).min(wave), threads: 2 * wave })
            }
            None if across && steps.range().1 <= team.into() && team > 1 && self.work.values > MOST_LEADER_VALUES => {
                (condition, RowsConfig { vector: narrower, ..config(team) })
            }
            None => (condition, config(team)),
        };
        teams.into_iter().map(chosen).collect()
    }

    fn can_stand_in(&self, _: &RowsConfig, _: &RowsConfig) -> bool {
        self.is_exact
    }

    fn candidates(&self, hardware: &Hardware, sizes: &[i64]) -> Vec<RowsConfig> {
        let largest_team = if self.across { hardware.wave_size } else { hardware.threads_per_workgroup };
        let threads = powers(hardware.wave_size, hardware.threads_per_workgroup);
        let configs = iproduct!(powers((self.vector / 4).max(1), self.vector), powers(1, largest_team), threads)
            .map(|(vector, team, threads)| RowsConfig { vector, team, threads });
        let is_legal = |c: &RowsConfig| {
            let is_needed = |steps: &Expr| steps.as_const().is_none_or(|steps| c.team <= power_of_two(steps));
            c.team <= c.threads && c.threads <= c.team.max(512) && {
                let layout = self.layout(hardware, c);
                is_needed(&layout.steps) && layout.lds_bytes <= hardware.static_lds
            }
        };
        // The best teams fill the chip, and give a thread a few steps.
        let distance = |c: &RowsConfig| {
            let chip = hardware.compute_units * hardware.waves_per_compute_unit * hardware.wave_size / 2;
            let steps = sizes[1] / if self.across { 1 } else { c.vector };
            let items = sizes[0] / if self.across { c.vector } else { 1 };
            let team = (chip / items.max(1)).max(steps / 4).clamp(1, steps.max(1));
            octaves(c.team, team) + 0.7 * octaves(c.vector, self.vector) + 0.4 * octaves(c.threads, c.team.max(128))
        };
        ranked(configs.filter(is_legal), distance)
    }
}
