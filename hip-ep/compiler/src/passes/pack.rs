//! Lays out the constant operands of contractions with the summed axis innermost, which is how tiles are read.
//!
//! The copy is made on the device while the model loads, and the original is freed.

use hip_ep_ir::{Graph, Op};

use super::rewrite::rewrite;

pub fn run(graph: &mut Graph) {
    rewrite(graph, |rewriter, node| {
        if node.op == Op::Contract {
            for input in &mut node.inputs {
                let Some(producer) = rewriter.definition(*input) else { continue };
                let packed = matches!(producer.op, Op::Constant(_) | Op::Materialize);
                if !packed && rewriter.constants.is_worth_storing(rewriter.graph, *input) {
                    *input = rewriter.insert(Op::Materialize, &[*input], rewriter.graph.tensor(*input).clone());
                }
            }
        }
        None
    });
}
