//! Groups: how they start, and what may join them.

use hip_ep_ir::{Expr, KernelKind, Node, Op, ValueId};
use rustc_hash::{FxHashMap, FxHashSet};

use super::place::Place;
use super::{DEQUANTIZING_MAPS, Fuser};
use crate::analysis::{LONGEST_INDEX, index_length, is_one_to_one, is_widening};

const MOST_MEMBERS: usize = 128;

/// A group depends only on groups of a lower rank, so that joining the latest one cannot close a cycle.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// False for groups that compute constants.
    pub per_run: bool,
    pub epoch: usize,
    depth: usize,
    id: usize,
}

pub struct Group {
    pub kind: KernelKind,
    pub space: Vec<Expr>,
    pub rank: Rank,
    /// The values that it owns, its reason for being first.
    pub members: Vec<ValueId>,
    /// Its members, and the values that it reads element for element.
    pub places: FxHashMap<ValueId, Place>,
    /// Members that go straight to memory, where no epilogue can use them.
    pub sealed: Vec<ValueId>,
}

impl Fuser<'_> {
    /// Puts a floating value in memory: in an existing group if one will have it, else in a new one.
    pub(super) fn own(&mut self, value: ValueId) {
        if !self.join(value) {
            self.own_apart(value);
        }
    }

    pub(super) fn own_apart(&mut self, value: ValueId) {
        self.own_beside(value, None);
    }

    /// Puts a value in a pointwise group of as many elements, or in a new one. Returns the group.
    pub(super) fn own_beside(&mut self, value: ValueId, group: Option<usize>) -> usize {
        let ty = self.graph.tensor(value).clone();
        let place = Place { home: Expr::var(0, &ty.count()).unravel(&ty.shape), layout: self.row_major(value) };
        let group = group.unwrap_or_else(|| self.start(KernelKind::Pointwise, vec![ty.count()], value));
        self.admit(group, value, place.clone());
        self.adopt_operands(group, value, &place);
        group
    }

    pub(super) fn own_anchor(&mut self, node: &Node) {
        let value = node.outputs[0];
        let shape = self.graph.tensor(value).shape.clone();
        let group = self.start(KernelKind::Anchored, shape, value);
        for &output in &node.outputs {
            let home = Expr::coordinates(&self.graph.tensor(output).shape);
            self.admit(group, output, Place { home, layout: self.row_major(output) });
            if (output != value && !node.op.is_contraction()) || node.op.is_sealed() {
                self.groups[group].sealed.push(output);
            }
        }
    }

    pub(super) fn own_reduction(&mut self, node: &Node) {
        let (input, value) = (node.inputs[0], node.outputs[0]);
        let shape = self.graph.tensor(input).shape.clone();
        let (kept, reduced) = shape.split_at(self.graph.tensor(value).rank());
        let space = vec![Expr::product(kept), Expr::product(reduced)];
        let row = Place { home: Expr::var(0, &space[0]).unravel(kept), layout: self.row_major(value) };
        let element = [row.home.clone(), Expr::var(1, &space[1]).unravel(reduced)].concat();

        let leaves = self.reach(&[input]).leaves;
        let latest = self.latest(&leaves);
        // Totals that one kernel left, such as partial minima and maxima, are finished by one too.
        let is_rows = |group: &&Group| group.kind == KernelKind::Rows;
        let beside = latest.iter().map(|&group| &self.groups[group]).filter(is_rows).flat_map(|group| &group.members);
        let siblings = leaves.iter().chain(beside).filter_map(|leaf| self.reducers.get(leaf).copied());
        let accepts = |&group: &usize| {
            let Group { kind, rank, .. } = self.groups[group];
            (kind, &self.groups[group].space) == (KernelKind::Rows, &space)
                && latest.is_none_or(|latest| self.groups[latest].rank <= rank)
                && self.is_open(group, value)
                && self.is_at_hand(group, input, &element, &mut FxHashSet::default())
        };
        let found = latest.into_iter().chain(siblings).find(accepts);
        let group = found.unwrap_or_else(|| self.start(KernelKind::Rows, space, value));
        self.admit(group, value, row);
        if Some(group) == latest {
            return;
        }
        self.reducers.extend(leaves.into_iter().map(|leaf| (leaf, group)));
        // What the kernel writes per element is laid out like what it reads.
        let layout = self.stored_layout(input, true).unwrap_or_else(|| self.row_major(input));
        self.adopt(group, input, Place { home: element, layout });
    }

    /// Tries to compute a value in the latest group that it depends on.
    pub(super) fn join(&mut self, value: ValueId) -> bool {
        let Some(group) = self.latest(&self.reach(&[value]).leaves).filter(|&group| self.is_open(group, value)) else {
            return false;
        };
        let place = self.place(group, value, &mut FxHashSet::default());
        let place = place.filter(|place| index_length(&place.home) <= LONGEST_INDEX);
        let place = place.filter(|place| self.is_at_hand(group, value, &place.home, &mut FxHashSet::default()));
        place.map(|place| self.admit(group, value, place)).is_some()
    }

    pub(super) fn latest(&self, leaves: &[ValueId]) -> Option<usize> {
        leaves.iter().filter_map(|leaf| self.owners.get(leaf).copied()).max_by_key(|&group| self.groups[group].rank)
    }

    fn is_open(&self, group: usize, value: ValueId) -> bool {
        let Group { rank, members, .. } = &self.groups[group];
        rank.per_run != self.constants.contains(value)
            && rank.epoch == self.epochs.len() - 1
            && members.len() < MOST_MEMBERS
    }

    fn start(&mut self, kind: KernelKind, space: Vec<Expr>, value: ValueId) -> usize {
        let (per_run, epoch, id) = (!self.constants.contains(value), self.epochs.len() - 1, self.groups.len());
        let before = self.latest(&self.reach(&[value]).leaves).map(|group| self.groups[group].rank);
        let depth =
            before.filter(|rank| (rank.per_run, rank.epoch) == (per_run, epoch)).map_or(0, |rank| rank.depth + 1);
        let rank = Rank { per_run, epoch, depth, id };
        self.groups.push(Group {
            kind,
            space,
            rank,
            members: Vec::new(),
            places: FxHashMap::default(),
            sealed: Vec::new(),
        });
        id
    }

    fn admit(&mut self, group: usize, value: ValueId, place: Place) {
        let layout = if self.escaping.contains(&value) { self.row_major(value) } else { place.layout.clone() };
        self.layouts.insert(value, layout);
        self.owners.insert(value, group);
        self.groups[group].members.push(value);
        self.groups[group].places.insert(value, place);
    }

    /// Records that a new group reads `value` element for element, and makes it the owner of a floating map, so
    /// that later kernels can load that instead of computing it again.
    fn adopt(&mut self, group: usize, value: ValueId, place: Place) {
        if self.groups[group].places.contains_key(&value) {
            return;
        }
        self.groups[group].places.insert(value, place.clone());
        let Some(node) = self.floating(value) else { return };
        let cheap =
            is_widening(self.graph, &node) || self.constants.contains(value) || self.reach(&[value]).leaves.is_empty();
        if matches!(node.op, Op::Map(_)) && !cheap && !self.dequantizes(value, DEQUANTIZING_MAPS) {
            self.admit(group, value, place.clone());
        }
        self.adopt_operands(group, value, &place);
    }

    fn adopt_operands(&mut self, group: usize, value: ValueId, place: &Place) {
        let node = self.definitions[&value].clone();
        for &input in node.inputs.iter().filter(|_| is_one_to_one(&node.op)) {
            let place = place.of_operand(self.graph, &node);
            self.adopt(group, input, place);
        }
    }
}
