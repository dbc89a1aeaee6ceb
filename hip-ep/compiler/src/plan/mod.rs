//! Chooses how kernels work, from a description of each and of the hardware. Nothing here sees a kernel's text.
//!
//! A family of kernels is a [`Problem`] type with a `Config`. It lists the configs that are legal for a problem, and
//! has a rule for the default. Tuning results override the rule, for the sizes that they were measured at.

pub(crate) mod attention;
pub(crate) mod attention_fma;
mod balance;
mod choices;
pub(crate) mod depthwise;
pub(crate) mod dot;
pub(crate) mod gemm;
mod gemm_space;
pub(crate) mod gemv;
pub(crate) mod ordered;
pub(crate) mod patch;
pub(crate) mod pointwise;
pub(crate) mod recurrence;
pub(crate) mod rnn;
pub(crate) mod rows;
mod rules;
mod site;
pub(crate) mod skinny;
pub(crate) mod structure;
pub(crate) mod tile;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hip_ep_ir::Expr;
use hip_ep_program::{Hardware, Target};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use choices::{Choices, Config, Key, spell};
pub(crate) use choices::{erase, restore};
use rules::Rules;
pub(crate) use site::Sites;
pub use site::{Site, report};

/// All that a family's choices may depend on.
pub(crate) trait Problem: Clone + Send + Sync + 'static {
    type Config: Clone + PartialEq + Serialize + DeserializeOwned + Send + Sync;
    const FAMILY: &str;
    /// Whether a config decides which kernels there are, and not how one of them works.
    const IS_STRUCTURAL: bool = false;

    /// Its sizes, by name. Any may be dynamic.
    fn sizes(&self) -> Vec<(&'static str, Expr)>;

    /// The rest of it, as words. Tuning files name a problem by these, so changing them orphans users' results.
    fn details(&self) -> Vec<String>;

    /// The rule. The first config whose condition holds is the default, else the last.
    fn defaults(&self, machine: &Machine) -> Vec<(Expr, Self::Config)>;

    /// Every legal config that could be the best at some size, with the likeliest for these sizes first.
    fn candidates(&self, hardware: &Hardware, sizes: &[i64]) -> Vec<Self::Config>;

    /// Whether `config` is among the candidates.
    fn is_legal(&self, hardware: &Hardware, config: &Self::Config, sizes: &[i64]) -> bool {
        self.candidates(hardware, sizes).contains(config)
    }

    /// The condition on its sizes under which a legal config may be used.
    fn applies(&self, _config: &Self::Config, _sizes: &[Expr]) -> Expr {
        1.into()
    }

    /// Whether `other` gives the same bits as `config`, at every size that `config` applies to.
    fn can_stand_in(&self, _other: &Self::Config, _config: &Self::Config) -> bool {
        false
    }
}

/// What rules may ask.
#[derive(Clone, Copy)]
pub(crate) struct Machine {
    pub hardware: Hardware,
    rules: &'static Rules,
}

/// What steers the plans of one compilation, and the record of them.
#[derive(Debug, Default)]
pub struct Planning {
    pub choices: Choices,
    /// Sets aside the tables that were tuned by hand for the target, in favour of the plainest.
    pub plain_rules: bool,
    /// Gives every problem its candidate with this number, counted round and round.
    pub candidate: Option<usize>,
    sites: Mutex<Sites>,
}

/// A copy has the same settings, and has planned nothing yet.
impl Clone for Planning {
    fn clone(&self) -> Self {
        Self {
            choices: self.choices.clone(),
            plain_rules: self.plain_rules,
            candidate: self.candidate,
            sites: Mutex::default(),
        }
    }
}

impl Planning {
    pub(crate) fn log(&self) -> MutexGuard<'_, Sites> {
        self.sites.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The problems that were planned. A launch's [site](hip_ep_program::Planned::site) is a position among them.
    pub fn sites(&self) -> Vec<Site> {
        self.log().all.clone()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Planner<'a> {
    pub machine: Machine,
    pub planning: &'a Planning,
}

/// The configs for a problem. Each has a condition on its sizes.
pub(crate) struct Plan<C> {
    /// At most one of these holds, and comes before the defaults.
    pub chosen: Vec<(Expr, C)>,
    defaults: Vec<(Expr, C)>,
    pub site: usize,
}

impl<'a> Planner<'a> {
    pub fn new(target: &Target, planning: &'a Planning) -> Self {
        let hardware = target.hardware();
        let rules = if planning.plain_rules { &rules::PLAIN } else { Rules::of(&hardware) };
        Self { machine: Machine { hardware, rules }, planning }
    }

