//! Merges products of one matrix with three or more weights, such as the query, key and value projections, into
//! one wider product whose parts are views. Biases merge with them.
//!
//! Pairs are left alone: they are usually the two sides of a gate, where one's epilogue consumes the other.

use std::collections::HashMap;

use hip_ep_ir::{Expr, Graph, Node, Op, Piece, ScalarOp, TensorType, ValueId};

use super::rewrite::{Rewriter, rewrite};
use crate::analysis::Constants;

const FAMILY: std::ops::RangeInclusive<usize> = 3..=8;

struct Sibling {
    product: ValueId,
    weights: ValueId,
    columns: i64,
    bias: Option<Bias>,
}

/// A constant vector that is added to every row of a product.
#[derive(Clone, Copy)]
struct Bias {
    vector: ValueId,
    before: ValueId,
    after: ValueId,
}

pub fn run(graph: &mut Graph) {
    let mut constants = Constants::default();
    graph.body.nodes.iter().for_each(|node| constants.note(graph, node));
    let mut families = families(graph, &constants);
    if families.is_empty() {
        return;
    }
    // The merged product stands where the first did, so the others' weights must come before it.
    graph.body.nodes.sort_by_key(|node| !node.outputs.first().is_some_and(|&value| constants.contains(value)));

    let mut parts = HashMap::new();
    rewrite(graph, |r, node| {
        if let Some(family) = families.remove(&node.outputs[0]) {
            let biases: Option<Vec<Bias>> = family.iter().map(|sibling| sibling.bias).collect();
            parts.extend(biases.iter().flatten().map(|bias| (bias.after, bias.before)));
            parts.extend(merge(r, node, &family, biases.map(|all| all.iter().map(|bias| bias.vector).collect())));
        }
        let part = parts.get(&node.outputs[0])?;
        Some(*parts.get(part).unwrap_or(part))
    });
}

/// The families in the graph's body, each under the result of its first product.
fn families(graph: &Graph, constants: &Constants) -> HashMap<ValueId, Vec<Sibling>> {
    let mut users: HashMap<ValueId, Vec<Option<&Node>>> = graph.body.results.iter().map(|&v| (v, vec![None])).collect();
    let mut producers: HashMap<ValueId, &Node> = HashMap::new();
    for node in &graph.body.nodes {
        node.uses().into_iter().for_each(|value| users.entry(value).or_default().push(Some(node)));
        producers.extend(node.outputs.iter().map(|&value| (value, node)));
    }
    let only_user = |value: ValueId| users.get(&value).filter(|users| users.len() == 1).and_then(|users| users[0]);
    let bias = |product: ValueId| {
        let reshaped = only_user(product).filter(|node| node.op == Op::Reshape).map_or(product, |node| node.outputs[0]);
        let sum = only_user(reshaped).filter(|node| node.op == Op::Map(ScalarOp::Add))?;
        let spread = producers.get(sum.inputs.iter().find(|&&input| input != reshaped)?)?;
        let (shape, columns) = (&graph.tensor(reshaped).shape, &graph.tensor(product).shape[2..]);
        let along_rows = spread.op == Op::View(vec![Expr::coordinates(shape).pop()?]) && shape.ends_with(columns);
        let vector = spread.inputs.first().copied().filter(|&vector| along_rows && constants.contains(vector))?;
        (graph.tensor(vector).shape == columns).then_some(Bias { vector, before: reshaped, after: sum.outputs[0] })
    };

    let mut by_matrix: HashMap<ValueId, Vec<Sibling>> = HashMap::new();
    for node in graph.body.nodes.iter().filter(|node| node.op == Op::Contract) {
        let (matrix, weights, product) = (node.inputs[0], node.inputs[1], node.outputs[0]);
        if !constants.contains(matrix) && constants.is_worth_storing(graph, weights) {
            let columns = graph.tensor(weights).shape[1].eval(&[]);
            by_matrix.entry(matrix).or_default().push(Sibling { product, weights, columns, bias: bias(product) });
        }
    }
    by_matrix
        .into_values()
        .filter(|family| FAMILY.contains(&family.len()))
        .map(|family| (family[0].product, family))
        .collect()
}

/// Inserts the merged product, and returns each sibling's result with the view that replaces it.
fn merge(
    r: &mut Rewriter<'_>,
    first: &Node,
    family: &[Sibling],
    biases: Option<Vec<ValueId>>,
) -> Vec<(ValueId, ValueId)> {
    let starts: Vec<i64> =
        (0..=family.len()).map(|at| family[..at].iter().map(|sibling| sibling.columns).sum()).collect();
    let widened = |r: &Rewriter<'_>, value: ValueId, axis: usize| {
        let mut ty = r.graph.tensor(value).clone();
        ty.shape[axis] = starts[family.len()].into();
        ty
    };
    let shifted = |ty: &TensorType, axis: usize, offset: i64| {
        let mut index = Expr::coordinates(&ty.shape);
        index[axis] = &index[axis] + offset;
        index
    };
    let join = |r: &mut Rewriter<'_>, parts: &[ValueId], axis: usize| {
        let ty = widened(r, parts[0], axis);
        let piece = |bounds: &[i64]| Piece {
            condition: Expr::var(axis, &ty.shape[axis]).less_than(bounds[1]),
            index: shifted(&ty, axis, -bounds[0]),
        };
        r.insert(Op::Join(starts.windows(2).map(piece).collect()), parts, ty)
    };

    let weights = join(r, &family.iter().map(|sibling| sibling.weights).collect::<Vec<_>>(), 1);
    let ty = widened(r, first.outputs[0], 2);
    let mut merged = r.insert(Op::Contract, &[first.inputs[0], weights], ty.clone());
    if let Some(biases) = biases {
        let bias = join(r, &biases, 0);
        let spread = r.insert(Op::View(vec![Expr::var(2, &ty.shape[2])]), &[bias], ty.clone());
        merged = r.insert(Op::Map(ScalarOp::Add), &[merged, spread], ty);
    }
    let part = |(sibling, &start): (&Sibling, &i64)| {
        let ty = r.graph.tensor(sibling.product).clone();
        (sibling.product, r.insert(Op::View(shifted(&ty, 2, start)), &[merged], ty))
    };
    family.iter().zip(&starts).map(part).collect()
}
