//! The tile shapes of contractions, and the rule that chooses among them.

use hip_ep_ir::{DType, Expr};
use hip_ep_program::{Target, Vendor};

use super::reachable;

#[derive(Clone, Copy, Debug)]
pub struct Tile {
    pub rows: i64,
    pub columns: i64,
    /// The bytes of each row of an operand that one step takes.
    pub depth_bytes: i64,
    /// How waves divide the rows, the columns and the depth. Tiles without matrix cores have 256 threads.
    pub waves: [i64; 3],
    /// The steps that shared memory holds at once.
    pub stages: i64,
    /// Whether it uses Hopper's instructions, which take four waves each.
    pub warpgroups: bool,
    /// The steps that those instructions may still be working on when the next begins.
    pub lag: i64,
    /// Whether it is among the few that are compiled when the choice depends on dynamic sizes.
    general: bool,
}

const fn tile(rows: i64, columns: i64, depth_bytes: i64, waves: [i64; 3], stages: i64, general: bool) -> Tile {
    Tile { rows, columns, depth_bytes, waves, stages, warpgroups: false, lag: 0, general }
}

// Each table runs from the tile that reuses most to the one that spreads a small product furthest.

const AMD_MATRIX: &[Tile] = &[
    tile(128, 128, 64, [4, 2, 1], 2, true),
    tile(128, 64, 64, [4, 1, 1], 2, false),
    tile(64, 64, 64, [2, 2, 1], 2, true),
    tile(32, 32, 128, [2, 2, 1], 2, false),
    tile(16, 32, 256, [1, 2, 2], 2, true),
];

const NVIDIA_MATRIX: &[Tile] = &[
    tile(128, 128, 128, [2, 4, 1], 3, true),
    tile(128, 64, 128, [4, 2, 1], 3, false),
    tile(64, 64, 128, [2, 2, 2], 4, true),
    tile(32, 32, 256, [2, 1, 4], 4, true),
];

const HOPPER_MATRIX: &[Tile] = &[
    Tile { warpgroups: true, ..tile(128, 128, 128, [8, 1, 1], 3, true) },
    Tile { warpgroups: true, ..tile(64, 128, 128, [4, 1, 1], 3, false) },
    Tile { warpgroups: true, ..tile(128, 64, 128, [8, 1, 1], 3, false) },
    Tile { warpgroups: true, ..tile(64, 64, 128, [4, 1, 1], 4, true) },
    tile(32, 32, 256, [2, 1, 4], 4, true),
    tile(16, 32, 256, [1, 2, 4], 6, true),
];

/// These come first, and run the other way: the smallest of which each processor gets at most one. A small product's
/// time is that of the bytes that one processor fetches, and a tile that is alone has all shared memory to fetch into.
const HOPPER_LONE: &[Tile] = &[
    tile(16, 32, 256, [1, 2, 4], 8, true),
    tile(32, 32, 256, [2, 1, 4], 12, true),
    tile(32, 64, 256, [2, 2, 2], 8, false),
    tile(32, 96, 256, [2, 2, 2], 7, true),
    Tile { warpgroups: true, lag: 1, ..tile(64, 64, 128, [4, 1, 1], 8, false) },
    Tile { warpgroups: true, lag: 1, ..tile(128, 64, 128, [8, 1, 1], 7, false) },
    Tile { warpgroups: true, lag: 1, ..tile(128, 128, 128, [8, 1, 1], 6, false) },
    Tile { warpgroups: true, lag: 1, ..tile(128, 192, 128, [8, 1, 1], 5, true) },
];

const REGISTERS: &[Tile] = &[
    tile(128, 128, 64, [8, 1, 1], 2, false),
    tile(64, 64, 64, [8, 1, 1], 2, true),
    tile(16, 32, 256, [8, 1, 1], 2, true),
];

impl Tile {
    pub fn threads(&self) -> i64 {
        self.waves.iter().product::<i64>() * 32
    }

    /// The workgroups that a result of shape `[g, m, n]` takes.
    pub fn count(&self, shape: &[Expr]) -> Expr {
        &shape[0] * shape[1].div_ceil(self.rows) * shape[2].div_ceil(self.columns)
    }

    /// Whether such a result has more than half of its rows and of its columns.
    fn is_filled(&self, shape: &[Expr]) -> Expr {
        shape[1].at_least(self.rows / 2 + 1).and(shape[2].at_least(self.columns / 2 + 1))
    }
}

/// The tiles to compile for a result of shape `[g, m, n]`, each with the condition under which it is the choice:
/// the largest that is mostly filled and gives every part of the chip more than one workgroup. Each tile
/// expands `quantized` weights anew, so there it is enough to keep most parts busy.
pub fn choose(target: &Target, dtype: DType, shape: &[Expr], depth: &Expr, quantized: bool) -> Vec<(Expr, Tile)> {
    let (lone, table): (&[Tile], _) = match target.vendor() {
        _ if dtype.bits() == 64 => (&[], &REGISTERS[1..]),
        _ if !dtype.is_half() => (&[], REGISTERS),
        Vendor::Amd => (&[], AMD_MATRIX),
        Vendor::Nvidia if target.generation() == 90 => (if quantized { &[] } else { HOPPER_LONE }, HOPPER_MATRIX),
        Vendor::Nvidia => (&[], NVIDIA_MATRIX),
    };
    let (fixed, processors) = (shape.iter().all(|size| size.as_const().is_some()), i64::from(target.compute_units()));
    let is_compiled = |tile: &&Tile| fixed || tile.general;
    let is_alone = |tile: &Tile| tile.count(shape).less_than(processors + 1);

    let enough = processors * if quantized { 15 } else { 28 } / 20;
    let shared = |&tile: &Tile| (tile.is_filled(shape).and(tile.count(shape).at_least(enough)), tile);
    let mut choices: Vec<(Expr, Tile)> = table.iter().filter(is_compiled).map(shared).collect();
    if let [(when, tile), ..] = &choices[..]
        && quantized
        && tile.warpgroups
    {
        // Alone on its processor, a tile has room for another stage, and nothing else to hide its loads behind.
        choices.insert(0, (when.and(is_alone(tile)), Tile { stages: tile.stages + 1, ..*tile }));
    }
    let alone = |(position, tile): (usize, &Tile)| {
        let steps = depth.div_ceil(tile.depth_bytes / 2).as_const().unwrap_or(tile.stages);
        let filled = if position == 0 { 1.into() } else { tile.is_filled(shape) };
        (filled.and(is_alone(tile)), Tile { stages: tile.stages.min(steps.max(2) + 1 + tile.lag), ..*tile })
    };
    reachable(lone.iter().filter(is_compiled).enumerate().map(alone).chain(choices))
}