    pub fn plan<P: Problem>(&self, problem: &P) -> Plan<P::Config> {
        let (names, sizes): (Vec<_>, Vec<Expr>) = problem.sizes().into_iter().unzip();
        let (name, defaults) =
            (choices::name(P::FAMILY, &names, &sizes, problem.details()), problem.defaults(&self.machine));
        let defaults = reachable(defaults);
        let (own, hardware) = (problem.clone(), self.machine.hardware);
        let firsts: Vec<P::Config> = defaults.iter().map(|(_, config)| config.clone()).collect();

        let (mut chosen, mut rejected) = (Vec::<(Expr, P::Config)>::new(), Vec::new());
        if let Some(number) = self.planning.candidate {
            let mut all = legal(problem, &hardware, &firsts, &site::typical(&sizes));
            all.retain(|config| !problem.applies(config, &sizes).is(0));
            let config = all.swap_remove(number % all.len());
            chosen.push((problem.applies(&config, &sizes), config));
        }
        for (bucket, given) in self.planning.choices.of(&name).filter(|_| self.planning.candidate.is_none()) {
            let parsed = restore(given);
            let found = choices::bucket(&sizes, bucket).zip(parsed);
            let Some(((within, _), config)) = found.filter(|((_, largest), config)| {
                firsts.contains(config) || problem.is_legal(&hardware, config, largest)
            }) else {
                rejected.push(given.clone());
                continue;
            };
            let condition = within.and(problem.applies(&config, &sizes));
            match chosen.iter_mut().find(|(_, known)| *known == config) {
                Some((others, _)) => *others = &*others + condition,
                None => chosen.push((condition, config)),
            }
        }

        let mut plan = Plan { chosen, defaults, site: 0 };
        let variants = plan.variants().into_iter().map(|(condition, config)| (condition, choices::erase(&config)));
        let variants = variants.collect();
        let list = move |numbers: &[i64], sizes: &[Expr]| {
            let all = legal(&own, &hardware, &firsts, numbers);
            all.iter().filter(|config| !own.applies(config, sizes).is(0)).map(choices::erase).collect()
        };
        plan.site = self.planning.log().add(Site {
            problem: name,
            dynamic: sizes.iter().map(|size| size.as_const().is_none()).collect(),
            sizes,
            is_structural: P::IS_STRUCTURAL,
            variants,
            rejected,
            kernels: Vec::new(),
            list: Arc::new(list),
        });
        plan
    }
}

/// The rule's configs, then the family's other candidates.
fn legal<P: Problem>(problem: &P, hardware: &Hardware, defaults: &[P::Config], sizes: &[i64]) -> Vec<P::Config> {
    let others = problem.candidates(hardware, sizes).into_iter().filter(|config| !defaults.contains(config));
    defaults.iter().cloned().chain(others).collect()
}

impl<C: Clone> Plan<C> {
    /// The first whose condition holds is the one to use. The last always holds.
    pub fn variants(&self) -> Vec<(Expr, C)> {
        reachable(self.chosen.iter().chain(&self.defaults).cloned())
    }

    /// A number that depends on the config in use.
    pub fn select(&self, number: impl Fn(&C) -> Expr) -> Expr {
        let first_of = |later: Expr, (condition, config): &(Expr, C)| condition.select(number(config), later);
        let default = self.defaults.iter().rev().fold(0.into(), first_of);
        Expr::sum(self.chosen.iter().map(|(condition, config)| condition * (number(config) - &default))) + default
    }
}

/// Those of `candidates` that can be the first whose condition holds, each with its condition. The last always holds.
pub(crate) fn reachable<T>(candidates: impl IntoIterator<Item = (Expr, T)>) -> Vec<(Expr, T)> {
    let mut kept: Vec<(Expr, T)> = candidates.into_iter().collect();
    if let Some((condition, _)) = kept.last_mut() {
        *condition = 1.into();
    }
    kept.truncate(kept.iter().position(|(condition, _)| condition.is(1)).map_or(0, |certain| certain + 1));
    kept.retain(|(condition, _)| !condition.is(0));
    kept
}

/// The LDS to ask for. A launch that starts early fills the first compute units that have room, so a long one takes as
/// much as leaves room for no more than an equal share of its workgroups.
pub(crate) fn spreading_lds(hardware: &Hardware, needed: i64, workgroups: &Expr, flops: &Expr) -> i64 {
    const LONG: i64 = 750_000_000;
    match workgroups.as_const().zip(flops.as_const()) {
        Some((workgroups @ 1.., LONG..)) if hardware.overlapping_launches && needed > 0 => {
            needed.max(hardware.lds_per_compute_unit / (div_ceil(workgroups, hardware.compute_units) + 1))
        }
        _ => needed,
    }
}

/// The least power of two that is not below `number`, nor below 1.
pub(crate) fn power_of_two(number: i64) -> i64 {
    (number.clamp(1, 1 << 62) as u64).next_power_of_two() as i64
}

/// The powers of two from `least` to `most`.
fn powers(least: i64, most: i64) -> impl Iterator<Item = i64> + Clone {
    std::iter::successors(Some(least), |power| power.checked_mul(2)).take_while(move |&power| power <= most)
}

pub(crate) fn div_ceil(whole: i64, part: i64) -> i64 {
    (whole + part - 1) / part
}

/// `configs` by rising `cost`.
fn ranked<C>(configs: impl IntoIterator<Item = C>, cost: impl Fn(&C) -> f64) -> Vec<C> {
    let mut costed: Vec<(f64, C)> = configs.into_iter().map(|config| (cost(&config), config)).collect();
    costed.sort_by(|a, b| a.0.total_cmp(&b.0));
    costed.into_iter().map(|(_, config)| config).collect()
}

/// Of a compute unit. Each holds up to 16 waves.
fn simds(hardware: &Hardware) -> i64 {
    power_of_two(hardware.waves_per_compute_unit / 16)
}

/// How many doublings lie between two numbers.
fn octaves(a: i64, b: i64) -> f64 {
    (a as f64 / b as f64).log2().abs()
}

/// What a kernel does for each element, beside any loop of its own.
#[derive(Clone, Copy, Default)]
pub(crate) struct Work {
    pub loads: usize,
    pub stores: usize,
    /// The values that it computes or loads.
    pub values: usize,
}

impl Work {
    fn word(&self) -> String {
        format!("loads={} stores={} values={}", self.loads, self.stores, self.values)
    }
}
