//! Computes equal values once.

use hip_ep_ir::{Data, Graph, Op, TensorType, ValueId};
use rustc_hash::FxHashMap;

use super::rewrite::rewrite;

/// Larger constants are weights, which are not read here.
const LARGEST_COMPARED: usize = 512;

/// Nodes with equal keys are worth comparing.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    operator: String,
    inputs: Vec<ValueId>,
    result: TensorType,
    contents: Vec<u8>,
}

pub fn run(graph: &mut Graph) {
    let mut seen: FxHashMap<Key, Vec<ValueId>> = FxHashMap::default();
    rewrite(graph, |rewriter, node| {
        let &[output] = &node.outputs[..] else { return None };
        let (operator, contents) = match &node.op {
            Op::Constant(Data::Splat(element)) => ("splat".to_owned(), element.clone()),
            Op::Constant(Data::Bytes(bytes)) if bytes.len() <= LARGEST_COMPARED => ("bytes".to_owned(), bytes.to_vec()),
            Op::Constant(_) => return None,
            op => (format!("{op:?}"), Vec::new()),
        };
        let result = rewriter.graph.tensor(output).clone();
        let candidates = seen.entry(Key { operator, inputs: node.inputs.clone(), result, contents }).or_default();
        let equal = |&value: &ValueId| rewriter.definition(value).is_some_and(|earlier| earlier.op == node.op);
        let found = candidates.iter().copied().find(equal);
        candidates.extend(found.is_none().then_some(output));
        found
    });
}
