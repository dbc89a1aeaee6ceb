//! Removes nodes whose results are unused. Those without results, such as checks, stay.

use hip_ep_ir::{Block, Graph, Op, ValueId};
use rustc_hash::FxHashSet;

pub fn run(graph: &mut Graph) {
    sweep(&mut graph.body, &mut FxHashSet::default());
}

fn sweep(block: &mut Block, used: &mut FxHashSet<ValueId>) {
    used.extend(&block.results);
    block.nodes.reverse();
    block.nodes.retain_mut(|node| {
        let binds_symbols = matches!(node.op, Op::If { .. } | Op::While { .. });
        let needed = binds_symbols || node.outputs.is_empty() || node.outputs.iter().any(|value| used.contains(value));
        if needed {
            used.extend(&node.inputs);
            node.regions.iter_mut().for_each(|region| sweep(region, used));
        }
        needed
    });
    block.nodes.reverse();
}
