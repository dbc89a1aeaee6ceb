//! Linear attention: token by token in registers, or a chunk at a time on matrix cores.

use hip_ep_ir::{DType, Expr};
use hip_ep_program::Hardware;
use itertools::iproduct;
use serde::{Deserialize, Serialize};

use super::attention::padded;
use super::{Machine, Problem, div_ceil, octaves, power_of_two, powers, ranked};

/// The keys whose rows of the state a thread keeps.
const USUAL_KEYS: i64 = 16;
const USUAL_WAVES: i64 = 4;
const USUAL_CHUNK: i64 = 8;
/// With fewer tokens to a sequence, moving the state is most of the work, and matrix cores do not pay.
const FEWEST_MMA_TOKENS: i64 = 16;
/// The waves that prepare a chunk's two triangular matrices.
const SOLVERS: i64 = 2;

#[derive(Clone)]
pub struct Recurrence {
    /// The states, and the rows of operands that they share.
    pub groups: Expr,
    pub heads: Expr,
    pub tokens: Expr,
    pub value_dim: Expr,
    pub head_dim: i64,
    /// The queries of each token.
    pub sharing: i64,
    /// The type of queries, keys and values, if they have the same.
    pub dtype: Option<DType>,
    pub delta: bool,
    /// Whether each key has a decay of its own.
    pub per_key: bool,
    /// The most neighbouring columns that a thread can take at once.
    pub most_columns: i64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(tag = "engine", rename_all = "lowercase")]
pub enum RecurrenceConfig {
    /// `team` threads of one wave share `columns` of the state, and `chunk` steps are brought at once.
    Fma { waves: i64, helpers: i64, team: i64, columns: i64, chunk: i64 },
    /// Each wave keeps a block of columns.
    Mma { waves: i64, helpers: i64 },
}

/// What follows from a config, for the planner and the kernel alike.
#[derive(Serialize)]
pub struct RecurrenceLayout {
    /// The waves that keep the state, and those that bring their operands.
    pub waves: i64,
    pub helpers: i64,
    pub threads: i64,
    pub team: i64,
    pub chunk: i64,
    pub block_n: i64,
    /// The elements of a value, and of a key, that are loaded at once.
    pub columns: i64,
    pub vector: i64,
    /// A key's length in LDS.
    pub depth: i64,
    pub lds_bytes: i64,
}

impl Recurrence {
    pub fn layout(&self, hardware: &Hardware, config: &RecurrenceConfig) -> RecurrenceLayout {
        let (wave, vector): (i64, i64) = (hardware.wave_size, 1 << self.head_dim.trailing_zeros().min(3));
        match *config {
            RecurrenceConfig::Fma { waves, helpers, team, columns, chunk } => {
                let (block_n, unit) = (waves * wave / team * columns, (team * vector.min(4)).max(8));
                let (depth, threads) = (div_ceil(self.head_dim, unit) * unit, (waves + helpers) * wave);
                let lds_bytes = 2 * 4 * (chunk * (depth * (2 + i64::from(self.per_key)) + 2 * block_n + 4) + 4);
                RecurrenceLayout { waves, helpers, threads, team, chunk, block_n, columns, vector, depth, lds_bytes }
            }
            RecurrenceConfig::Mma { waves, helpers } => {
                let (chunk, depth, columns) = (hardware.matrix.block, padded(self.head_dim), self.most_columns);
                let (block_n, threads, team) = (waves * chunk, (waves + SOLVERS + helpers) * wave, wave / chunk);
                let pitch = block_n + 16;
                let lds_bytes = chunk * (2 * (6 * depth + 2 * pitch + 16) + 4 * (pitch + chunk) + 64);
                RecurrenceLayout { waves, helpers, threads, team, chunk, block_n, columns, vector, depth, lds_bytes }
            }
        }
    }

    fn fits(&self, hardware: &Hardware, config: &RecurrenceConfig) -> bool {
        let RecurrenceLayout { helpers, threads, team, chunk, columns, depth, lds_bytes, .. } =
            self.layout(hardware, config);
        // A keeper holds its share of the state, and a helper its share of a chunk's keys and queries.
        let (keys, held) = (depth / team, 2 * chunk * depth / (helpers * hardware.wave_size));
        let (registers, is_possible) = match config {
            RecurrenceConfig::Fma { .. } => (keys * (columns + 2) + 32, true),
            RecurrenceConfig::Mma { .. } => {
                let is_half =
                    self.dtype.is_some_and(|dtype| dtype.is_half() && hardware.matrix.dtypes.contains(&dtype));
                (keys + 72, is_half && self.head_dim % 8 == 0 && self.sharing == 1 && !self.per_key)
            }
        };
        let registers = registers.max(held + 48);
        is_possible
            && lds_bytes <= hardware.lds_per_workgroup
            && registers <= hardware.registers_per_thread
            && hardware.occupancy(threads, lds_bytes, registers) >= 1
    }

