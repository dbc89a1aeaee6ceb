//! Gathers primitives into kernels.
//!
//! Nodes are taken in order. A value either *floats*, and is computed anew inside each kernel that uses it, or is
//! *owned* by a group, which becomes a kernel and stores the value if anything outside needs it. Views always
//! float. A map joins the latest group that it depends on if each of its elements needs only what the same thread
//! already holds; else it floats until something forces it into memory. Reductions and contractions start groups.

mod build;
mod group;
mod indices;
mod place;
mod round;
mod states;

use std::rc::Rc;

use hip_ep_ir::{Block, Expr, Graph, Node, Op, ScalarOp, ValueId};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::analysis::{Constants, is_one_to_one, is_power_of_two, is_widening, row_major, splat};
use group::Group;
use indices::Chain;

/// The work per element that is worth repeating wherever a value is broadcast.
const REPEATED_COST: u32 = 16;
/// The same for a function of coordinates alone, such as a resized image's weights, which would need a launch.
const POSITION_COST: u32 = 48;
/// A value that takes more nodes than this to compute goes to memory, which bounds each kernel's length.
const MOST_FLOATING_NODES: usize = 160;
/// The same, counting a node again for each chain of views that leads to it. That count can double at every step.
const MOST_EVALUATIONS: usize = 4000;
/// The most chains of views through which one element may read one buffer.
const MOST_READS: usize = 32;
/// Widening, the zero point, the conversion to a float, the scale, and narrowing.
const DEQUANTIZING_MAPS: usize = 5;

pub(crate) fn run(graph: &mut Graph) {
    let body = std::mem::take(&mut graph.body);
    graph.body = Fuser::new(graph, &mut Constants::default(), FxHashMap::default()).block(body, true);
}

/// Kernels between two points at which the host must step in.
#[derive(Default)]
struct Epoch {
    /// Nodes that need no kernel of this epoch, and go before them all.
    head: Vec<Node>,
    /// The node that ends it.
    barrier: Option<Node>,
}

struct Fuser<'g> {
    graph: &'g mut Graph,
    constants: &'g mut Constants,
    /// The primitive behind each value that is not simply a buffer.
    definitions: FxHashMap<ValueId, Rc<Node>>,
    /// Those of this block, in running order.
    order: Vec<Rc<Node>>,
    groups: Vec<Group>,
    owners: FxHashMap<ValueId, usize>,
    /// Where in its buffer each element of an owned value goes. All other buffers are row-major.
    layouts: FxHashMap<ValueId, Expr>,
    /// Values that leave the reach of kernels, and so must be row-major.
    escaping: FxHashSet<ValueId>,
    /// Maps whose only use is to be reduced.
    reduced_only: FxHashSet<ValueId>,
    /// The last group that reduces along each value.
    reducers: FxHashMap<ValueId, usize>,
    chains: FxHashMap<ValueId, Chain>,
    /// The copies that cut chains of views.
    restarts: FxHashMap<ValueId, ValueId>,
    /// The arguments of a loop's body.
    carried: Vec<ValueId>,
    epochs: Vec<Epoch>,
}

/// What computing some values involves, down to those that are in memory.
#[derive(Default)]
struct Reach {
    leaves: Vec<ValueId>,
    nodes: usize,
    cost: u32,
}

impl<'g> Fuser<'g> {
    fn new(graph: &'g mut Graph, constants: &'g mut Constants, definitions: FxHashMap<ValueId, Rc<Node>>) -> Self {
        let (groups, owners, layouts, escaping, reduced_only, reducers) = Default::default();
        let (order, chains, restarts, carried) = Default::default();
        let epochs = vec![Epoch::default()];
        Self {
            graph,
            constants,
            definitions,
            order,
            groups,
            owners,
            layouts,
            escaping,
            reduced_only,
            reducers,
            chains,
            restarts,
            carried,
            epochs,
        }
    }

