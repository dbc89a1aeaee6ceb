//! Facts about primitives that several passes need.

use std::ops::Deref;

use hip_ep_ir::{DType, Data, Expr, Graph, Node, Op, Scalar, ScalarOp, ValueId};
use rustc_hash::FxHashMap;

/// Whether each element of the result comes from exactly one element of each operand, and the other way round.
pub fn is_one_to_one(op: &Op) -> bool {
    matches!(op, Op::Map(_) | Op::Reshape | Op::Transpose(_) | Op::Refine | Op::Materialize)
}

/// Whether each element of the result is an element of an operand, at a place that no data decides.
pub fn is_view(op: &Op) -> bool {
    is_rearrangement(op) || matches!(op, Op::Join(_))
}

/// The same where all the elements are those of one operand.
pub fn is_rearrangement(op: &Op) -> bool {
    matches!(op, Op::Reshape | Op::Transpose(_) | Op::Refine | Op::View(_) | Op::Materialize)
}

/// Whether the node only converts to a type at least as wide, which is cheaper to repeat than to store.
pub fn is_widening(graph: &Graph, node: &Node) -> bool {
    let dtype = |value: ValueId| graph.tensor(value).dtype;
    match node.op {
        Op::Map(ScalarOp::Cast) => dtype(node.outputs[0]).bits() > dtype(node.inputs[0]).bits(),
        Op::Map(ScalarOp::Bitcast) => dtype(node.inputs[0]).is_minifloat(),
        _ => false,
    }
}

/// Where a view, or a one-to-one operator, reads its operand for the result's element at `at`.
pub fn source_coordinates(op: &Op, at: &[Expr], result: &[Expr], source: &[Expr]) -> Vec<Expr> {
    match op {
        Op::Reshape => Expr::reshape(at, result, source),
        Op::View(index) => index.iter().map(|expr| expr.at(at)).collect(),
        Op::Transpose(permutation) => {
            let mut coordinates = at.to_vec();
            permutation.iter().zip(at).for_each(|(&axis, at)| coordinates[axis] = at.clone());
            coordinates
        }
        _ => at.to_vec(),
    }
}

/// Where a one-to-one operator puts its operand's element at `at`.
pub fn result_coordinates(op: &Op, at: &[Expr], result: &[Expr], source: &[Expr]) -> Vec<Expr> {
    match op {
        Op::Reshape => Expr::reshape(at, source, result),
        Op::Transpose(permutation) => permutation.iter().map(|&axis| at[axis].clone()).collect(),
        _ => at.to_vec(),
    }
}

/// The offset of the element at coordinates `i0, i1, …` in a row-major tensor.
pub fn row_major(shape: &[Expr]) -> Expr {
    Expr::offset(&Expr::coordinates(shape), shape)
}

/// The most terms that the index arithmetic of one chain of views may have.
pub const LONGEST_INDEX: usize = 256;
/// NVRTC's time doubles with each remainder of a remainder, and passes minutes before 32 of them.
const DEEPEST_INDEX: usize = 16;

/// The terms of an index that a kernel computes. What the host computes counts as one, and one that is nested too deeply
/// as too many.
pub fn index_length(index: &[Expr]) -> usize {
    fn terms(expr: &Expr, depth: usize) -> usize {
        match expr.vars() {
            0 => return 1,
            _ if depth > DEEPEST_INDEX => return LONGEST_INDEX,
            _ => {}
        }
        let atoms = expr.terms().iter().flat_map(|term| &term.factors).filter(|atom| atom.vars() != 0);
        let operands = atoms.flat_map(|atom| atom.operands());
        expr.terms().len() + operands.map(|operand| terms(operand, depth + 1)).sum::<usize>()
    }
    index.iter().map(|expr| terms(expr, 0)).sum()
}

