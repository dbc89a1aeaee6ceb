//! Scans, sorts, merges and suppression along rows.

use hip_ep_ir::{DType, Expr, Op};
use hip_ep_program::Hardware;
use itertools::{Itertools, iproduct};
use serde::{Deserialize, Serialize};

use super::{Machine, Problem, div_ceil, octaves, powers, ranked};

#[derive(Clone)]
pub struct Ordered<const SORTS: bool> {
    pub dtype: DType,
    pub rows: Expr,
    pub columns: Expr,
}

pub type Scan = Ordered<false>;
pub type Sort = Ordered<true>;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct OrderedConfig {
    /// The threads that share a row: one, or the whole workgroup.
    pub team: i64,
    pub threads: i64,
}

impl OrderedConfig {
    fn new(hardware: &Hardware, team: i64) -> Self {
        Self { team, threads: if team == 1 { 2 * hardware.wave_size } else { team } }
    }
}

impl<const SORTS: bool> Problem for Ordered<SORTS> {
    type Config = OrderedConfig;
    const FAMILY: &str = if SORTS { "sort" } else { "scan" };

    fn sizes(&self) -> Vec<(&'static str, Expr)> {
        vec![("rows", self.rows.clone()), ("columns", self.columns.clone())]
    }

    fn details(&self) -> Vec<String> {
        vec![self.dtype.to_string()]
    }

    fn defaults(&self, Machine { hardware, .. }: &Machine) -> Vec<(Expr, OrderedConfig)> {
        let [small, large] = if SORTS { [2 * hardware.wave_size, hardware.threads_per_workgroup] } else { [1, 256] };
        vec![
            (self.columns.less_than(large), OrderedConfig::new(hardware, small)),
            (1.into(), OrderedConfig::new(hardware, large)),
        ]
    }

    fn candidates(&self, hardware: &Hardware, sizes: &[i64]) -> Vec<OrderedConfig> {
        let teams = (!SORTS).then_some(1).into_iter().chain(powers(hardware.wave_size, hardware.threads_per_workgroup));
        ranked(teams.map(|team| OrderedConfig::new(hardware, team)), |c| octaves(c.team, (sizes[1] / 4).max(1)))
    }
}

#[derive(Clone)]
pub struct Merge(pub Sort);

#[derive(Clone)]
pub struct Suppress(pub Sort);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct ItemsConfig {
    /// The results of each thread.
    pub items: i64,
    pub threads: i64,
}

impl Problem for Merge {
    type Config = ItemsConfig;
    const FAMILY: &str = "merge";

    fn sizes(&self) -> Vec<(&'static str, Expr)> {
        self.0.sizes()
    }

    fn details(&self) -> Vec<String> {
        self.0.details()
    }

    fn defaults(&self, _: &Machine) -> Vec<(Expr, ItemsConfig)> {
        vec![(1.into(), USUAL_MERGE)]
    }

    fn candidates(&self, hardware: &Hardware, _: &[i64]) -> Vec<ItemsConfig> {
        let configs = iproduct!(powers(1, 16), powers(2 * hardware.wave_size, 16 * hardware.wave_size));
        ranked(configs.map(|(items, threads)| ItemsConfig { items, threads }), |c| {
            octaves(c.items, USUAL_MERGE.items) + 2.0 * octaves(c.threads, USUAL_MERGE.threads)
        })
    }
}

const USUAL_MERGE: ItemsConfig = ItemsConfig { items: 4, threads: 128 };

impl Suppress {
    /// With so many candidates for each thread.
    fn config(&self, hardware: &Hardware, items: i64) -> ItemsConfig {
        let most = self.0.columns.as_const().unwrap_or(Op::MOST_CANDIDATES).max(1);
        let threads = div_ceil(most, items * hardware.wave_size) * hardware.wave_size;
        ItemsConfig { items: div_ceil(most, threads), threads }
    }
}

impl Problem for Suppress {
    type Config = ItemsConfig;
    const FAMILY: &str = "suppress";

    fn sizes(&self) -> Vec<(&'static str, Expr)> {
        self.0.sizes()
    }

    fn details(&self) -> Vec<String> {
        Vec::new()
    }

    fn defaults(&self, Machine { hardware, .. }: &Machine) -> Vec<(Expr, ItemsConfig)> {
        vec![(1.into(), self.config(hardware, 1))]
    }

    fn candidates(&self, hardware: &Hardware, _: &[i64]) -> Vec<ItemsConfig> {
        powers(1, 32).map(|items| self.config(hardware, items)).dedup().collect()
    }
}