    /// Each result of the outermost block gets a buffer of its own, which the caller of the program provides.
    fn block(mut self, block: Block, outermost: bool) -> Block {
        self.look_ahead(&block);
        self.carried.extend(block.arguments.iter().filter(|_| !outermost));
        let mut results = block.results.clone();
        let mut positions: FxHashMap<ValueId, Vec<usize>> = FxHashMap::default();
        results.iter().enumerate().for_each(|(position, &value)| positions.entry(value).or_default().push(position));
        let mut states = Vec::new();
        // A result is settled as soon as it exists, while its producer's group is still open.
        let mut settle = |fuser: &mut Self, values: &[ValueId]| {
            for &value in values {
                for (repeat, position) in positions.remove(&value).unwrap_or_default().into_iter().enumerate() {
                    let computed = fuser.definitions.contains_key(&value) && !fuser.constants.contains(value);
                    let shared = outermost && (repeat > 0 || !computed);
                    states
                        .extend((outermost && !shared && fuser.is_state(value, &block.arguments)).then_some(position));
                    results[position] = if shared { fuser.copy(value, false) } else { fuser.buffer(value) };
                }
            }
        };
        for node in block.nodes {
            let outputs = node.outputs.clone();
            self.node(node);
            settle(&mut self, &outputs);
        }
        settle(&mut self, &block.results);
        self.copy_states(&mut results, &states);
        Block { nodes: self.into_nodes(&results), arguments: block.arguments, results }
    }

    fn look_ahead(&mut self, block: &Block) {
        self.escaping.extend(&block.results);
        let mut otherwise_used: FxHashSet<ValueId> = block.results.iter().copied().collect();
        for node in block.nodes.iter().rev() {
            let passes_on =
                is_one_to_one(&node.op) && node.op != Op::Materialize && !otherwise_used.contains(&node.outputs[0]);
            if passes_on {
                self.reduced_only.insert(node.outputs[0]);
            } else if !matches!(node.op, Op::Reduce { .. }) {
                otherwise_used.extend(node.uses());
            }
            if matches!(node.op, Op::Read(_) | Op::If { .. } | Op::While { .. }) {
                self.escaping.extend(node.uses());
            }
        }
    }

    fn node(&mut self, mut node: Node) {
        match node.op {
            Op::Check { .. } | Op::Define(..) | Op::Draw { .. } => return self.epoch().head.push(node),
            Op::Read(_) | Op::If { .. } | Op::While { .. } => return self.barrier(node),
            _ => self.constants.note(self.graph, &node),
        }
        if matches!(&node.op, Op::Constant(data) if data.is_dense()) {
            return self.epoch().head.push(node);
        }
        self.bound_indices(&mut node);
        let (value, node) = (node.outputs[0], self.define(node));
        if !self.constants.contains(value) {
            node.inputs.iter().for_each(|&input| self.precompute(input, &mut FxHashSet::default()));
        }
        for (position, &input) in node.inputs.iter().enumerate() {
            if let Some(budget) = self.budget_if_repeated(&node, position) {
                self.store_if_costly(input, budget, &mut FxHashSet::default());
            }
        }
        if matches!(node.op, Op::Scatter { .. }) {
            self.free_targets(&node);
        }
        if matches!(node.op, Op::Attention { .. }) {
            self.store_mask(node.inputs[3], &self.graph.tensor(node.inputs[3]).count(), &mut FxHashSet::default());
        }
        match node.op {
            Op::Reduce { .. } => self.own_reduction(&node),
            _ if node.op.is_anchor() => self.own_anchor(&node),
            Op::Materialize if self.stored_layout(value, false) != Some(self.row_major(value)) => {
                self.escaping.insert(value);
                self.own(value);
            }
            // The scatter that follows can leave it out, unless it is stored.
            Op::Map(ScalarOp::SelectOrKeep) => {}
            Op::Map(_) if self.dequantizes(value, DEQUANTIZING_MAPS) => {}
            Op::Map(_)
                if !self.reduced_only.contains(&value) && !is_widening(self.graph, &node) && self.join(value) => {}
            _ if self.reach(&node.inputs).nodes > MOST_FLOATING_NODES || self.unfolds_too_far(value) => self.own(value),
            _ => {}
        }
    }

