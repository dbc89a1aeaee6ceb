//! Finds which kernel may overwrite an input, or what a loop carries.
//!
//! Control flow copies no bytes, so an input's memory has other names too.

use hip_ep_ir::{Block, Graph, Node, Op, ValueId};
use hip_ep_program::Buffer;
use rustc_hash::{FxHashMap, FxHashSet};

pub struct Aliases<'g> {
    /// For each value, the positions of the inputs whose memory it may be.
    inputs: FxHashMap<ValueId, FxHashSet<usize>>,
    /// The last node to use each input, under any name.
    last_readers: FxHashMap<usize, &'g Node>,
    /// The same for each argument of a loop's body that is not among its results. The runtime counts its other names.
    last_in_turn: FxHashMap<ValueId, &'g Node>,
}

impl<'g> Aliases<'g> {
    pub fn new(graph: &'g Graph) -> Self {
        let own = |(position, &value): (usize, &ValueId)| (value, FxHashSet::from_iter([position]));
        let inputs = graph.body.arguments.iter().enumerate().map(own).collect();
        let mut aliases = Self { inputs, last_readers: FxHashMap::default(), last_in_turn: FxHashMap::default() };
        aliases.note_loops(&graph.body);
        for node in &graph.body.nodes {
            // A loop can pass a value on from one of its arguments to another.
            while aliases.pass_through(node) {}
            for value in node.uses() {
                aliases
                    .last_readers
                    .extend(aliases.inputs.get(&value).into_iter().flatten().map(|&input| (input, node)));
            }
        }
        aliases
    }

    fn note_loops(&mut self, block: &'g Block) {
        let controls = block.nodes.iter().filter(|node| matches!(node.op, Op::If { .. } | Op::While { .. }));
        for region in controls.flat_map(|node| &node.regions) {
            let spent: FxHashSet<&ValueId> =
                region.arguments.iter().filter(|&value| !region.results.contains(value)).collect();
            for node in &region.nodes {
                let uses = node.uses().into_iter().filter(|value| spent.contains(value));
                self.last_in_turn.extend(uses.map(|value| (value, node)));
            }
            self.note_loops(region);
        }
    }

    /// Whether a loop carries `value`, and nothing after `kernel` in the turn reads it.
    pub fn is_spent(&self, value: ValueId, kernel: &Node) -> bool {
        self.last_in_turn.get(&value).is_some_and(|&last| std::ptr::eq(last, kernel))
    }

    /// Follows inputs once through a node. Returns whether that found anything new.
    fn pass_through(&mut self, node: &Node) -> bool {
        if !matches!(node.op, Op::If { .. } | Op::While { .. }) {
            return false;
        }
        let mut grew = self.pass(&node.inputs, &node.outputs);
        for region in &node.regions {
            grew |= self.pass(&node.outputs, &region.arguments);
            region.nodes.iter().for_each(|inner| grew |= self.pass_through(inner));
            grew |= self.pass(&region.results, &node.outputs);
        }
        grew
    }

    fn pass(&mut self, sources: &[ValueId], destinations: &[ValueId]) -> bool {
        let mut grew = false;
        for (source, &destination) in sources.iter().zip(destinations) {
            for input in self.inputs.get(source).cloned().into_iter().flatten() {
                grew |= self.inputs.entry(destination).or_default().insert(input);
            }
        }
        grew
    }

    /// If `kernel` ends the graph and reads no input, the inputs that its results replace: each result's position,
    /// with that of each input of its type from which the operand in the same position was computed.
    pub fn replaced(&self, graph: &Graph, kernel: &Node) -> Vec<(usize, usize)> {
        let body = &graph.body;
        if !body.nodes.last().is_some_and(|last| std::ptr::eq(last, kernel))
            || kernel.inputs.iter().any(|value| self.inputs.contains_key(value))
        {
            return Vec::new();
        }
        let mut pairs = Vec::new();
        for (position, (operand, &result)) in kernel.inputs.iter().zip(&kernel.outputs).enumerate() {
            let producer = body.nodes.iter().find(|node| node.outputs.contains(operand));
            let alike =
                producer.iter().flat_map(|node| &node.inputs).filter(|&&input| graph[input].ty == graph[result].ty);
            pairs.extend(alike.filter_map(|input| Some((position, body.arguments.iter().position(|it| it == input)?))));
        }
        pairs
    }

    /// Whether `buffer` is an input that nothing after `kernel` reads, and that `kernel` reads under one name only.
    pub fn may_overwrite(&self, buffer: Buffer, kernel: &Node) -> bool {
        let Buffer::Input(input) = buffer else { return false };
        let names = kernel.inputs.iter().filter(|value| self.inputs.get(value).is_some_and(|set| set.contains(&input)));
        self.last_readers.get(&input).is_some_and(|&last| std::ptr::eq(last, kernel)) && names.count() == 1
    }
}
