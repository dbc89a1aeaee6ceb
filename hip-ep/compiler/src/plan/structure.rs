//! The choices that decide which kernels there are: split-K, the splits of attention's keys, the tiles of experts, and
//! whether a product absorbs the normalisation before it.

use hip_ep_ir::{DType, Expr};
use hip_ep_program::Hardware;
use serde::{Deserialize, Serialize};

use super::gemm::Gemm;
use super::{Machine, Problem, div_ceil, octaves, powers, ranked};

/// A product of half floats whose rows a reduction follows. That kernel can add the parts of a split depth.
#[derive(Clone)]
pub struct SplitK {
    pub m: Expr,
    pub n: i64,
    pub k: i64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct SplitKConfig {
    pub split_k: i64,
}

impl SplitK {
    /// The side of the tiles that the parts should get.
    const TILE: i64 = 64;
    /// A part's depth is a multiple of every tile's step.
    const STEP: i64 = 128;

    /// With these, no compute unit gets more than one tile.
    pub fn most_rows(&self, hardware: &Hardware, split_k: i64) -> i64 {
        hardware.compute_units / split_k / div_ceil(self.n, Self::TILE) * Self::TILE
    }

    fn divisions(&self, shallowest: i64, most: i64) -> impl DoubleEndedIterator<Item = i64> {
        (2..=(self.k / shallowest).min(most)).filter(|split_k| self.k % (split_k * Self::STEP) == 0)
    }
}

impl Problem for SplitK {
    type Config = SplitKConfig;
    const FAMILY: &str = "split_k";
    const IS_STRUCTURAL: bool = true;

    fn sizes(&self) -> Vec<(&'static str, Expr)> {
        vec![("m", self.m.clone()), ("n", self.n.into()), ("k", self.k.into())]
    }

    fn details(&self) -> Vec<String> {
        Vec::new()
    }

    fn defaults(&self, Machine { hardware, .. }: &Machine) -> Vec<(Expr, SplitKConfig)> {
        let suits = |&split_k: &i64| self.m.as_const().unwrap_or(1) <= self.most_rows(hardware, split_k);
        let split = self.divisions(512, 4).rfind(suits);
        let split =
            split.map(|split_k| (self.m.less_than(self.most_rows(hardware, split_k) + 1), SplitKConfig { split_k }));
        split.into_iter().chain([(1.into(), SplitKConfig { split_k: 1 })]).collect()
    }

    fn candidates(&self, _: &Hardware, _: &[i64]) -> Vec<SplitKConfig> {
        [1].into_iter().chain(self.divisions(256, 8)).map(|split_k| SplitKConfig { split_k }).collect()
    }

    /// Parts that are larger than what they are computed from cannot pay.
    fn applies(&self, config: &SplitKConfig, sizes: &[Expr]) -> Expr {
        let parts = &sizes[0] * (2 * config.split_k * self.n);
        if config.split_k == 1 { 1.into() } else { ((&sizes[0] + self.n) * self.k).at_least(parts) }
    }
}

/// A deep product with too few tiles for the chip, whose parts a kernel of its own would add.
#[derive(Clone)]
pub struct SplitApart {
    pub dtype: DType,
    pub m: i64,
    pub n: i64,
    pub k: i64,
}

impl SplitApart {
    const MOST_PARTS: i64 = 16;
    /// Of a launch, in microseconds.
    const LAUNCH: f64 = 2.0;

    /// A part's rows are whole cache lines.
    fn divisions(&self) -> impl Iterator<Item = i64> {
        let line = 1024 / i64::from(self.dtype.bits());
        (2..=Self::MOST_PARTS).filter(move |parts| self.k % (parts * line) == 0 && self.k / parts >= 4 * line)
    }

    fn microseconds(&self, machine: &Machine, parts: i64) -> Option<f64> {
        let (_, product) =
            Gemm::plain(self.dtype, [parts, self.m, self.n, self.k / parts].map(Expr::from)).balanced_tile(machine)?;
        let bytes = 8.0 * parts as f64 * self.m as f64 * self.n as f64;
        Some(if parts == 1 { product } else { product + Self::LAUNCH + bytes / machine.rules.bytes_per_microsecond })
    }

    /// The parts, if they clearly beat the whole.
    pub fn worthwhile(&self, machine: &Machine) -> Option<i64> {
        let timed = self.divisions().filter_map(|parts| Some((self.microseconds(machine, parts)?, parts)));
        let (time, parts) = timed.min_by(|a, b| a.0.total_cmp(&b.0))?;
        (time < 0.9 * self.microseconds(machine, 1)?).then_some(parts)
    }
}

impl Problem for SplitApart {
    type Config = SplitKConfig;
    const FAMILY: &str = SplitK::FAMILY;
    const IS_STRUCTURAL: bool = true;

    fn sizes(&self) -> Vec<(&'static str, Expr)> {
        vec![("m", self.m.into()), ("n", self.n.into()), ("k", self.k.into())]
    }

    fn details(&self) -> Vec<String> {
        vec![self.dtype.to_string(), "apart".into()]
    }

    fn defaults(&self, machine: &Machine) -> Vec<(Expr, SplitKConfig)> {
        vec![(1.into(), SplitKConfig { split_k: self.worthwhile(machine).unwrap_or(1) })]
    }