    fn define(&mut self, node: Node) -> Rc<Node> {
        let node = Rc::new(node);
        self.definitions.extend(node.outputs.iter().map(|&output| (output, node.clone())));
        self.order.push(node.clone());
        node
    }

    fn epoch(&mut self) -> &mut Epoch {
        self.epochs.last_mut().expect("there is always an open epoch")
    }

    fn barrier(&mut self, mut node: Node) {
        node.inputs.iter_mut().for_each(|input| *input = self.buffer(*input));
        for region in &mut node.regions {
            let (mut literals, mut buffers) = (FxHashMap::default(), FxHashMap::default());
            for value in region.captures() {
                match self.definitions.get(&value).filter(|literal| matches!(literal.op, Op::Constant(_))) {
                    Some(literal) => {
                        // The region may store it, and so may others, each under a name of its own.
                        let own = self.graph.add_value(self.graph.tensor(value).clone(), None);
                        let literal = Node { outputs: vec![own], ..Node::clone(literal) };
                        self.constants.note(self.graph, &literal);
                        literals.insert(own, Rc::new(literal));
                        buffers.insert(value, own);
                    }
                    None => buffers.extend([(value, self.buffer(value))]),
                }
            }
            rename(region, &buffers);
            *region = Fuser::new(self.graph, self.constants, literals).block(std::mem::take(region), false);
        }
        if node.regions.is_empty() && !self.owners.contains_key(&node.inputs[0]) {
            self.epoch().head.push(node);
        } else {
            self.epoch().barrier = Some(node);
            self.epochs.push(Epoch::default());
        }
    }

    fn row_major(&self, value: ValueId) -> Expr {
        row_major(&self.graph.tensor(value).shape)
    }

    /// The node behind a value that is not in memory.
    fn floating(&self, value: ValueId) -> Option<Rc<Node>> {
        self.definitions.get(&value).filter(|_| !self.owners.contains_key(&value)).cloned()
    }

    /// A value equal to `value` that has a row-major buffer.
    fn buffer(&mut self, value: ValueId) -> ValueId {
        if self.floating(value).is_some() {
            self.escaping.insert(value);
            self.own(value);
        }
        match self.layouts.get(&value) {
            Some(layout) if *layout != self.row_major(value) => self.copy(value, true),
            _ => value,
        }
    }

    /// A new row-major value equal to `value`. Unless it may be `constant`, every run writes it.
    fn copy(&mut self, value: ValueId, constant: bool) -> ValueId {
        let copy = self.define_copy(value, constant);
        self.own(copy);
        copy
    }

    fn define_copy(&mut self, value: ValueId, constant: bool) -> ValueId {
        let copy = self.graph.add_value(self.graph.tensor(value).clone(), None);
        let node = Node::new(Op::Materialize, [value], [copy]);
        if constant {
            self.constants.note(self.graph, &node);
        }
        self.define(node);
        self.escaping.insert(copy);
        copy
    }

    fn reach(&self, roots: &[ValueId]) -> Reach {
        let (mut reach, mut seen, mut pending) = (Reach::default(), FxHashSet::default(), roots.to_vec());
        while let Some(value) = pending.pop() {
            match self.floating(value) {
                _ if !seen.insert(value) => {}
                None => reach.leaves.push(value),
                Some(node) => {
                    reach.nodes += 1;
                    let scales = node.op == Op::Map(ScalarOp::Div)
                        && splat(self.graph, node.inputs[1], |value| self.floating(value)).is_some_and(is_power_of_two);
                    reach.cost += if scales { 1 } else { cost(&node.op) };
                    pending.extend(&node.inputs);
                }
            }
        }
        reach
    }

