//! Merges chains of views, drops operations that change nothing, keeps masks small, and finds `erf(x) + 1`.

use hip_ep_ir::{DType, Expr, Graph, Node, Op, ScalarOp, TensorType, ValueId};

use super::rewrite::{Rewriter, rewrite};
use crate::analysis::{LONGEST_INDEX, index_length};

pub fn run(graph: &mut Graph) {
    rewrite(graph, |rewriter, node| {
        if let [input] = node.inputs[..]
            && let Some(producer) = rewriter.definition(input)
            && let Some(op) = merged(node, &producer)
        {
            node.op = op;
            node.inputs = producer.inputs.clone();
        }
        unchanged_operand(rewriter.graph, node)
            .or_else(|| erf_plus_one(rewriter, node))
            .or_else(|| mask(rewriter, node))
    });
    super::dce::run(graph);
}

/// The one operator that does the work of `producer` and then `node`.
fn merged(node: &Node, producer: &Node) -> Option<Op> {
    match (&producer.op, &node.op) {
        (Op::Reshape, Op::Reshape) | (Op::Refine, Op::Refine) | (Op::Materialize, Op::Materialize) => {
            Some(node.op.clone())
        }
        (Op::Transpose(first), Op::Transpose(then)) => {
            Some(Op::Transpose(then.iter().map(|&axis| first[axis]).collect()))
        }
        (Op::View(first), Op::View(then)) => {
            // Fusion can cut a chain only between views, so none may take up much of what a chain is allowed.
            let index: Vec<Expr> = first.iter().map(|expr| expr.at(then)).collect();
            let most = (LONGEST_INDEX / 8).max(index_length(first)).max(index_length(then));
            (index_length(&index) <= most).then_some(Op::View(index))
        }
        _ => None,
    }
}

fn unchanged_operand(graph: &Graph, node: &Node) -> Option<ValueId> {
    let &[input] = &node.inputs[..] else { return None };
    let ty = graph[input].ty.as_tensor().filter(|&ty| ty == graph.tensor(node.outputs[0]))?;
    let unchanged = match &node.op {
        Op::Reshape | Op::Refine | Op::Map(ScalarOp::Cast) => true,
        Op::Transpose(permutation) => permutation.is_sorted(),
        Op::View(index) => *index == Expr::coordinates(&ty.shape),
        _ => false,
    };
    unchanged.then_some(input)
}

/// Drops a conjunction with truth, and chooses between two numbers before a broadcast and not after it.
fn mask(r: &mut Rewriter<'_>, node: &Node) -> Option<ValueId> {
    let ty = r.graph[node.outputs[0]].ty.as_tensor()?.clone();
    match (&node.op, &node.inputs[..]) {
        (Op::Map(ScalarOp::And), &[a, b]) if ty.dtype == DType::Bool => {
            [(a, b), (b, a)].into_iter().find(|&(_, other)| r.number(other) == Some(1.0)).map(|(kept, _)| kept)
        }
        (Op::Map(ScalarOp::Select), &[condition, then, otherwise]) if ty.dtype.is_float() => {
            let (view, numbers) = (r.definition(condition)?, [r.number(then)?, r.number(otherwise)?]);
            let (Op::View(index), &[source]) = (&view.op, &view.inputs[..]) else { return None };
            let (shape, at) = (r.graph.tensor(source).shape.clone(), Expr::coordinates(&ty.shape));
            let whole =
                |(index, size): (&Expr, &Expr)| size.is(1) || at.iter().zip(&ty.shape).any(|it| it == (index, size));
            if !index.iter().zip(&shape).all(whole) {
                return None;
            }
            let [then, otherwise] = numbers.map(|number| r.filled(ty.dtype, number.into(), &shape));
            let chosen = r.insert(node.op.clone(), &[source, then, otherwise], TensorType::new(ty.dtype, shape));
            Some(r.insert(view.op.clone(), &[chosen], ty))
        }
        _ => None,
    }
}

/// If `node` ends `erf(x) + 1` or `erf(x / c) + 1`, inserts that as one function.
fn erf_plus_one(r: &mut Rewriter<'_>, node: &Node) -> Option<ValueId> {
    let (Op::Map(ScalarOp::Add), &[a, b]) = (&node.op, &node.inputs[..]) else { return None };
    let applies = |value: ValueId, op: ScalarOp| r.definition(value).filter(|node| node.op == Op::Map(op));
    let ty = r.graph.tensor(node.outputs[0]).clone();
    let (erf, _) =
        [(a, b), (b, a)].into_iter().find(|&(_, one)| ty.dtype != DType::F64 && r.number(one) == Some(1.0))?;
    let argument = applies(erf, ScalarOp::Erf)?.inputs[0];
    let quotient =
        applies(argument, ScalarOp::Div).and_then(|div| Some((div.inputs[0], 1.0 / r.number(div.inputs[1])?)));
    let (mut x, factor) = quotient.filter(|(_, factor)| (*factor as f32).is_normal()).unwrap_or((argument, 1.0));

    let wide = TensorType::new(DType::F32, ty.shape.clone());
    if ty != wide {
        x = r.insert(Op::Map(ScalarOp::Cast), &[x], wide.clone());
    }
    if factor != 1.0 {
        let factor = r.filled(DType::F32, factor.into(), &wide.shape);
        x = r.insert(Op::Map(ScalarOp::Mul), &[x, factor], wide.clone());
    }
    let sum = r.insert(Op::Map(ScalarOp::ErfPlusOne), &[x], wide.clone());
    Some(if ty == wide { sum } else { r.insert(Op::Map(ScalarOp::Narrow), &[sum], ty) })
}
