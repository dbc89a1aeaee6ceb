//! Merges products of one matrix with several weights into one wider product.
//!
//! Three or more, such as the query, key and value projections, stand side by side and become views of it; biases
//! merge with them. Two of one width are usually the sides of a gate, so their columns alternate, and one epilogue
//! has both. Two of different widths keep their own epilogues, unless they are quantised: a launch then costs more.

use hip_ep_ir::{Expr, Graph, Node, Op, Piece, ScalarOp, TensorType, ValueId};
use rustc_hash::FxHashMap;

use super::rewrite::{Rewriter, rewrite};
use crate::analysis::{Constants, is_widening};

const FAMILY: std::ops::RangeInclusive<usize> = 3..=8;

struct Sibling {
    product: ValueId,
    /// The operands after the matrix, each with a row for every column of the product.
    weights: Vec<ValueId>,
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

    let mut parts = FxHashMap::default();
    rewrite(graph, |r, node| {
        match families.remove(&node.outputs[0]).as_deref() {
            Some(pair @ [one, other]) if one.columns == other.columns => parts.extend(interleave(r, node, pair)),
            Some(family) => {
                parts.extend(family.iter().filter_map(|sibling| sibling.bias).map(|bias| (bias.after, bias.before)));
                parts.extend(merge(r, node, family));
            }
            None => {}
        }
        let part = parts.get(&node.outputs[0])?;
        Some(*parts.get(part).unwrap_or(part))
    });
}

/// The families in the graph's body, each under the result of its first product.
fn families(graph: &Graph, constants: &Constants) -> FxHashMap<ValueId, Vec<Sibling>> {
    let mut users: FxHashMap<ValueId, Vec<Option<&Node>>> =
        graph.body.results.iter().map(|&v| (v, vec![None])).collect();
    let mut producers: FxHashMap<ValueId, &Node> = FxHashMap::default();
    for node in &graph.body.nodes {
        node.uses().into_iter().for_each(|value| users.entry(value).or_default().push(Some(node)));
        producers.extend(node.outputs.iter().map(|&value| (value, node)));
    }
    let only_user = |value: ValueId| users.get(&value).filter(|users| users.len() == 1).and_then(|users| users[0]);
    let bias = |product: ValueId| {
        let reshaped = only_user(product).filter(|node| node.op == Op::Reshape).map_or(product, |node| node.outputs[0]);
        let mapped = |value: ValueId, op: ScalarOp| only_user(value).filter(|node| node.op == Op::Map(op));
        // Gemm adds its bias in `float32`.
        let widened =
            mapped(reshaped, ScalarOp::Cast).filter(|cast| is_widening(graph, cast)).map(|cast| cast.outputs[0]);
        let sum = mapped(widened.unwrap_or(reshaped), ScalarOp::Add)?;
        let mut spread = producers.get(sum.inputs.iter().find(|&&input| input != widened.unwrap_or(reshaped))?)?;
        let mut after = sum.outputs[0];
        if widened.is_some() {
            spread = producers.get(spread.inputs.first().filter(|_| spread.op == Op::Map(ScalarOp::Cast))?)?;
            after = mapped(after, ScalarOp::Narrow)?.outputs[0];
        }
        let (shape, columns) = (&graph.tensor(reshaped).shape, &graph.tensor(product).shape[2..]);
        let along_rows = spread.op == Op::View(vec![Expr::coordinates(shape).pop()?]) && shape.ends_with(columns);
        let vector = spread.inputs.first().copied().filter(|&vector| along_rows && constants.contains(vector))?;
        let is_alike = [vector, after].iter().all(|&value| graph.tensor(value).dtype == graph.tensor(product).dtype);
        (is_alike && graph.tensor(vector).shape == columns).then_some(Bias { vector, before: reshaped, after })
    };

    let mut alike: FxHashMap<_, Vec<Sibling>> = FxHashMap::default();
    for node in graph.body.nodes.iter().filter(|node| node.op.is_contraction() && node.outputs.len() == 1) {
        let (matrix, weights, product) = (node.inputs[0], node.inputs[1..].to_vec(), node.outputs[0]);
        let fixed = weights.iter().all(|&part| constants.contains(part));
        if fixed && !constants.contains(matrix) && constants.is_worth_storing(graph, weights[0]) {
            let row = |&part: &ValueId| (graph.tensor(part).dtype, graph.tensor(part).shape[2].clone());
            let key = (matrix, format!("{:?}", node.op), weights.iter().map(row).collect::<Vec<_>>());
            let columns = graph.tensor(weights[0]).shape[1].eval(&[]);
            alike.entry(key).or_default().push(Sibling { product, weights, columns, bias: bias(product) });
        }
    }
    let merges = |family: &Vec<Sibling>| match &family[..] {
        [one, other] => one.columns == other.columns || one.weights.len() > 1,
        _ => FAMILY.contains(&family.len()),
    };
    alike.into_values().filter(merges).map(|family| (family[0].product, family)).collect()
}