    fn candidates(&self, hardware: &Hardware, _: &[i64]) -> Vec<SplitKConfig> {
        let tiles = div_ceil(self.m, SplitK::TILE) * div_ceil(self.n, SplitK::TILE);
        let parts = ranked(self.divisions(), |parts| octaves(parts * tiles, hardware.compute_units));
        [1].into_iter().chain(parts).map(|split_k| SplitKConfig { split_k }).collect()
    }
}

/// Attention over a cache, where few queries may meet many keys.
#[derive(Clone)]
pub struct KeySplit {
    pub groups: Expr,
    pub queries: Expr,
    pub keys: Expr,
    pub head_dim: i64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct KeySplitConfig {
    /// Keys are split until there are this many workgroups, or this many splits.
    pub workgroups: i64,
    pub max_splits: i64,
}

impl KeySplit {
    const FEWEST_KEYS: i64 = 64;

    /// At least 1.
    pub fn splits(&self, c: &KeySplitConfig) -> Expr {
        let unsplit = &self.groups * self.queries.div_ceil(super::attention::USUAL_BLOCK_M);
        let wanted = Expr::from(c.workgroups).div_floor(unsplit).minimum(self.keys.div_ceil(Self::FEWEST_KEYS));
        wanted.minimum(c.max_splits).maximum(1)
    }
}

impl Problem for KeySplit {
    type Config = KeySplitConfig;
    const FAMILY: &str = "key_split";
    const IS_STRUCTURAL: bool = true;

    fn sizes(&self) -> Vec<(&'static str, Expr)> {
        vec![("groups", self.groups.clone()), ("queries", self.queries.clone()), ("keys", self.keys.clone())]
    }

    fn details(&self) -> Vec<String> {
        vec![format!("head_dim={}", self.head_dim)]
    }

    fn defaults(&self, Machine { rules, .. }: &Machine) -> Vec<(Expr, KeySplitConfig)> {
        vec![(1.into(), KeySplitConfig { workgroups: rules.attention_workgroups, max_splits: rules.attention_splits })]
    }

    fn candidates(&self, hardware: &Hardware, _: &[i64]) -> Vec<KeySplitConfig> {
        let config = |max_splits| KeySplitConfig { workgroups: 8 * hardware.compute_units, max_splits };
        ranked(powers(1, 64).map(config), |c| octaves(c.max_splits, 12))
    }

    /// A limit that is twice what the sizes allow gives nothing that a lower one does not.
    fn applies(&self, c: &KeySplitConfig, sizes: &[Expr]) -> Expr {
        let [groups, queries, keys] = [0, 1, 2].map(|size| sizes[size].clone());
        let splits = Self { groups, queries, keys, ..*self }.splits(c);
        i64::from(splits.as_const().is_none_or(|splits| 2 * splits > c.max_splits)).into()
    }
}

/// The pairs of a token and an expert, which are sorted by expert into tiles.
#[derive(Clone)]
pub struct ExpertTile {
    pub pairs: Expr,
    pub experts: i64,
    pub hidden: Expr,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct ExpertTileConfig {
    pub block_m: i64,
}

impl Problem for ExpertTile {
    type Config = ExpertTileConfig;
    const FAMILY: &str = "expert_tile";
    const IS_STRUCTURAL: bool = true;

    fn sizes(&self) -> Vec<(&'static str, Expr)> {
        vec![("pairs", self.pairs.clone()), ("experts", self.experts.into()), ("hidden", self.hidden.clone())]
    }

    fn details(&self) -> Vec<String> {
        Vec::new()
    }

    fn defaults(&self, _: &Machine) -> Vec<(Expr, ExpertTileConfig)> {
        let below = |each: i64| self.pairs.less_than(each * self.experts);
        [(below(2), 1), (below(32), 16), (below(192), 64), (1.into(), 128)]
            .map(|(condition, block_m)| (condition, ExpertTileConfig { block_m }))
            .into()
    }

    fn candidates(&self, _: &Hardware, sizes: &[i64]) -> Vec<ExpertTileConfig> {
        let configs = [1, 4, 16, 32, 64, 128].map(|block_m| ExpertTileConfig { block_m });
        ranked(configs, |c| octaves(c.block_m, (sizes[0] / self.experts).max(1)))
    }
}

/// A product with quantised weights that could compute its own only row. Each workgroup then repeats that work, which
/// for a normalisation usually costs less than a launch.
#[derive(Clone)]
pub struct Absorb {
    pub m: Expr,
    pub n: Expr,
    pub k: Expr,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct AbsorbConfig {
    pub absorb: bool,
}

impl Problem for Absorb {
    type Config = AbsorbConfig;
    const FAMILY: &str = "absorb";
    const IS_STRUCTURAL: bool = true;

    fn sizes(&self) -> Vec<(&'static str, Expr)> {
        vec![("m", self.m.clone()), ("n", self.n.clone()), ("k", self.k.clone())]
    }

    fn details(&self) -> Vec<String> {
        Vec::new()
    }

    fn defaults(&self, _: &Machine) -> Vec<(Expr, AbsorbConfig)> {
        vec![(1.into(), AbsorbConfig { absorb: true })]
    }

    fn candidates(&self, _: &Hardware, _: &[i64]) -> Vec<AbsorbConfig> {
        vec![AbsorbConfig { absorb: false }]
    }

    /// With more rows there is no choice.
    fn applies(&self, config: &AbsorbConfig, sizes: &[Expr]) -> Expr {
        if config.absorb { 1.into() } else { sizes[0].less_than(2) }
    }
}
