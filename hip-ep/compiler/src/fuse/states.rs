//! Small outputs that the host may bind over the inputs that they replace, as it does a convolution's history.
//!
//! The runtime would copy each of them at the end of a run. One last kernel copies them all.

use hip_ep_ir::{Op, ValueId};
use itertools::Itertools;

use super::Fuser;
use crate::analysis::is_view;

/// Of one sequence of a batch.
const MOST_ELEMENTS: i64 = 1 << 16;
/// Fewer copies cost less than a launch that runs even where nothing is bound.
const FEWEST: usize = 4;
const MOST: usize = 48;

impl Fuser<'_> {
    /// Whether `value` is small, has no kernel yet, and joins one of `inputs` that has its type to something.
    pub(super) fn is_state(&self, value: ValueId, inputs: &[ValueId]) -> bool {
        let ty = self.graph.tensor(value);
        let mut sizes = ty.shape.iter().enumerate().map(|(axis, size)| size.as_const().or((axis == 0).then_some(1)));
        let elements = sizes.fold_options(1, i64::saturating_mul);
        let is_small = elements.is_some_and(|elements| elements <= MOST_ELEMENTS);
        let mut views = std::iter::successors(self.floating(value), |node| self.floating(*node.inputs.first()?));
        let join = views.find(|node| !is_view(&node.op) || matches!(node.op, Op::Join(_)));
        let is_replaced = |leaf: &ValueId| self.graph.tensor(*leaf) == ty && inputs.contains(leaf);
        is_small
            && join.is_some_and(|node| {
                matches!(node.op, Op::Join(_)) && self.reach(&node.inputs).leaves.iter().any(is_replaced)
            })
    }

    /// Replaces the `results` at the positions `states` by copies, if enough of them have one type.
    pub(super) fn copy_states(&mut self, results: &mut [ValueId], states: &[usize]) {
        let ty = |position: &usize| self.graph.tensor(results[*position]);
        let counts = states.iter().map(ty).counts();
        let commonest = states.iter().map(ty).max_by_key(|ty| counts[ty]);
        let alike: Vec<usize> =
            states.iter().copied().filter(|position| Some(ty(position)) == commonest).take(MOST).collect();
        if alike.len() < FEWEST {
            return;
        }
        // The kernel starts with the copy of the latest, and so follows them all.
        let rank = |position: &usize| std::cmp::Reverse(self.groups[self.owners[&results[*position]]].rank);
        let mut group = None;
        for position in alike.into_iter().sorted_by_key(rank) {
            results[position] = self.define_copy(results[position], false);
            group = Some(self.own_beside(results[position], group));
        }
    }
}