/// The operands of the merged product. `pieces` says where each element of an operand of the given type comes from.
fn operands(
    r: &mut Rewriter<'_>,
    first: &Node,
    family: &[Sibling],
    pieces: impl Fn(&TensorType) -> Vec<Piece>,
) -> Vec<ValueId> {
    let joined = |position: usize| {
        let parts: Vec<ValueId> = family.iter().map(|sibling| sibling.weights[position]).collect();
        let mut ty = r.graph.tensor(parts[0]).clone();
        ty.shape[1] = family.iter().map(|sibling| sibling.columns).sum::<i64>().into();
        let number = |part: ValueId| r.number(part).map(f64::to_bits);
        match number(parts[0]).filter(|&bits| parts.iter().all(|&part| number(part) == Some(bits))) {
            Some(bits) => r.filled(ty.dtype, f64::from_bits(bits).into(), &ty.shape),
            None => r.insert(Op::Join(pieces(&ty)), &parts, ty),
        }
    };
    [first.inputs[0]].into_iter().chain((0..family[0].weights.len()).map(joined)).collect()
}

/// Inserts the product with two results, and returns each sibling's result with the one that replaces it.
fn interleave(r: &mut Rewriter<'_>, first: &Node, pair: &[Sibling]) -> Vec<(ValueId, ValueId)> {
    let operands = operands(r, first, pair, |ty| {
        let mut index = Expr::coordinates(&ty.shape);
        let side = index[1].modulo(2);
        index[1] = index[1].div_floor(2);
        [0, 1].map(|own| Piece { condition: side.equals(own), index: index.clone() }).to_vec()
    });
    let types = vec![r.graph.tensor(first.outputs[0]).clone(); 2];
    pair.iter().map(|sibling| sibling.product).zip(r.insert_with_results(first.op.clone(), &operands, types)).collect()
}

/// Inserts the merged product, and returns each sibling's result with the view that replaces it.
fn merge(r: &mut Rewriter<'_>, first: &Node, family: &[Sibling]) -> Vec<(ValueId, ValueId)> {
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
    let pieces = |ty: &TensorType, axis: usize| {
        let piece = |bounds: &[i64]| Piece {
            condition: Expr::var(axis, &ty.shape[axis]).less_than(bounds[1]),
            index: shifted(ty, axis, -bounds[0]),
        };
        starts.windows(2).map(piece).collect()
    };

    let operands = operands(r, first, family, |ty| pieces(ty, 1));
    let ty = widened(r, first.outputs[0], 2);
    let mut merged = r.insert(first.op.clone(), &operands, ty.clone());
    if family.iter().any(|sibling| sibling.bias.is_some()) {
        let bias = |sibling: &Sibling| match sibling.bias {
            Some(bias) => bias.vector,
            None => r.filled(ty.dtype, (-0.0).into(), &[sibling.columns.into()]),
        };
        let biases: Vec<ValueId> = family.iter().map(bias).collect();
        let vector = widened(r, biases[0], 0);
        let bias = r.insert(Op::Join(pieces(&vector, 0)), &biases, vector);
        let spread = r.insert(Op::View(vec![Expr::var(2, &ty.shape[2])]), &[bias], ty.clone());
        merged = r.insert(Op::Map(ScalarOp::Add), &[merged, spread], ty);
    }
    let part = |(sibling, &start): (&Sibling, &i64)| {
        let ty = r.graph.tensor(sibling.product).clone();
        (sibling.product, r.insert(Op::View(shifted(&ty, 2, start)), &[merged], ty))
    };
    family.iter().zip(&starts).map(part).collect()
}
