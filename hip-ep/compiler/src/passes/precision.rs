//! Rounds the `float32` operands of products and attention to a half type, for matrix cores. Sums and results stay wide.
//!
//! An operand is rounded before any view of it, so that the kernel which computes it also stores it as halves.

use hip_ep_ir::{Block, DType, Graph, Node, Op, ScalarOp, TensorType, ValueId};
use rustc_hash::{FxHashMap, FxHashSet};

use super::rewrite::{Rewriter, rewrite};
use crate::analysis::is_view;

/// A shallower product gains nothing, and is often of coordinates or angles.
const LEAST_DEPTH: i64 = 16;
/// The largest of a tensor's weights must lie in this range. Below it, the others would lose bits.
const HALF_WEIGHTS: std::ops::Range<f32> = 1.0 / 4096.0..65520.0;

pub fn run(graph: &mut Graph) {
    let (half, mut has_relaxed) = (graph.mixing.precision.half(), false);
    graph.body.walk_mut(&mut |node| has_relaxed |= is_relaxed(node));
    if half.is_none() && !has_relaxed {
        return;
    }
    let mut mixer = Mixer::default();
    note_sensitive(graph, &graph.body, &mut mixer.sensitive);
    rewrite(graph, |r, node| {
        mixer.note_exact(r, node);
        let half = half.or(is_relaxed(node).then_some(DType::F16))?;
        if node.op.is_anchor() && r.graph.tensor(node.inputs[0]).dtype == DType::F32 {
            mixer.mix(r, node, half);
        }
        None
    });
    super::dce::run(graph);
}

fn is_relaxed(node: &Node) -> bool {
    matches!(node.op, Op::QuantizedContract { relaxed: true, .. })
}

/// Whether the node chooses among constant matrices, as for experts.
fn is_lookup(r: &Rewriter<'_>, node: &Node) -> bool {
    matches!(node.op, Op::Gather { .. })
        && r.constants.contains(node.inputs[0])
        && r.graph.tensor(node.inputs[0]).rank() == 3
}

/// Notes the values whose error becomes that of an angle or of a logarithm's argument, with no product between.
fn note_sensitive(graph: &Graph, block: &Block, sensitive: &mut FxHashSet<ValueId>) {
    for node in block.nodes.iter().rev() {
        node.regions.iter().for_each(|region| note_sensitive(graph, region, sensitive));
        let is_sensitive = match node.op {
            Op::Map(ScalarOp::Sin | ScalarOp::Cos | ScalarOp::Tan | ScalarOp::Log) => true,
            Op::Map(ScalarOp::Exp) => false,
            ref op => (is_view(op) || matches!(op, Op::Map(_))) && sensitive.contains(&node.outputs[0]),
        };
        sensitive.extend(node.inputs.iter().filter(|&&input| is_sensitive && graph.tensor(input).dtype.is_float()));
    }
}

#[derive(Default)]
struct Mixer {
    sensitive: FxHashSet<ValueId>,
    /// Values that count, or that are computed from counting alone, as a Fourier transform's matrix is.
    exact: FxHashSet<ValueId>,
    demoted: FxHashMap<(ValueId, DType), ValueId>,
    fitting: FxHashMap<ValueId, bool>,
}

impl Mixer {
    fn note_exact(&mut self, r: &Rewriter<'_>, node: &Node) {
        let is_exact = |input: &ValueId| self.exact.contains(input);
        let passes_on = (is_view(&node.op) || matches!(node.op, Op::Map(_)))
            && node.inputs.iter().any(is_exact)
            && node.inputs.iter().all(|input| is_exact(input) || r.number(*input).is_some());
        let is_count = node.op == Op::Map(ScalarOp::Cast) && {
            let from = r.graph.tensor(node.inputs[0]).dtype;
            from.is_integer() && from.bits() == 64
        };
        if passes_on || is_count || matches!(node.op, Op::Iota(_)) {
            self.exact.insert(node.outputs[0]);
        }
    }

    fn mix(&mut self, r: &mut Rewriter<'_>, node: &mut Node, half: DType) {
        let is_wide = |&position: &usize| r.graph.tensor(node.inputs[position]).dtype == DType::F32;
        let operands: Vec<usize> = match node.op {
            Op::Attention { .. } => vec![0, 1, 2],
            Op::Contract | Op::QuantizedContract { .. } => (0..node.inputs.len()).filter(is_wide).collect(),
            _ => return,
        };
        let is_head =
            |&operand: &ValueId| r.graph.tensor(operand).shape[2].never_exceeds(&Op::widest_head(half).into());
        let suits =
            if node.op.is_contraction() { self.is_worth_mixing(r, node) } else { node.inputs[..3].iter().all(is_head) };
        if suits && (half == DType::BF16 || operands.iter().all(|&position| self.fits(r, node.inputs[position]))) {
            for position in operands {
                node.inputs[position] = self.demote(r, node.inputs[position], half);
            }
        }
    }

    fn is_worth_mixing(&self, r: &Rewriter<'_>, product: &Node) -> bool {
        r.graph.tensor(product.inputs[0]).shape[2].range().1 >= LEAST_DEPTH.into()
            && !product.inputs.iter().any(|input| self.exact.contains(input))
            && !product.outputs.iter().any(|output| self.sensitive.contains(output))
            && !product.inputs.iter().all(|&input| r.constants.contains(input))
    }

    /// Whether `value` fits `float16`, as far as is known before a run.
    fn fits(&mut self, r: &Rewriter<'_>, value: ValueId) -> bool {
        if let Some(&fits) = self.fitting.get(&value) {
            return fits;
        }
        let fits = match r.definition(value).as_deref() {
            Some(Node { op: Op::Constant(data), .. }) => data.sample().is_ok_and(|bytes| {
                let bits = bytes.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes) & !(1 << 31));
                bits.max().map(f32::from_bits).is_none_or(|largest| largest == 0.0 || HALF_WEIGHTS.contains(&largest))
            }),
            Some(node) if is_view(&node.op) => node.inputs.iter().all(|&input| self.fits(r, input)),
            Some(node) if is_lookup(r, node) => self.fits(r, node.inputs[0]),
            _ => !r.graph.mixing.overflowed.contains(&r.graph.tensor(value).class()),
        };
        self.fitting.insert(value, fits);
        fits
    }

    fn demote(&mut self, r: &mut Rewriter<'_>, value: ValueId, half: DType) -> ValueId {
        if let Some(&known) = self.demoted.get(&(value, half)).filter(|&&known| r.definition(known).is_some()) {
            return known;
        }
        let ty = TensorType::new(half, r.graph.tensor(value).shape.clone());
        let demoted = match (r.number(value), r.definition(value)) {
            (Some(number), _) => r.filled(half, number.into(), &ty.shape),
            (_, Some(node)) if is_view(&node.op) => {
                let inputs: Vec<ValueId> = node.inputs.iter().map(|&input| self.demote(r, input, half)).collect();
                r.insert(node.op.clone(), &inputs, ty)
            }
            (_, Some(node)) if is_lookup(r, &node) => {
                let inputs = [&[self.demote(r, node.inputs[0], half)], &node.inputs[1..]].concat();
                r.insert(node.op.clone(), &inputs, ty)
            }
            _ => r.insert(Op::Map(ScalarOp::Demote), &[value], ty),
        };
        self.demoted.insert((value, half), demoted);
        demoted
    }
}
