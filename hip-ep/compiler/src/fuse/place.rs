//! Which element of a value each thread of a group holds, followed through reshapes and transposes.

use hip_ep_ir::{Expr, Graph, Node, Op, ValueId};
use rustc_hash::FxHashSet;

use super::Fuser;
use crate::analysis::{is_one_to_one, result_coordinates, source_coordinates};

#[derive(Clone)]
pub struct Place {
    /// The value's coordinates, in the group's variables.
    pub home: Vec<Expr>,
    /// The offset at which storing each element keeps the group's writes together, in the value's coordinates.
    pub layout: Expr,
}

fn shapes<'g>(graph: &'g Graph, node: &Node) -> (&'g [Expr], &'g [Expr]) {
    (&graph.tensor(node.outputs[0]).shape, &graph.tensor(node.inputs[0]).shape)
}

/// The layout that a one-to-one node's result has if its elements stay where its operand's are.
fn layout_of_result(graph: &Graph, node: &Node, layout: &Expr) -> Expr {
    let (result, source) = shapes(graph, node);
    layout.at(&source_coordinates(&node.op, &Expr::coordinates(result), result, source))
}

impl Place {
    /// Given the place of a one-to-one node's result.
    pub fn of_operand(&self, graph: &Graph, node: &Node) -> Self {
        let (result, source) = shapes(graph, node);
        let layout = self.layout.at(&result_coordinates(&node.op, &Expr::coordinates(source), result, source));
        Self { home: source_coordinates(&node.op, &self.home, result, source), layout }
    }

    /// Given the place of a one-to-one node's operand.
    fn of_result(&self, graph: &Graph, node: &Node) -> Self {
        let (result, source) = shapes(graph, node);
        let home = result_coordinates(&node.op, &self.home, result, source);
        Self { home, layout: layout_of_result(graph, node, &self.layout) }
    }
}

impl Fuser<'_> {
    /// The place that a value has in a group by way of its operands.
    pub(super) fn place(&self, group: usize, value: ValueId, seen: &mut FxHashSet<ValueId>) -> Option<Place> {
        if let Some(place) = self.groups[group].places.get(&value) {
            return Some(place.clone());
        }
        let node = self.floating(value).filter(|node| is_one_to_one(&node.op) && seen.insert(value))?;
        let place = node.inputs.iter().find_map(|&input| self.place(group, input, seen))?;
        Some(place.of_result(self.graph, &node))
    }

    /// Whether computing `value` at `at` needs no element of the group's but those that the same thread holds.
    pub(super) fn is_at_hand(
        &self,
        group: usize,
        value: ValueId,
        at: &[Expr],
        seen: &mut FxHashSet<(ValueId, Vec<Expr>)>,
    ) -> bool {
        let shape = &self.graph.tensor(value).shape;
        if self.owners.get(&value) == Some(&group) {
            let home = &self.groups[group].places[&value].home;
            let same = home == at || Expr::offset(home, shape) == Expr::offset(at, shape);
            return same && !self.groups[group].sealed.contains(&value);
        }
        let independent =
            |values: &[ValueId]| self.reach(values).leaves.iter().all(|leaf| self.owners.get(leaf) != Some(&group));
        let Some(node) = self.floating(value).filter(|_| !independent(&[value]) && seen.insert((value, at.to_vec())))
        else {
            return true;
        };
        match node.op {
            Op::Join(_) => false,
            Op::Gather { .. } => {
                independent(&node.inputs[..1])
                    && node.inputs[1..].iter().all(|&index| self.is_at_hand(group, index, at, seen))
            }
            _ => {
                let at = source_coordinates(&node.op, at, shape, &self.graph.tensor(node.inputs[0]).shape);
                node.inputs.iter().all(|&input| self.is_at_hand(group, input, &at, seen))
            }
        }
    }

    /// Where the elements of `value` lie in the buffer that it rearranges, if it only rearranges one. With
    /// `through_maps`, the first buffer that it is computed from element for element, constants aside.
    pub(super) fn stored_layout(&self, value: ValueId, through_maps: bool) -> Option<Expr> {
        self.find_layout(value, through_maps, &mut FxHashSet::default())
    }

    fn find_layout(&self, value: ValueId, through_maps: bool, seen: &mut FxHashSet<ValueId>) -> Option<Expr> {
        if !seen.insert(value) || (through_maps && self.constants.contains(value)) {
            return None;
        }
        let Some(node) = self.floating(value) else {
            return Some(self.layouts.get(&value).cloned().unwrap_or_else(|| self.row_major(value)));
        };
        if !is_one_to_one(&node.op) || (matches!(node.op, Op::Map(_)) && !through_maps) {
            return None;
        }
        let layout = node.inputs.iter().find_map(|&input| self.find_layout(input, through_maps, seen))?;
        Some(layout_of_result(self.graph, &node, &layout))
    }
}
