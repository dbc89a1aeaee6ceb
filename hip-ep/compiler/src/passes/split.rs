//! Splits reductions and scans of a few long rows into steps that each use the whole chip, and read memory in order.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use hip_ep_ir::{Atom, Combine, Expr, Graph, Node, Op, Piece, TensorType, ValueId};

use super::rewrite::{Rewriter, rewrite};
use crate::analysis::{LONGEST_INDEX, index_length, is_one_to_one, source_coordinates};

/// For rows that lie one after another.
const MOST_ROWS: i64 = 64;
const SHORTEST_ROW: i64 = 1 << 16;
const PARTS: i64 = 128;
/// Where the last axis and the others have such lengths, each step takes its own.
const LAST_AXES: RangeInclusive<i64> = 256..=8192;
const OUTER_AXES: RangeInclusive<i64> = 512..=16384;
/// For rows that are interleaved, as channels are. The first step should have about this many totals.
const INTERLEAVED_TOTALS: i64 = 1 << 17;
const MOST_INTERLEAVED_PARTS: i64 = 512;
const SHORTEST_PART: i64 = 32;
/// The stretch of a row that one workgroup scans.
const SCANNED: i64 = 4096;
/// The values that are looked at for the order of an operand in memory.
const MOST_VISITED: usize = 64;

pub fn run(graph: &mut Graph) {
    rewrite(graph, |r, node| match node.op {
        Op::Reduce { combine, axes } => interleaved(r, node, combine).or_else(|| consecutive(r, node, combine, axes)),
        Op::Scan(combine) => scan(r, node, combine),
        _ => None,
    });
}

/// A tensor of `shape` that has `source[index]` where `condition` holds, and the fold's identity elsewhere.
fn padded(r: &mut Rewriter<'_>, source: ValueId, combine: Combine, shape: &[Expr], piece: Piece) -> ValueId {
    let dtype = r.graph.tensor(source).dtype;
    let identity = r.filled(dtype, combine.identity(dtype), &[]);
    let pieces = vec![piece, Piece { condition: 1.into(), index: Vec::new() }];
    r.insert(Op::Join(pieces), &[source, identity], TensorType::new(dtype, shape))
}

fn reduced(r: &mut Rewriter<'_>, source: ValueId, combine: Combine, axes: usize) -> ValueId {
    let TensorType { dtype, shape } = r.graph.tensor(source).clone();
    r.insert(Op::Reduce { combine, axes }, &[source], TensorType::new(dtype, &shape[..shape.len() - axes]))
}

/// The dimensions that a reduction keeps, and the length of its rows.
fn rows_of(r: &Rewriter<'_>, node: &Node) -> (Vec<Expr>, Expr) {
    let kept = r.graph.tensor(node.outputs[0]).shape.clone();
    let length = Expr::product(&r.graph.tensor(node.inputs[0]).shape[kept.len()..]);
    (kept, length)
}

fn flattened(r: &mut Rewriter<'_>, node: &Node) -> ValueId {
    let (kept, length) = rows_of(r, node);
    let ty = TensorType::new(r.graph.tensor(node.inputs[0]).dtype, [kept, vec![length]].concat());
    r.insert(Op::Reshape, &node.inputs, ty)
}

fn consecutive(r: &mut Rewriter<'_>, node: &Node, combine: Combine, axes: usize) -> Option<ValueId> {
    let (kept, length) = rows_of(r, node);
    let rows = Expr::product(&kept).as_const()?;
    // A dynamic length is taken to be long if it spans a whole tensor of several dimensions.
    if rows > MOST_ROWS || length.as_const().map_or(rows > 1 || axes < 2, |length| length < SHORTEST_ROW) {
        return None;
    }
    // Whatever computed the last axis, such as a normalisation, may be able to fold it too.
    let last = r.graph.tensor(node.inputs[0]).shape.last()?.as_const().filter(|last| LAST_AXES.contains(last));
    if last.zip(length.as_const()).is_some_and(|(last, length)| OUTER_AXES.contains(&(length / last))) {
        let partial = reduced(r, node.inputs[0], combine, 1);
        return Some(reduced(r, partial, combine, axes - 1));
    }
    let shape = [&kept[..], &[PARTS.into(), length.div_ceil(8 * PARTS) * 8]].concat();
    let (at, flat) = (Expr::coordinates(&shape), flattened(r, node));
    let (row, part) = at.split_at(kept.len());
    let position = Expr::offset(part, &shape[kept.len()..]);
    let piece = Piece { condition: position.less_than(length), index: [row, &[position]].concat() };
    let parted = padded(r, flat, combine, &shape, piece);
    let partial = reduced(r, parted, combine, 1);
    Some(reduced(r, partial, combine, 1))
}

