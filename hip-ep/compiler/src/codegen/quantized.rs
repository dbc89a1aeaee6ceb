//! Contractions with block-quantised weights, which are never expanded in memory.
//!
//! A few rows are bound by the bytes of the weights, and stream them through `kernels/quantized_rows.hip`. More
//! rows use the ordinary tiles, into which each chunk of weights is expanded on its way.

use hip_ep_ir::{Expr, Node};

use super::contract::{finisher, tiled};
use super::emitter::Emitter;
use super::scalar::storage_type;
use super::source::{Generated, Shape};
use super::{Fused, reachable, tiles};

const THREADS: i64 = 128;
/// The columns over which a team reuses the activations that it has loaded.
const COLUMNS: i64 = 4;
/// Up to this many rows, streaming the weights once for every four beats the smallest tile.
const MOST_STREAMED_ROWS: i64 = 8;

enum Way {
    Streamed(i64),
    Tiled(tiles::Tile),
}

pub fn generate(fused: &Fused<'_>, node: &Node, bits: u32, block: u32) -> Vec<Generated> {
    let (space, a) = (&fused.kernel.space, fused.ty(node.inputs[0]));
    let streamed =
        [(space[1].less_than(2), Way::Streamed(1)), (space[1].less_than(MOST_STREAMED_ROWS + 1), Way::Streamed(4))];
    let tiles = tiles::choose(fused.target, a.dtype, space).into_iter().map(|(when, tile)| (when, Way::Tiled(tile)));
    let packing = format!("{}, {bits}, {block}", storage_type(a.dtype));
    let fetch_b = |e: &mut Emitter<'_, '_>, depth: i64| {
        weights(e, node, (i64::from(128 / a.dtype.bits() * bits) / 32).max(1));
        let length = e.index(&a.shape[2]);
        e.braces("auto fetch_b = [&](Index g, Index row, Index step, Index chunk) LAMBDA", ";", |e| {
            e.line(format!(
                "return quantized_chunk<{packing}, Index>(g, row, step * {depth}, chunk, {length}, words, scale, zero);"
            ));
        });
        false
    };
    let variant = |(condition, way)| match way {
        Way::Streamed(rows) => stream(fused, node, &packing, rows, condition),
        Way::Tiled(tile) => {
            tiled(fused, node, tile, condition, Some(include_str!("../kernels/quantized_tiles.hip")), fetch_b)
        }
    };
    reachable(streamed.into_iter().chain(tiles)).into_iter().map(variant).collect()
}

/// Writes the functions that give `count` words of weights, and a block's scale and zero point.
fn weights(e: &mut Emitter<'_, '_>, node: &Node, count: i64) {
    for (name, operand, width) in [("words", 1, count), ("scale", 2, 1), ("zero", 3, 1)] {
        e.accessor(name, node.inputs[operand], width);
    }
}

fn stream(fused: &Fused<'_>, node: &Node, packing: &str, rows: i64, condition: Expr) -> Generated {
    let (space, a) = (&fused.kernel.space, fused.ty(node.inputs[0]));
    let units = fused.ty(node.inputs[1]).shape[2].div_floor(4);
    // The largest team that leaves few of its threads idle in its last turn.
    let busy = |&team: &i64| units.as_const().is_some_and(|units| (units + team - 1) / team * team * 4 <= units * 5);
    let team = [128, 64, 32, 16, 8].into_iter().find(busy).unwrap_or(4);

    let mut e = Emitter::new(fused);
    e.accessor("activations", node.inputs[0], i64::from(128 / a.dtype.bits()));
    weights(&mut e, node, 4);
    finisher(&mut e, node, 1);
    let sizes: Vec<String> = space.iter().chain([&units]).map(|size| e.index(size)).collect();
    let constant = fused.is_constant(&node.inputs[1..]);
    let parameters = format!("{packing}, {rows}, {COLUMNS}, {team}, {THREADS}, {constant}, Index");
    e.line(format!("stream_weights<{parameters}>({}, activations, words, scale, zero, finish);", sizes.join(", ")));

    let workgroups = &space[0] * space[1].div_ceil(rows) * space[2].div_ceil(COLUMNS * THREADS / team);
    let shape = Shape::new(format!("gemv_{}_{rows}", storage_type(a.dtype)), THREADS, workgroups);
    e.finish(Shape { templates: vec![include_str!("../kernels/quantized_rows.hip")], awaits: true, condition, ..shape })
}
