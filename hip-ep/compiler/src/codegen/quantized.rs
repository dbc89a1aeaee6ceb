//! Contractions with block-quantised weights, which are never expanded in memory.
//!
//! A few rows are bound by the bytes of the weights, and stream them through `kernels/quantized_rows.hip`. More
//! rows use the ordinary tiles, into which each chunk of weights is expanded on its way.

use hip_ep_ir::{Expr, Node, Op};
use hip_ep_program::Vendor;

use super::contract::{extents, finisher, tiled};
use super::emitter::Emitter;
use super::scalar::storage_type;
use super::source::{Generated, Shape};
use super::{Fused, reachable, rows, tiles};

const THREADS: i64 = 256;
/// The workgroups that each part of the chip should get.
const AMD_RESIDENT: i64 = 4;
const NVIDIA_RESIDENT: i64 = 2;
/// Up to this many rows, streaming the weights once for every four beats the smallest tile.
const MOST_STREAMED_ROWS: i64 = 8;
/// What a workgroup keeps in its 48 KB of shared memory: a row of activations, the sums of each run of each row, and
/// for each row the sums of slices.
const MOST_STAGED_BYTES: i64 = 32 << 10;
const MOST_RUNS: i64 = 1024;
const MOST_SLICES: i64 = 128;

enum Way {
    /// So many rows at once, with the sizes that [`streamable`] gives.
    Streamed(i64, (i64, i64)),
    Tiled(tiles::Tile),
}

/// The units of 16 bytes in a row of weights, and the columns, if the weights can be streamed.
fn streamable(fused: &Fused<'_>, node: &Node) -> Option<(i64, i64)> {
    let (words, Op::QuantizedContract { bits, block }) = (&fused.ty(node.inputs[1]).shape, &node.op) else {
        return None;
    };
    let (units, columns) = (words[2].as_const()? / 4, words[1].as_const()?);
    (1..=MOST_RUNS).contains(&(units * i64::from(128 / bits / block).max(1))).then_some((units, columns))
}

/// Whether a product's kernel can compute for itself, when it has one row, the only result of `producer`. Each
/// workgroup then repeats that work, which for a normalisation costs less than a launch.
pub fn can_absorb(fused: &Fused<'_>, producer: &Fused<'_>) -> bool {
    let product = fused.nodes().iter().find(|node| matches!(node.op, Op::QuantizedContract { .. }));
    let (Some(product), [row], [rows, length]) = (product, &producer.node.outputs[..], &producer.kernel.space[..])
    else {
        return false;
    };
    let (row, space) = (producer.ty(*row), &fused.kernel.space);
    streamable(fused, product).is_some()
        && rows::runs_along(producer)
        && space[0].is(1)
        && space[1] == *rows
        && !rows.less_than(2).is(0)
        && row.count() == rows * length
        && length.as_const().is_some_and(|length| row.dtype.bytes(length as u64) <= MOST_STAGED_BYTES as u64)
        && !fused.reads(&product.inputs[1..], |operand| fused.node.inputs[operand] == producer.node.outputs[0])
}

pub fn generate(fused: &Fused<'_>, node: &Node, bits: u32, block: u32) -> Vec<Generated> {
    let (space, a) = (extents(fused, node), fused.ty(node.inputs[0]));
    let streamed = streamable(fused, node).into_iter().flat_map(|sizes| {
        [(2, 1), (MOST_STREAMED_ROWS + 1, 4)].map(|(end, rows)| (space[1].less_than(end), Way::Streamed(rows, sizes)))
    });
    let tiles = tiles::choose(fused.target, a.dtype, &space, &a.shape[2], true)
        .into_iter()
        .map(|(when, tile)| (when, Way::Tiled(tile)));
    let packing = format!("{}, {bits}, {block}", storage_type(a.dtype));
    let variant = |(condition, way)| match way {
        Way::Streamed(rows, sizes) => stream(fused, node, (bits, block), sizes, rows, condition),
        Way::Tiled(tile) => {
            // A thread's chunks come from one unit and one block.
            let (count, run) = (i64::from(128 / a.dtype.bits()), i64::from(block.min(128 / bits)));
            let span =
                (tile.columns * tile.depth_bytes / 16 / tile.threads()).min(tile.depth_bytes / 16).min(run / count);
            let fetch_b = |e: &mut Emitter<'_, '_>, _| {
                e.accessor("words", node.inputs[1], (span * count * i64::from(bits) / 32).max(1));
                e.accessor("scale", node.inputs[2], 1);
                e.accessor("zero", node.inputs[3], 1);
                let length = e.index(&a.shape[2]);
                e.line(format!(
                    "auto fetch_b = quantized_weights<{packing}, {span}, Index>({length}, words, scale, zero);"
                ));
                false
            };
            tiled(fused, node, tile, condition, Some(include_str!("../kernels/quantized_tiles.hip")), fetch_b)
        }
    };
    reachable(streamed.chain(tiles)).into_iter().map(variant).collect()
}