/// Where each row is one channel or a few neighbouring ones, each channel is first reduced over a part of the pixels.
fn interleaved(r: &mut Rewriter<'_>, node: &Node, combine: Combine) -> Option<ValueId> {
    let (kept, length) = rows_of(r, node);
    let (groups, outer) = kept.split_last()?;
    // Only the batch may be dynamic, and is then taken to be small.
    let rows = Expr::product(&kept[usize::from(!outer.is_empty() && kept[0].as_const().is_none())..]).as_const()?;
    let members = channels_of_a_row(r, node).filter(|_| length.range().1 >= 1024)?;
    let pixels = length.divide_exactly(&members.into())?;
    let most_parts = (INTERLEAVED_TOTALS / (rows * members).max(1)).min(MOST_INTERLEAVED_PARTS);
    if most_parts < 8 {
        return None;
    }
    let (parts, shortest) = match (Expr::product(&kept).as_const(), pixels.as_const()) {
        // With a fixed number of parts, each step needs only one kernel for every length.
        (Some(_), None) => (Expr::from(most_parts / 4), 4),
        _ => (pixels.div_ceil(SHORTEST_PART).minimum(most_parts).maximum(1), 1),
    };
    let part = pixels.div_ceil(&parts).maximum(shortest);
    let shape = [outer, &[parts, groups.clone(), members.into(), part.clone()]].concat();
    let (at, flat, first) = (Expr::coordinates(&shape), flattened(r, node), outer.len());
    let pixel = &at[first] * part + &at[first + 3];
    // The remainder shows that no pixel reaches into the next channel.
    let index = [&at[..first], &[at[first + 1].clone(), &at[first + 2] * &pixels + pixel.modulo(&pixels)]].concat();
    let parted = padded(r, flat, combine, &shape, Piece { condition: pixel.less_than(pixels), index });
    let partial = reduced(r, parted, combine, 1);

    let order: Vec<usize> = (0..first).chain([first + 1, first, first + 2]).collect();
    let ty =
        TensorType::new(r.graph.tensor(flat).dtype, order.iter().map(|&axis| shape[axis].clone()).collect::<Vec<_>>());
    let by_group = r.insert(Op::Transpose(order), &[partial], ty);
    Some(reduced(r, by_group, combine, 2))
}

/// The distance between neighbouring rows, if they lie along the innermost axis of the tensor that they come from.
fn channels_of_a_row(r: &Rewriter<'_>, node: &Node) -> Option<i64> {
    let ((kept, length), shape) = (rows_of(r, node), &r.graph.tensor(node.inputs[0]).shape);
    let at = [Expr::coordinates(&kept), Expr::var(kept.len(), &length).unravel(&shape[kept.len()..])].concat();
    let innermost = nearest_stored(r, node.inputs[0], at)?.into_iter().rfind(|at| at.vars() != 0)?;
    let is_row =
        |factors: &[Atom]| matches!(factors, [atom @ Atom::Var { .. }] if atom.vars() == 1 << (kept.len() - 1));
    let distance = innermost.terms().iter().find(|term| is_row(&term.factors))?.coefficient;
    (distance == 1 || (distance > 1 && innermost.uses_var(kept.len()))).then_some(distance)
}

/// The coordinates of an element in the nearest tensor that it is computed from and that has an order of its own.
fn nearest_stored(r: &Rewriter<'_>, value: ValueId, at: Vec<Expr>) -> Option<Vec<Expr>> {
    let variables = |at: &[Expr]| at.iter().fold(0, |all, expr| all | expr.vars());
    let (all, mut pending) = (variables(&at), VecDeque::from([(value, at)]));
    for _ in 0..MOST_VISITED {
        let (value, at) = pending.pop_front()?;
        // Neither a broadcast nor a constant decides the order.
        if variables(&at) != all || r.constants.contains(value) || index_length(&at) > LONGEST_INDEX {
            continue;
        }
        let Some(node) = r.definition(value) else { return Some(at) };
        let shape = |value: ValueId| &r.graph.tensor(value).shape;
        match &node.op {
            Op::Join(pieces) => {
                pending.push_back((node.inputs[0], pieces[0].index.iter().map(|it| it.at(&at)).collect()))
            }
            op if matches!(op, Op::View(_)) || (is_one_to_one(op) && *op != Op::Materialize) => {
                let at = source_coordinates(op, &at, shape(value), shape(node.inputs[0]));
                pending.extend(node.inputs.iter().map(|&input| (input, at.clone())));
            }
            _ => return Some(at),
        }
    }
    None
}

/// Each stretch is scanned alone, with the total of those before it folded into its first element. A short row has none before it.
fn scan(r: &mut Rewriter<'_>, node: &Node, combine: Combine) -> Option<ValueId> {
    let (source, ty) = (node.inputs[0], r.graph.tensor(node.inputs[0]).clone());
    let (rows, length) = (&ty.shape[0], &ty.shape[1]);
    if rows.as_const()? > MOST_ROWS || length.never_exceeds(&(4 * SCANNED).into()) {
        return None;
    }
    let (typed, parts) = (|shape: &[Expr]| TensorType::new(ty.dtype, shape), length.div_ceil(SCANNED));
    let whole = [rows.clone(), (&parts - 1).maximum(0), SCANNED.into()];
    let at = Expr::coordinates(&whole);
    let stretches = r.insert(Op::View(vec![at[0].clone(), &at[1] * SCANNED + &at[2]]), &[source], typed(&whole));
    let totals = reduced(r, stretches, combine, 1);
    let running = r.insert(Op::Scan(combine), &[totals], typed(&whole[..2]));

    let shape = [rows * &parts, length.minimum(SCANNED)];
    let at = Expr::coordinates(&shape);
    let [row, part] = <[Expr; 2]>::try_from(at[0].unravel(&[rows.clone(), parts.clone()])).ok()?;
    let column = &part * SCANNED + &at[1];
    let piece = Piece { condition: column.less_than(length), index: vec![row.clone(), column] };
    let parted = padded(r, source, combine, &shape, piece);
    let before = padded(r, running, combine, &shape, Piece { condition: part.at_least(1), index: vec![row, part - 1] });
    let first = Piece { condition: at[1].equals(0), index: at.clone() };
    let carried = r.insert(Op::Map(combine.op()), &[before, parted], typed(&shape));
    let op = Op::Join(vec![first, Piece { condition: 1.into(), index: at }]);
    let seeded = r.insert(op, &[carried, parted], typed(&shape));
    let scanned = r.insert(Op::Scan(combine), &[seeded], typed(&shape));
    let at = Expr::coordinates(&ty.shape);
    let index = vec![&at[0] * parts + at[1].div_floor(SCANNED), at[1].modulo(SCANNED)];
    Some(r.insert(Op::View(index), &[scanned], ty.clone()))
}