    /// Whether at most so many maps compute `value` from bytes and constants. It is the bytes that should be stored.
    fn dequantizes(&self, value: ValueId, maps: usize) -> bool {
        let Some(node) = self.floating(value).filter(|_| maps > 0) else { return false };
        match (&node.op, &node.inputs[..]) {
            (Op::Map(ScalarOp::Cast), &[steps]) if self.graph.tensor(steps).dtype.is_byte() => {
                is_widening(self.graph, &node)
            }
            (Op::Map(ScalarOp::Cast | ScalarOp::Narrow), &[input]) => {
                self.graph.tensor(value).dtype.is_float() && self.dequantizes(input, maps - 1)
            }
            (Op::Map(ScalarOp::Sub | ScalarOp::Mul), &[input, parameter]) => {
                self.dequantizes(input, maps - 1)
                    && self.reach(&[parameter]).leaves.iter().all(|&leaf| self.constants.contains(leaf))
            }
            _ => false,
        }
    }

    fn unfolds_too_far(&self, value: ValueId) -> bool {
        // Paths that differ only in their maps arrive at the same coordinates, and share a number.
        let (mut paths, mut seen, mut pending) = (FxHashMap::default(), FxHashSet::default(), vec![(value, 0)]);
        let mut reads: FxHashMap<ValueId, usize> = FxHashMap::default();
        while let Some((value, path)) = pending.pop().filter(|_| seen.len() <= MOST_EVALUATIONS) {
            if !seen.insert((value, path)) {
                continue;
            }
            let Some(node) = self.floating(value) else {
                *reads.entry(value).or_default() += 1;
                continue;
            };
            for (position, &input) in node.inputs.iter().enumerate() {
                let (next, moves) = (paths.len() + 1, !matches!(node.op, Op::Map(_)));
                pending.push((input, if moves { *paths.entry((path, value, position)).or_insert(next) } else { path }));
            }
        }
        seen.len() > MOST_EVALUATIONS || reads.into_values().any(|count| count > MOST_READS)
    }

    /// Moves the arithmetic on constants inside `value` to load time.
    fn precompute(&mut self, value: ValueId, seen: &mut FxHashSet<ValueId>) {
        let Some(node) = self.floating(value).filter(|_| self.constants.contains(value) && seen.insert(value)) else {
            return;
        };
        let computes =
            matches!(node.op, Op::Map(_) | Op::Gather { .. } | Op::Join(_)) && !is_widening(self.graph, &node);
        if computes && self.constants.is_worth_storing(self.graph, value) {
            self.own(value);
        } else {
            node.inputs.iter().for_each(|&input| self.precompute(input, seen));
        }
    }

    /// If the node reads elements of this operand many times, the work per element that it can afford to repeat.
    fn budget_if_repeated(&self, node: &Node, position: usize) -> Option<u32> {
        let result = self.graph.tensor(node.outputs[0]);
        let repeats = |index: &[Expr]| {
            let used = index.iter().fold(0, |used, expr| used | expr.vars());
            let ignored = result.shape.iter().enumerate().any(|(axis, size)| !size.is(1) && used >> axis & 1 == 0);
            ignored || index.iter().any(|expr| expr.vars().count_ones() > 1)
        };
        let grows = || {
            let source = self.graph.tensor(node.inputs[position]).count();
            (source * 2).never_exceeds(&result.count())
        };
        match &node.op {
            Op::View(index) if repeats(index) || grows() => Some(REPEATED_COST),
            Op::Join(pieces) if repeats(&pieces[position].index) => Some(REPEATED_COST),
            Op::Gather { .. } if position == 0 && grows() => Some(REPEATED_COST),
            Op::Depthwise(_) => Some(REPEATED_COST),
            Op::Contract if self.picks_matrices(node.inputs[position]) => None,
            // An operand is read once for each tile along the other's rows.
            Op::Contract if result.shape[2 - position].never_exceeds(&64.into()) => Some(REPEATED_COST),
            Op::Contract | Op::Sort { .. } | Op::Merge { .. } => Some(0),
            Op::QuantizedContract { .. } | Op::Rnn { .. } if position == 0 => Some(0),
            // Keys and values are read once for each tile of queries, and a bias once. Pages are read where they lie.
            Op::Attention { .. } if position == 1 || position == 2 => {
                Some(if self.is_looked_up(node.inputs[position]) { REPEATED_COST } else { 0 })
            }
            _ => None,
        }
    }

