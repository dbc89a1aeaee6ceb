//! Splits the depth of a product that has too few tiles for the chip.
//!
//! Each part is a group of its own with sums of 32 bits. Where a normalisation follows, its kernel adds them, so no
//! launch is added; if the number of rows is dynamic the whole product stays too, and all but one are given no rows.
//! Elsewhere only a product of fixed sizes is split, since its epilogue moves to the kernel that adds the parts.

use hip_ep_ir::{DType, Expr, Graph, Node, Op, Piece, ScalarOp, TensorType, ValueId};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::rewrite::{Rewriter, rewrite};
use crate::plan::structure::{SplitApart, SplitK};
use crate::plan::{Planner, reachable};

pub fn run(graph: &mut Graph, planner: Planner<'_>) {
    let reduced = reduced_rows(graph);
    rewrite(graph, |r, node| {
        let (Op::Contract, &[left, right], &[product]) = (&node.op, &node.inputs[..], &node.outputs[..]) else {
            return None;
        };
        let (ty, depth) = (r.graph.tensor(product).clone(), r.graph.tensor(left).shape[2].as_const()?);
        let (rows, columns) = (&ty.shape[1], ty.shape[2].as_const().filter(|&columns| columns > 0)?);
        let is_normalised = reduced.get(&product).is_some_and(|lengths| lengths.contains(&ty.shape[2]));
        let is_linear = ty.shape[0].is(1) && !r.constants.contains(left) && r.constants.contains(right);
        let dtype = r.graph.tensor(left).dtype;
        if !is_linear {
            return None;
        }
        let apart = rows.as_const().map(|m| SplitApart { dtype, m, n: columns, k: depth });
        let is_fitted = is_normalised && dtype.is_half();
        if let Some(apart) = apart.filter(|it| !is_fitted && it.worthwhile(&planner.machine).is_some()) {
            let parts = planner.plan(&apart).variants()[0].1.split_k;
            let sum = (parts > 1).then(|| in_parts(r, node, parts, rows))?;
            return Some(r.insert(Op::Materialize, &[sum], ty));
        }
        if !is_fitted {
            return None;
        }
        let problem = SplitK { m: rows.clone(), n: columns, k: depth };
        let plan = planner.plan(&problem);
        let used = plan.variants().into_iter().map(|(_, config)| config.split_k).sorted().rev().dedup();
        let when = |parts: i64| plan.select(|config| i64::from(config.split_k == parts).into());
        let ways: Vec<(Expr, i64)> = used.map(|parts| (when(parts), parts)).collect();
        if let [(_, parts)] = ways[..] {
            return (parts > 1).then(|| in_parts(r, node, parts, rows));
        }
        let way = |(condition, parts): &(Expr, i64)| match (condition.select(rows, 0), *parts) {
            (rows, 1) => first_rows(r, node, &rows),
            // A bound rules out the tiles for many rows.
            (rows, _) if plan.chosen.is_empty() => {
                in_parts(r, node, *parts, &rows.minimum(problem.most_rows(&planner.machine.hardware, *parts)))
            }
            (rows, _) => in_parts(r, node, *parts, &rows),
        };
        let products: Vec<ValueId> = ways.iter().map(way).collect();
        let piece = |(condition, _)| Piece { condition, index: Expr::coordinates(&ty.shape) };
        Some(r.insert(Op::Join(reachable(ways).into_iter().map(piece).collect()), &products, ty))
    });
}

/// For each value of the graph's body, the lengths of the rows along which it is reduced, after any maps.
fn reduced_rows(graph: &Graph) -> FxHashMap<ValueId, FxHashSet<Expr>> {
    let mut reduced: FxHashMap<ValueId, FxHashSet<Expr>> = FxHashMap::default();
    for node in graph.body.nodes.iter().rev() {
        let after = || reduced.get(&node.outputs[0]).cloned().unwrap_or_default();
        let lengths = match node.op {
            Op::Reduce { axes: 1, .. } => graph.tensor(node.inputs[0]).shape.last().into_iter().cloned().collect(),
            Op::Map(_) | Op::Reshape | Op::Refine => after(),
            // A broadcast of rows whose number is dynamic.
            Op::View(ref index) if keeps_rows(graph, node, index) => after(),
            _ => continue,
        };
        for &input in node.inputs.iter().filter(|_| !lengths.is_empty()) {
            reduced.entry(input).or_default().extend(lengths.iter().cloned());
        }
    }
    reduced
}

/// Whether each row of a view is a whole row of its operand, and the view has no more dimensions.
fn keeps_rows(graph: &Graph, view: &Node, index: &[Expr]) -> bool {
    let (source, result) = (&graph.tensor(view.inputs[0]).shape, &graph.tensor(view.outputs[0]).shape);
    source.len() == result.len() && source.last() == result.last() && index.last() == Expr::coordinates(result).last()
}

/// Inserts the product of so many of the rows.
fn first_rows(r: &mut Rewriter<'_>, node: &Node, rows: &Expr) -> ValueId {
    let [mut operand, mut result] = [node.inputs[0], node.outputs[0]].map(|value| r.graph.tensor(value).clone());
    (operand.shape[1], result.shape[1]) = (rows.clone(), rows.clone());
    let left = r.insert(Op::View(Expr::coordinates(&operand.shape)), &node.inputs[..1], operand);
    r.insert(Op::Contract, &[left, node.inputs[1]], result)
}

/// Inserts the product of so many of the rows in `parts`, and returns their sum.
fn in_parts(r: &mut Rewriter<'_>, node: &Node, parts: i64, rows: &Expr) -> ValueId {
    let right = r.graph.tensor(node.inputs[1]).clone();
    let (columns, depth) = (&right.shape[1], right.shape[2].div_floor(parts));
    let operands = [(node.inputs[0], rows), (node.inputs[1], columns)].map(|(operand, rows)| {
        let ty = TensorType::new(r.graph.tensor(operand).dtype, [parts.into(), rows.clone(), depth.clone()]);
        let at = Expr::coordinates(&ty.shape);
        r.insert(Op::View(vec![0.into(), at[1].clone(), &at[0] * &depth + &at[2]]), &[operand], ty)
    });
    let sums = if right.dtype.is_byte() { DType::I32 } else { DType::F32 };
    let wide = |groups: i64| TensorType::new(sums, [groups.into(), rows.clone(), columns.clone()]);
    let partial = r.insert(Op::Contract, &operands, wide(parts));

    let at = Expr::coordinates(&wide(1).shape);
    let part = |r: &mut Rewriter<'_>, number: i64| {
        r.insert(Op::View([&[number.into()], &at[1..]].concat()), &[partial], wide(1))
    };
    let sum = (1..parts).fold(part(r, 0), |sum, number| {
        let term = part(r, number);
        r.insert(Op::Map(ScalarOp::Add), &[sum, term], wide(1))
    });
    match r.graph.tensor(node.outputs[0]).dtype {
        dtype if dtype == sums => sum,
        half => r.insert(Op::Map(ScalarOp::Narrow), &[sum], TensorType::new(half, wide(1).shape)),
    }
}
