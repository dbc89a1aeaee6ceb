//! The bytes that a kernel must move. Of a table, a cache or a set of experts, that is the part that it touches.

use hip_ep_ir::{Expr, Node, Op, ValueId};
use rustc_hash::FxHashMap;

use super::Fused;
use crate::analysis::is_view;

/// A share that takes more to state counts as the whole.
const LONGEST_SHARE: usize = 64;

impl Fused<'_> {
    /// A scatter's copies are launches of their own, and do not count.
    pub(super) fn bytes(&self) -> Expr {
        let region = &self.node.regions[0];
        let written = |value: ValueId| match self.definitions.get(&value) {
            Some(node) if matches!(node.op, Op::Scatter { .. }) => self.ty(node.inputs[node.outputs.len()]).count(),
            _ => self.ty(value).count(),
        };
        // The elements that each use of a value reads.
        let mut uses: FxHashMap<ValueId, Vec<Expr>> = region.results.iter().map(|&v| (v, vec![written(v)])).collect();
        for node in self.nodes().iter().rev() {
            let follows = is_view(&node.op) || matches!(node.op, Op::Map(_) | Op::Gather { .. });
            let needed = follows.then(|| self.share(node.outputs[0], &uses));
            let targets = if matches!(node.op, Op::Scatter { .. }) { node.outputs.len() } else { 0 };
            for (position, &input) in node.inputs.iter().enumerate().skip(targets) {
                uses.entry(input)
                    .or_default()
                    .push(needed.clone().unwrap_or_else(|| self.elements_read(node, position)));
            }
        }
        let reads = region.arguments.iter().map(|&value| (value, self.share(value, &uses)));
        let moved = reads.chain(region.results.iter().map(|&value| (value, written(value))));
        Expr::sum(moved.map(|(value, count)| (count * i64::from(self.ty(value).dtype.bits())).div_ceil(8)))
    }

    /// Of one operand of a node that has a loop of its own.
    pub(super) fn elements_read(&self, node: &Node, position: usize) -> Expr {
        let mut shape = self.ty(node.inputs[position]).shape.clone();
        if let (Op::Attention { seen: Some(seen), .. }, 1..=3) = (&node.op, position) {
            let keys = &mut shape[if position == 3 { 2 } else { 1 }];
            *keys = keys.minimum(seen).maximum(0);
        }
        Expr::product(&shape)
    }

    fn share(&self, value: ValueId, uses: &FxHashMap<ValueId, Vec<Expr>>) -> Expr {
        let (whole, parts) = (self.ty(value).count(), uses.get(&value).map_or(&[][..], Vec::as_slice));
        if parts.contains(&whole) {
            return whole;
        }
        Some(Expr::sum(parts.iter().cloned()).minimum(&whole))
            .filter(|share| share.weight() <= LONGEST_SHARE)
            .unwrap_or(whole)
    }
}