/// The tiles of eight columns that a workgroup takes, and the turns in a slice. A `light` turn takes few registers.
fn shares(fused: &Fused<'_>, units: i64, columns: i64, light: bool) -> (i64, i64) {
    let nvidia = fused.target.vendor() == Vendor::Nvidia;
    let count = |whole: i64, part: i64| (whole + part - 1) / part;
    let workgroups = i64::from(fused.target.compute_units()) * if nvidia { NVIDIA_RESIDENT } else { AMD_RESIDENT };
    let tiles = count(count(columns, 8), workgroups).max(1);
    let depth = match tiles * count(units, 16) {
        // With all their registers in use, workgroups that start early cannot crowd onto a few processors.
        _ if nvidia && light => 8,
        // Shorter slices give every wave some work.
        slices if slices < THREADS / 32 => 2,
        _ => 4,
    };
    (tiles.min(MOST_SLICES / count(units, 4 * depth)), depth)
}

fn stream(
    fused: &Fused<'_>,
    node: &Node,
    (bits, block): (u32, u32),
    (units, columns): (i64, i64),
    rows: i64,
    condition: Expr,
) -> Generated {
    let (space, a) = (extents(fused, node), fused.ty(node.inputs[0]));
    let (ty, width) = (storage_type(a.dtype), i64::from(128 / a.dtype.bits()));
    let mut e = Emitter::new(fused);
    let staged = a.shape[2].div_floor(width).as_const().filter(|chunks| rows == 1 && chunks * 16 <= MOST_STAGED_BYTES);
    match (fused.absorbed.filter(|_| rows == 1), staged) {
        (Some(producer), _) => {
            let call = e.absorb(rows::one_row(producer, THREADS));
            e.line(format!("auto prepare = [&](Index) LAMBDA {{ {call}; barrier(); }};"));
            e.accessor("activations", node.inputs[0], width);
        }
        (None, Some(chunks)) => {
            e.accessor("row", node.inputs[0], width);
            e.line(format!("SHARED Pack<{ty}, {width}> staged[{chunks}];"));
            e.line(format!(
                "auto prepare = [&](Index g) LAMBDA {{ stage_row<{chunks}, {THREADS}>(staged, g, row); }};"
            ));
            e.line(format!(
                "auto activations = [&](Index, Index, Index at) LAMBDA {{ return load_pack<{width}>(staged[at].at); }};"
            ));
        }
        (None, None) => {
            e.line("auto prepare = [&](Index) LAMBDA {};");
            e.accessor("activations", node.inputs[0], width);
        }
    }
    let (unit, block) = (i64::from(128 / bits), i64::from(block));
    let (tiles, depth) =
        shares(fused, units, columns, rows == 1 && block >= unit && e.literal(node.inputs[3]).is_some());
    // By group, tile, column in it, slice, turn in it, unit in that and run, each address is a plain sum.
    let mut extents = vec![space[0].clone(), space[2].div_ceil(8)];
    extents.extend([8, (units + 4 * depth - 1) / (4 * depth), depth, 4, (unit / block).max(1)].map(Expr::from));
    let place = |at: &[Expr], last: Expr| vec![at[0].clone(), &at[1] * 8 + &at[2], last];
    let number = |at: &[Expr]| (&at[3] * depth + &at[4]) * 4 + &at[5];
    e.accessor_by("words", node.inputs[1], 4, &extents[..6], |at| place(at, number(at) * 4));
    for (name, operand) in [("scale", node.inputs[2]), ("zero", node.inputs[3])] {
        e.accessor_by(name, operand, 1, &extents, |at| place(at, (number(at) * unit).div_floor(block) + &at[6]));
    }
    let ways = finisher(&mut e, node, 1);
    let sizes = [&space[0], &space[1]].map(|size| e.index(size)).join(", ");
    let constant = fused.is_constant(&node.inputs[1..]);
    let parameters = format!(
        "{ty}, {bits}, {block}, {units}, {columns}, {rows}, {ways}, {tiles}, {depth}, {THREADS}, {constant}, Index"
    );
    e.line(format!("stream_weights<{parameters}>({sizes}, prepare, activations, words, scale, zero, finish);"));

    let workgroups = &space[0] * space[1].div_ceil(rows) * space[2].div_ceil(8 * tiles);
    let shape = Shape { resident: NVIDIA_RESIDENT, ..Shape::new(format!("gemv_{ty}_{rows}"), THREADS, workgroups) };
    e.finish(Shape { templates: vec![include_str!("../kernels/quantized_rows.hip")], awaits: true, condition, ..shape })
}