    /// Whether `value` is whole matrices among constant ones, as experts are. A product reads those where they lie.
    fn picks_matrices(&self, value: ValueId) -> bool {
        let Some(node) = self.floating(value) else { return false };
        let Op::Gather { index, .. } = &node.op else { return false };
        let at = Expr::coordinates(&self.graph.tensor(value).shape);
        let by_group = |&given: &ValueId| {
            self.floating(given).is_some_and(|spread| matches!(&spread.op, Op::View(index) if index[..] == at[..1]))
        };
        self.constants.contains(node.inputs[0]) && index.ends_with(&at[1..]) && node.inputs[1..].iter().all(by_group)
    }

    /// Whether `value` comes from a gather by way of first operands.
    fn is_looked_up(&self, value: ValueId) -> bool {
        let first_operand = |node: &Rc<Node>| self.floating(*node.inputs.first()?);
        std::iter::successors(self.floating(value), first_operand).any(|node| matches!(node.op, Op::Gather { .. }))
    }

    /// A scatter can update what a loop carries in place only if it does not also read that.
    fn free_targets(&mut self, scatter: &Node) {
        let (targets, others) = scatter.inputs.split_at(scatter.outputs.len());
        for &other in others {
            let is_target = |leaf: &ValueId| targets.contains(leaf) && self.carried.contains(leaf);
            if self.floating(other).is_some() && self.reach(&[other]).leaves.iter().any(is_target) {
                self.own(other);
            }
        }
    }

    /// Attention takes its bias one element at a time, so the parts of it that have fewer elements than the
    /// `scores`, and are shared by heads and layers, are worth storing at almost any cost.
    fn store_mask(&mut self, value: ValueId, scores: &Expr, seen: &mut FxHashSet<ValueId>) {
        if self.graph.tensor(value).count() != *scores {
            self.store_if_costly(value, 1, seen);
        } else if let Some(node) = self.floating(value).filter(|_| seen.insert(value)) {
            node.inputs.iter().for_each(|&input| self.store_mask(input, scores, seen));
        }
    }

    fn store_if_costly(&mut self, value: ValueId, budget: u32, seen: &mut FxHashSet<ValueId>) {
        let Some(node) = self.floating(value).filter(|_| !self.constants.contains(value) && seen.insert(value)) else {
            return;
        };
        if !matches!(node.op, Op::Map(_) | Op::Gather { .. }) || is_widening(self.graph, &node) {
            node.inputs.iter().for_each(|&input| self.store_if_costly(input, budget, seen));
        } else if let Reach { cost, leaves, .. } = self.reach(&[value])
            && cost > if leaves.is_empty() && budget > 0 { POSITION_COST } else { budget }
        {
            self.own(value);
        }
    }
}

/// Roughly the instructions that one element takes.
fn cost(op: &Op) -> u32 {
    match op {
        Op::Map(op) if op.is_conversion() => 0,
        Op::Map(ScalarOp::Floor | ScalarOp::Ceil | ScalarOp::Round) => 1,
        Op::Map(ScalarOp::Div | ScalarOp::Rem | ScalarOp::Pow | ScalarOp::Quantize) => 20,
        Op::Map(op) if op.is_float_function() => 20,
        Op::Map(_) => 1,
        Op::Gather { .. } => 3,
        _ => 0,
    }
}

fn rename(block: &mut Block, names: &FxHashMap<ValueId, ValueId>) {
    let used = block.nodes.iter_mut().flat_map(|node| &mut node.inputs).chain(&mut block.results);
    used.for_each(|value| *value = names.get(value).copied().unwrap_or(*value));
    block.nodes.iter_mut().flat_map(|node| &mut node.regions).for_each(|region| rename(region, names));
}