/// The number that fills `value`, if one does. `definition` gives the node behind a value.
pub fn splat<N: Deref<Target = Node>>(
    graph: &Graph,
    mut value: ValueId,
    definition: impl Fn(ValueId) -> Option<N>,
) -> Option<Scalar> {
    loop {
        let node = definition(value)?;
        value = match &node.op {
            Op::Constant(Data::Splat(element)) => return Scalar::decode(graph.tensor(value).dtype, element, 0),
            Op::View(_) | Op::Reshape | Op::Transpose(_) | Op::Refine => node.inputs[0],
            Op::Map(ScalarOp::Cast) if is_widening(graph, &node) && graph.tensor(node.inputs[0]).dtype.is_half() => {
                node.inputs[0]
            }
            Op::Map(ScalarOp::Cast) if widens_byte(graph, &node) => node.inputs[0],
            _ => return None,
        };
    }
}

/// Whether the node converts an 8-bit integer to a type that holds it exactly, as dequantising does.
pub fn widens_byte(graph: &Graph, node: &Node) -> bool {
    node.op == Op::Map(ScalarOp::Cast)
        && graph.tensor(node.inputs[0]).dtype.is_byte()
        && matches!(graph.tensor(node.outputs[0]).dtype, DType::I32 | DType::F32)
}

/// Whether dividing by this number takes one instruction.
pub fn is_power_of_two(number: Scalar) -> bool {
    number.to_f64().log2().fract() == 0.0
}

/// Whether neither the node's sizes nor its expressions depend on a symbol, and it needs no workspace.
pub fn is_static(graph: &Graph, node: &Node) -> bool {
    let fixed = |&value: &ValueId| graph[value].ty.as_tensor().is_some_and(|ty| ty.fixed_shape().is_some());
    !matches!(node.op, Op::Onnx(_) | Op::Rnn { .. })
        && node.outputs.iter().all(fixed)
        && node.op.clone().exprs_mut().iter().all(|expr| expr.symbols().is_empty())
        && node.regions.iter().flat_map(|region| &region.nodes).all(|inner| is_static(graph, inner))
}

/// Whether a kernel on constants can run at load even though no run may come to it: it cannot fail, and nothing in
/// it is much larger than the largest weight, which has `weight_bytes`.
pub fn is_harmless(graph: &Graph, kernel: &Node, weight_bytes: u64) -> bool {
    let most = weight_bytes.saturating_mul(16).max(1 << 20);
    kernel.regions.iter().flat_map(|region| &region.nodes).all(|node| {
        !matches!(node.op, Op::Gather { .. } | Op::Scatter { .. })
            && node.outputs.iter().all(|&value| graph.tensor(value).count().eval_saturating(&[]) as u64 <= most)
    })
}

/// The values that depend on no input and no symbol, and so can be computed once, at load.
#[derive(Default)]
pub struct Constants {
    /// The bytes that each may take in memory without expanding what it is computed from.
    allowance: FxHashMap<ValueId, u64>,
}

impl Constants {
    /// Takes in the next node, in running order.
    pub fn note(&mut self, graph: &Graph, node: &Node) {
        let sources: Option<Vec<u64>> = node.inputs.iter().map(|input| self.allowance.get(input).copied()).collect();
        let Some(sources) = sources.filter(|_| node.regions.is_empty() && is_static(graph, node)) else { return };
        for &output in &node.outputs {
            let ty = graph.tensor(output);
            let allowance = match node.op {
                Op::Constant(Data::Splat(_)) => 0,
                // Half weights may be widened once and for all; quantised ones must stay as they are.
                ref op if op.is_anchor() || matches!(op, Op::Constant(_) | Op::Materialize | Op::Reduce { .. }) => {
                    ty.bytes().eval(&[]) as u64 * if ty.dtype.is_half() { 2 } else { 1 }
                }
                _ => sources.iter().fold(0, |sum: u64, &bytes| sum.saturating_add(bytes)),
            };
            self.allowance.insert(output, allowance);
        }
    }

    pub fn contains(&self, value: ValueId) -> bool {
        self.allowance.contains_key(&value)
    }

    /// Whether the value is constant, and storing it takes little more memory than storing its sources.
    pub fn is_worth_storing(&self, graph: &Graph, value: ValueId) -> bool {
        let bytes = || graph.tensor(value).bytes().eval(&[]) as u64;
        self.allowance.get(&value).is_some_and(|&allowance| bytes() <= allowance.saturating_add(allowance / 4))
    }
}
