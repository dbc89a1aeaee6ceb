//! Products and convolutions: `result[g, m, n] = Σ a[g, m, k] · b[g, n, k]`.

use std::ops::Not;

use hip_ep_ir::{DType, Expr};
use hip_ep_program::Hardware;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::dot::DotConfig;
use super::gemv::GemvConfig;
use super::patch::{PatchConfig, Sliding};
use super::rules::{FMA_TILES, NARROW_FMA_TILE, Row};
use super::skinny::SkinnyConfig;
use super::tile::{CHUNK_BYTES, Epilogue, Tile};
use super::{Machine, Problem, Work};

/// A longer epilogue is not worth compiling several times.
const MOST_BATCHED_VALUES: usize = 30;

#[derive(Clone)]
pub struct Gemm {
    pub dtype: DType,
    /// That of `b`, which differs where one operand's bytes are signed and the other's are not.
    pub b_dtype: DType,
    pub groups: Expr,
    pub m: Expr,
    pub n: Expr,
    pub k: Expr,
    pub a: Operand,
    pub b: Operand,
    /// Whether no launch near this one writes `b`.
    pub b_constant: bool,
    /// For each axis along which `a` is a convolution's sliding window, its size and stride.
    pub window: Vec<[i64; 2]>,
    pub sliding: Option<Sliding>,
    pub quantized: Option<Quantized>,
    /// The results that the columns are dealt out to.
    pub ways: i64,
    /// The most neighbouring columns that the epilogue can take at once.
    pub vector: i64,
    pub epilogue: Work,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Operand {
    pub fetch: Fetch,
    /// Whether neighbours in memory are in neighbouring rows.
    pub across: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Fetch {
    /// Its chunks lie in memory as they are.
    #[default]
    Direct,
    /// So they do, but some are zeros.
    Padded,
    /// They are gathered or computed, in registers.
    Computed,
}

/// Block-quantised weights.
#[derive(Clone, Copy)]
pub struct Quantized {
    pub bits: i64,
    /// Whether they are floats and not integers.
    pub floats: bool,
    pub block_size: i64,
    /// The 16-byte units in a row of weights, if that is fixed.
    pub units: Option<i64>,
    /// Whether one number is every block's zero point.
    pub fixed_zero: bool,
    /// If the kernel computes its own row of `a` whenever it has just one, the LDS that this takes.
    pub absorbed_bytes: Option<i64>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(tag = "engine", rename_all = "lowercase")]
pub enum GemmConfig {
    /// In registers, in the type's own precision.
    Fma(TileConfig),
    /// On matrix cores.
    Mma(TileConfig),
    /// On matrix cores, straight from LDS.
    Wgmma(TileConfig),
    /// On matrix cores, from a patch of a convolution's input.
    Patch(PatchConfig),
    Gemv(GemvConfig),
    /// On matrix cores, straight from memory.
    Skinny(SkinnyConfig),
    /// A workgroup for each result.
    Dot(DotConfig),
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct TileConfig {
    pub block_m: i64,
    pub block_n: i64,
    pub block_k: i64,
    /// How waves divide the tile. Without matrix cores only their product counts.
    pub waves_m: i64,
    pub waves_n: i64,
    pub waves_k: i64,
    /// The steps that LDS holds at once.
    pub stages: i64,
    /// The steps that the engine may still be working on when the next begins.
    pub lag: i64,
    /// The rows of tiles that run together.
    pub group_m: i64,
    /// The items whose loads the epilogue waits for together.
    pub epilogue_batch: i64,
    /// The workgroups whose registers must fit a compute unit.
    pub occupancy: i64,
    /// Whether the epilogue takes its sums straight from the accumulators, and not through LDS.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub direct: bool,
    /// Whether the last tiles run first. The kernel before may have left those rows in the cache.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub reversed: bool,
}

/// What follows from a tile's config, for the planner and the kernel alike.
#[derive(Serialize)]
pub struct TileLayout {
    pub threads: i64,
    /// The config's `reversed`, which the kernel needs even where a config leaves it out.
    backwards: bool,
    pub a: Tile,
    pub b: Tile,
    pub epilogue: Epilogue,
    pub lds: Lds,
}

/// Each stage holds a tile of `a` and then one of `b`. The epilogue takes their place.
#[derive(Serialize)]
pub struct Lds {
    pub b_offset: i64,
    pub stage_bytes: i64,
    pub bytes: i64,
}

pub const USUAL_GROUP_M: i64 = 8;

impl Gemm {
    /// Whether it has few columns and a long sum, as a router or a gate has.
    pub(super) fn is_gate(&self) -> bool {
        self.n.never_exceeds(&128.into()) && Expr::from(2048).never_exceeds(&(&self.k * self.element_bytes()))
    }

    /// Of operands that lie as they are, with nothing after it.
    pub fn plain(dtype: DType, [groups, m, n, k]: [Expr; 4]) -> Self {
        let (a, b, window, sliding, quantized, epilogue) = Default::default();
        let (b_dtype, b_constant, ways, vector) = (dtype, true, 1, 1);
        Self { dtype, b_dtype, groups, m, n, k, a, b, b_constant, window, sliding, quantized, ways, vector, epilogue }
    }

    pub fn element_bytes(&self) -> i64 {
        i64::from(self.dtype.bits() / 8)
    }

    pub(super) fn has_matrix_cores(&self, hardware: &Hardware) -> bool {
        hardware.matrix.dtypes.contains(&self.dtype)
    }

    pub fn layout(&self, hardware: &Hardware, c: &TileConfig) -> TileLayout {
        let threads = c.waves_m * c.waves_n * c.waves_k * hardware.wave_size;
        let tile = |rows, operand: Operand| Tile {
            rows,
            row_bytes: c.block_k * self.element_bytes(),
            threads,
            across: operand.across,
            run: 0,
        };
        let (a, b) = (tile(c.block_m, self.a), Tile { run: self.run(c.direct), ..tile(c.block_n, self.b) });
        let pass_rows =
            if self.has_matrix_cores(hardware) { hardware.matrix.block * c.waves_m } else { c.block_m.min(32) };
        let epilogue = Epilogue::new([c.block_m, c.block_n], pass_rows, threads, self.vector);
        let epilogue = Epilogue { slices: c.waves_k, batch: c.epilogue_batch, ..epilogue };
        let stage_bytes = a.bytes() + b.bytes();
        let bytes = match c.direct {
            true => {
                self.k.div_ceil(c.block_k).as_const().map_or(c.stages, |steps| steps.clamp(1, c.stages)) * stage_bytes
            }
            false => (c.stages * stage_bytes).max(epilogue.bytes(self.element_bytes().max(4))),
        };
        let lds = Lds { b_offset: a.bytes(), stage_bytes, bytes };
        TileLayout { threads, backwards: c.reversed, a, b, epilogue, lds }
    }

    pub(super) fn run(&self, direct: bool) -> i64 {
        if direct { self.vector } else { 0 }
    }

    /// Whether the threads of a wave with so many columns can hold whole items of the epilogue.
    pub(super) fn can_finish_directly(&self, hardware: &Hardware, columns: i64) -> bool {
        self.has_matrix_cores(hardware) && self.vector >= 4 && columns % (4 * self.vector) == 0
    }

    /// The neighbouring chunks of quantised weights that a thread expands. They come from one unit and one block.
    pub fn span(&self, q: &Quantized, b: &Tile) -> i64 {
        let run = q.block_size.min(8 * CHUNK_BYTES / q.bits) * self.element_bytes() / CHUNK_BYTES;
        (1 << b.turns().trailing_zeros()).min(b.row_bytes / CHUNK_BYTES).min(run)
    }

    pub fn workgroups(&self, block_m: i64, block_n: i64) -> Expr {
        &self.groups * self.m.div_ceil(block_m) * self.n.div_ceil(block_n)
    }

    /// The most items that the epilogue should wait for together. Without asynchronous copies registers are scarcer.
    pub(super) fn usual_batch(&self, hardware: &Hardware) -> i64 {
        match hardware.async_copies {
            _ if self.epilogue.loads == 0 || self.epilogue.values > MOST_BATCHED_VALUES => 1,
            true => 4,
            false => 2,
        }
    }

    /// The config of a tile, with the usual epilogue.
    pub(super) fn fit(&self, hardware: &Hardware, row: &Row) -> TileConfig {
        let ([block_m, block_n], [waves_m, waves_n, waves_k], Row { stages, lag, .. }) = (row.block, row.waves, *row);
        let (block_k, group_m) = (row.row_bytes / self.element_bytes(), USUAL_GROUP_M);
        let c = TileConfig {
            block_m,
            block_n,
            block_k,
            waves_m,
            waves_n,
            waves_k,
            stages,
            lag,
            group_m,
            epilogue_batch: 1,
            occupancy: 1,
            direct: false,
            reversed: false,
        };
        let (layout, batch) = (self.layout(hardware, &c), self.usual_batch(hardware));
        // An epilogue must not take the registers of a second workgroup for which LDS has room.
        let is_greedy = if self.quantized.is_some() { row.warpgroups } else { batch > 1 };
        let is_capped = hardware.needs_register_caps && is_greedy && self.has_matrix_cores(hardware);
        let occupancy = if is_capped { hardware.occupancy(layout.threads, layout.lds.bytes, 1).clamp(1, 2) } else { 1 };
        let occupancy = if row.occupancy > 0 { row.occupancy } else { occupancy };
        // Short vectors make more items, and where few threads share a compute unit there are registers for them.
        let is_sparse = layout.threads * occupancy <= 256;
        let has_room = batch > 2 && self.vector <= 4 && is_sparse;
        let direct = row.direct && waves_k == 1 && self.can_finish_directly(hardware, block_n / waves_n);
        // A direct epilogue's sums are in registers already.
        let times = match (direct && batch > 2, is_sparse) {
            (true, true) => 3,
            (true, false) if self.epilogue.loads <= 2 && row.warpgroups => 2,
            _ => 1 + i64::from(has_room),
        };
        TileConfig { epilogue_batch: layout.epilogue.largest_batch(times * batch), occupancy, direct, ..c }
    }

    pub(super) fn on_engine(&self, hardware: &Hardware, warpgroups: bool, config: TileConfig) -> GemmConfig {
        match self.has_matrix_cores(hardware) {
            true if warpgroups => GemmConfig::Wgmma(config),
            true => GemmConfig::Mma(config),
            false => GemmConfig::Fma(config),
        }
    }

    /// The largest tile that is mostly filled and gives every compute unit more than one workgroup. Each tile expands
    /// quantised weights anew, so there it is enough to keep most units busy.
    fn default_tiles(&self, machine @ Machine { hardware, rules }: &Machine) -> Vec<(Expr, Row)> {
        let quantized = self.quantized.is_some();
        let rules = if self.dtype.is_byte() { rules.without_warpgroups() } else { rules };
        let (lone, table): (&[Row], _) = match self.has_matrix_cores(hardware) {
            true => (if quantized { &[] } else { rules.lone_tiles }, rules.tiles),
            false => (&[], &FMA_TILES[usize::from(self.dtype.bits() == 64)..]),
        };
        let fixed = [&self.groups, &self.m, &self.n].iter().all(|size| size.as_const().is_some());
        // No more stages than steps can fill.
        let trimmed = |row: &Row| {
            let steps = self.k.div_ceil(row.row_bytes / self.element_bytes()).as_const().unwrap_or(row.stages);
            Row { stages: row.stages.min(steps.max(2) + 1 + row.lag), ..*row }
        };
        let narrow = if self.has_matrix_cores(hardware) { rules.narrow_tile } else { NARROW_FMA_TILE };
        let is_narrow = !quantized && self.n.never_exceeds(&narrow.block[1].into());
        // The ratings of pipelined tiles say nothing of products that only stream their rows.
        if let Some((row, _)) = self.balanced_tile(machine).filter(|_| !(is_narrow && hardware.async_copies)) {
            return vec![(1.into(), trimmed(&row))];
        }
        // Requantising makes epilogues long and various, so bytes get fewer kernels for each.
        let is_compiled = |row: &&Row| fixed || (row.general && !(self.dtype.is_byte() && row.block[0] > 64));
        let count = |row: &Row| self.workgroups(row.block[0], row.block[1]);
        let is_alone = |row: &Row| count(row).less_than(hardware.compute_units + 1);
        let is_filled = |row: &Row| self.m.at_least(row.block[0] / 2 + 1).and(self.n.at_least(row.block[1] / 2 + 1));

        let enough = hardware.compute_units * if quantized { 15 } else { 28 } / 20;
        let shared = |row: &Row| (is_filled(row).and(count(row).at_least(enough)), *row);
        let mut choices: Vec<(Expr, Row)> = table.iter().filter(is_compiled).map(shared).collect();
        // With one step in flight, a gate's time is that of its steps.
        let deep = rules.deep_tile.filter(|_| !quantized && self.has_matrix_cores(hardware));
        match (choices.last_mut(), deep) {
            (Some((_, smallest)), Some(deep)) if self.is_gate() => *smallest = deep,
            // With one stage and twice the waves, the code that fetches is a third as long, and compiles sooner.
            (Some((_, smallest)), Some(deep)) if self.dtype.is_byte() => *smallest = Row { row_bytes: 256, ..deep },
            _ => {}
        }
        if is_narrow {
            choices.insert(0, (self.m.at_least(narrow.block[0]).and(count(&narrow).at_least(enough)), narrow));
        }
        if let [(when, row), ..] = &choices[..]
            && quantized
            && row.warpgroups
        {
            // Alone on its compute unit, a tile has room for another stage, and nothing else to hide its loads behind.
            choices.insert(0, (when.and(is_alone(row)), Row { stages: row.stages + 1, ..*row }));
        }
        let alone = |(position, row): (usize, &Row)| {
            let filled = if position == 0 { 1.into() } else { is_filled(row) };
            (filled.and(is_alone(row)), trimmed(row))
        };
        lone.iter().filter(is_compiled).enumerate().map(alone).chain(choices).collect()
    }
}

impl Problem for Gemm {
    type Config = GemmConfig;
    const FAMILY: &str = "gemm";

    fn sizes(&self) -> Vec<(&'static str, Expr)> {
        [("groups", &self.groups), ("m", &self.m), ("n", &self.n), ("k", &self.k)]
            .map(|(name, size)| (name, size.clone()))
            .into()
    }

    fn details(&self) -> Vec<String> {
        let operand = |name: &str, Operand { fetch, across }: Operand| match (fetch, across) {
            (Fetch::Direct, _) => String::new(),
            (Fetch::Padded, _) => format!("{name}=padded"),
            (Fetch::Computed, false) => format!("{name}=computed"),
            (Fetch::Computed, true) => format!("{name}=across"),
        };
        let mut words = vec![self.dtype.to_string(), operand("a", self.a), operand("b", self.b)];
        words.extend(self.b_constant.then(|| "weights".to_owned()));
        for (name, part) in [("window", 0), ("stride", 1)].into_iter().filter(|_| !self.window.is_empty()) {
            let numbers: Vec<String> = self.window.iter().map(|axis| axis[part].to_string()).collect();
            words.push(format!("{name}={}", numbers.join("x")));
        }
        if let Some(q) = self.quantized {
            words.push(format!("bits={} block_size={}", q.bits, q.block_size));
            words.extend(q.floats.then(|| "floats".to_owned()));
            words.extend((!q.fixed_zero).then(|| "zero_points".to_owned()));
            words.extend(q.absorbed_bytes.map(|_| "absorbing".to_owned()));
        }
        words.extend([format!("ways={} vector={}", self.ways, self.vector), self.epilogue.word()]);
        words
    }

    fn defaults(&self, machine: &Machine) -> Vec<(Expr, GemmConfig)> {
        let hardware = &machine.hardware;
        let tiled = |(condition, row): (Expr, Row)| {
            (condition, self.on_engine(hardware, row.warpgroups, self.fit(hardware, &row)))
        };
        let streamed = self.default_gemvs(machine).into_iter().map(|(condition, c)| (condition, GemmConfig::Gemv(c)));
        let skinny = self.default_skinny(machine).into_iter().map(|(condition, c)| (condition, GemmConfig::Skinny(c)));
        let patch = self.default_patch(machine).map(|(condition, c)| (condition, GemmConfig::Patch(c)));
        streamed
            .chain(skinny)
            .chain(self.default_dot(hardware).map(|(condition, c)| (condition, GemmConfig::Dot(c))))
            .chain(patch)
            .chain(super::reachable(self.default_tiles(machine)).into_iter().map(tiled))
            .collect()
    }

    fn candidates(&self, hardware: &Hardware, sizes: &[i64]) -> Vec<GemmConfig> {
        let streamed = self.gemv_candidates(hardware, sizes[1]).into_iter().map(GemmConfig::Gemv);
        let skinny = self.skinny_candidates(hardware, sizes[1]).into_iter().map(GemmConfig::Skinny);
        let patches = self.patch_candidates(hardware, sizes).into_iter().map(GemmConfig::Patch);
        let dots = self
            .dot_candidates(hardware)
            .into_iter()
            .filter(|_| sizes[1] <= 4 * super::dot::MOST_ROWS)
            .map(GemmConfig::Dot);
        let tiled = dots.interleave(self.tile_candidates(hardware, sizes)).interleave(patches);
        match sizes[1] {
            ..2 => streamed.chain(skinny).chain(tiled).collect(),
            2..=super::skinny::MOST_ROWS => skinny.interleave(tiled).interleave(streamed).collect(),
            _ => tiled.chain(skinny).chain(streamed).collect(),
        }
    }

    fn is_legal(&self, hardware: &Hardware, config: &GemmConfig, sizes: &[i64]) -> bool {
        match config {
            GemmConfig::Gemv(config) => self.gemv_candidates(hardware, sizes[1]).contains(config),
            GemmConfig::Skinny(config) => self.skinny_candidates(hardware, sizes[1]).contains(config),
            GemmConfig::Dot(config) => self.dot_candidates(hardware).contains(config),
            GemmConfig::Patch(config) => self.patch_candidates(hardware, sizes).contains(config),
            GemmConfig::Fma(c) | GemmConfig::Mma(c) | GemmConfig::Wgmma(c) => {
                let alike =
                    self.tiles(hardware).filter(|row| row.block == [c.block_m, c.block_n] && row.stages == c.stages);
                alike
                    .flat_map(|row| self.configs(hardware, row))
                    .any(|(warpgroups, c)| self.on_engine(hardware, warpgroups, c) == *config)
            }
        }
    }

    /// Whatever the tile, that engine adds each result's products one by one, in order. Sums of bytes are exact.
    fn can_stand_in(&self, other: &GemmConfig, config: &GemmConfig) -> bool {
        self.dtype.is_byte()
            || [other, config].iter().all(|config| matches!(config, GemmConfig::Fma(c) if c.waves_k == 1))
    }

    fn applies(&self, config: &GemmConfig, sizes: &[Expr]) -> Expr {
        match config {
            GemmConfig::Gemv(GemvConfig { block_m: 1, .. }) => sizes[1].less_than(2),
            _ if self.quantized.is_some_and(|q| q.absorbed_bytes.is_some()) => sizes[1].at_least(2),
            GemmConfig::Gemv(_) => sizes[1].at_least(2),
            _ => 1.into(),
        }
    }
}
