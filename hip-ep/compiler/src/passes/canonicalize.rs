//! Merges chains of views, and drops operations that change nothing.

use hip_ep_ir::{Expr, Graph, Node, Op, ScalarOp, ValueId};

use super::rewrite::rewrite;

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
        (Op::View(first), Op::View(then)) => Some(Op::View(first.iter().map(|expr| expr.at(then)).collect())),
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