    fn usual_team(&self, hardware: &Hardware) -> i64 {
        power_of_two(div_ceil(self.head_dim, USUAL_KEYS)).max(4).min(hardware.wave_size)
    }
}

impl Problem for Recurrence {
    type Config = RecurrenceConfig;
    const FAMILY: &str = "recurrence";

    fn sizes(&self) -> Vec<(&'static str, Expr)> {
        vec![("groups", self.groups.clone()), ("tokens", self.tokens.clone()), ("value_dim", self.value_dim.clone())]
    }

    fn details(&self) -> Vec<String> {
        let flags = [(self.delta, "delta"), (self.per_key, "per_key"), (self.sharing > 1, "shared")]
            .map(|(holds, word)| if holds { word } else { "" }.to_owned());
        let dtype = self.dtype.map_or("mixed".to_owned(), |dtype| dtype.to_string());
        [format!("{dtype} head_dim={}", self.head_dim)].into_iter().chain(flags).collect()
    }

    /// Wider workgroups share more of their operands, as long as one sequence still keeps most compute units busy.
    fn defaults(&self, Machine { hardware, .. }: &Machine) -> Vec<(Expr, RecurrenceConfig)> {
        let for_one = |size: &Expr| size.eval(&vec![1; size.symbols().last().map_or(0, |last| last.id as usize + 1)]);
        let widest = |configs: Vec<RecurrenceConfig>| {
            let fills = |config: &&RecurrenceConfig| {
                let (block_n, value_dim) = (self.layout(hardware, config).block_n, for_one(&self.value_dim));
                block_n < 2 * value_dim
                    && 2 * for_one(&self.groups) * div_ceil(value_dim, block_n) >= hardware.compute_units
            };
            configs.iter().rfind(fills).or(configs.first()).copied()
        };
        let helpers = USUAL_WAVES;
        let mma = powers(2, 8).map(|waves| RecurrenceConfig::Mma { waves, helpers });
        let mma = widest(mma.filter(|config| self.fits(hardware, config)).collect());
        // Left with the few tokens, it mostly moves the state, of which a smaller team reads longer pieces.
        let share = if mma.is_some() && self.usual_team(hardware) > 4 { 2 } else { 1 };
        let (team, waves) = (self.usual_team(hardware) / share, USUAL_WAVES / share);
        let fma = |columns, chunk| RecurrenceConfig::Fma { waves, helpers, team, columns, chunk };
        let longest =
            |columns| powers(1, USUAL_CHUNK).map(|chunk| fma(columns, chunk)).filter(|c| self.fits(hardware, c)).last();
        let fma = widest(powers(1, self.most_columns.min(4)).filter_map(longest).collect()).unwrap_or(fma(1, 1));
        let is_long = (&self.tokens * &self.heads).at_least(&self.groups * FEWEST_MMA_TOKENS);
        mma.map(|mma| (is_long, mma)).into_iter().chain([(1.into(), fma)]).collect()
    }

    fn candidates(&self, hardware: &Hardware, sizes: &[i64]) -> Vec<RecurrenceConfig> {
        let (teams, columns) =
            (powers(2, hardware.wave_size.min(self.head_dim.max(2))), powers(1, self.most_columns.min(4)));
        let fma =
            iproduct!([2, 4, 8], [1, 4], teams, columns, [1, 8, 16]).map(|(waves, helpers, team, columns, chunk)| {
                RecurrenceConfig::Fma { waves, helpers, team, columns, chunk }
            });
        let mma = iproduct!([1, 2, 4, 8], [2, 4, 8]).map(|(waves, helpers)| RecurrenceConfig::Mma { waves, helpers });
        let is_long = sizes[1] >= FEWEST_MMA_TOKENS;
        ranked(fma.chain(mma).filter(|config| self.fits(hardware, config)), |config| match *config {
            RecurrenceConfig::Fma { waves, helpers, team, columns, chunk } => {
                octaves(team, self.usual_team(hardware))
                    + 0.5 * octaves(columns, 2)
                    + octaves(waves, USUAL_WAVES)
                    + 0.4 * octaves(helpers, waves)
                    + octaves(chunk, sizes[1].clamp(1, USUAL_CHUNK))
                    + if is_long { 2.0 } else { 0.0 }
            }
            RecurrenceConfig::Mma { waves, helpers } => {
                0.5 * octaves(waves, USUAL_WAVES) + octaves(helpers, USUAL_WAVES) + if is_long { 0.0 } else { 4.0 }
            }
        })
    }
}
