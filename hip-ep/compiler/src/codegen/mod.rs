//! From a fused graph to a program: the source of each kernel, and the steps that launch them.
//!
//! `describe` states each kernel as a problem, [`plan`] chooses its configs, and a module for each family emits them.

mod aliases;
mod attention;
mod depthwise;
mod describe;
mod dot;
mod duration;
mod emitter;
mod gemm;
mod gemv;
mod index;
mod lookups;
mod ordered;
mod patch;
mod pointwise;
mod recurrence;
mod repeats;
mod rnn;
mod rows;
mod scalar;
mod scatter;
mod schedule;
mod sharing;
mod skinny;
mod source;
mod tile;
mod traffic;
mod values;

use std::rc::Rc;

use hip_ep_ir::{Block, Combine, Expr, Graph, Kernel, KernelKind, Node, Op, TensorType, ValueId};
use hip_ep_program::{Argument, Buffer, Dialect, Hardware};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

pub use schedule::{generate, trial};
use sharing::Number;
use source::{Draft, Generated};

use crate::Error;
use crate::plan::attention_fma::FmaAttention;
use crate::plan::ordered::{Merge, Scan, Sort, Suppress};
use crate::plan::{self, Config, Planner, Problem};

/// The text that every kernel for this hardware starts with.
fn prelude(hardware: &Hardware) -> String {
    let platform = match hardware.dialect {
        Dialect::Hip => include_str!("../kernels/amd.hip"),
        Dialect::Cuda => include_str!("../kernels/nvidia.hip"),
    };
    let wave = format!("\nconstexpr int WAVE_SIZE = {};\n", hardware.wave_size);
    [include_str!("../kernels/types.hip"), &wave, platform, include_str!("../kernels/common.hip")].concat()
}

/// A kernel node, with all that generating its source needs.
struct Fused<'g> {
    graph: &'g Graph,
    planner: Planner<'g>,
    /// The configs to emit in place of the planned ones.
    trial: Option<&'g [Config]>,
    node: &'g Node,
    kernel: &'g Kernel,
    definitions: FxHashMap<ValueId, &'g Node>,
    /// The products that are only summed, and so may be contracted into their sums.
    summed: FxHashSet<ValueId>,
    /// The buffers of its operands, then those of its results, then any workspace.
    buffers: Vec<Buffer>,
    /// The kernel before it, if it does that one's work whenever it has a single row.
    absorbed: Option<&'g Fused<'g>>,
    /// Whether later kernels need that row too.
    shares_row: bool,
}

impl<'g> Fused<'g> {
    fn new(graph: &'g Graph, planner: Planner<'g>, node: &'g Node, kernel: &'g Kernel, buffers: Vec<Buffer>) -> Self {
        let defined = |inner: &'g Node| inner.outputs.iter().map(move |&output| (output, inner));
        let definitions = node.regions[0].nodes.iter().flat_map(defined).collect();
        Self {
            graph,
            planner,
            trial: None,
            node,
            kernel,
            definitions,
            summed: summed(&node.regions[0]),
            buffers,
            absorbed: None,
            shares_row: false,
        }
    }

    fn hardware(&self) -> &Hardware {
        &self.planner.machine.hardware
    }

    fn nodes(&self) -> &'g [Node] {
        &self.node.regions[0].nodes
    }

    fn ty(&self, value: ValueId) -> &'g TensorType {
        self.graph.tensor(value)
    }

    /// The types of its operands, then those of its results.
    fn buffer_types(&self) -> impl Iterator<Item = &'g TensorType> {
        self.node.inputs.iter().chain(&self.node.outputs).map(|&value| self.graph.tensor(value))
    }

    /// The position of the operand that a value in the region stands for.
    fn operand(&self, value: ValueId) -> Option<usize> {
        self.node.regions[0].arguments.iter().position(|&argument| argument == value)
    }

    /// The most elements that a thread should handle at once: 16 bytes of the bulkiest buffers.
    fn widest_vector(&self) -> i64 {
        // Wider results would go out in two halves, each with gaps.
        let all = Expr::product(&self.kernel.space);
        let stores_words =
            self.node.outputs.iter().map(|&it| self.ty(it)).any(|ty| ty.dtype.bits() >= 32 && ty.count() == all);
        if !stores_words && self.buffer_types().any(|ty| ty.dtype.bits() <= 16) { 8 } else { 4 }
    }

    /// The ONNX nodes that it computes. Literals are shared between nodes, so theirs say nothing.
    fn labels(&self) -> Vec<String> {
        let mut literals = FxHashSet::default();
        let mut seen = FxHashSet::from_iter([""]);
        let computes = |node: &&'g Node| {
            let literal =
                matches!(node.op, Op::Constant(_) | Op::View(_)) && node.inputs.iter().all(|v| literals.contains(v));
            literals.extend(literal.then_some(node.outputs[0]));
            !literal && seen.insert(&node.label)
        };
        self.nodes().iter().filter(computes).map(|node| node.label.to_string()).collect()
    }

    /// The arithmetic that it must do.
    fn flops(&self) -> Expr {
        Expr::sum(self.nodes().iter().filter_map(|node| self.flops_of(node)))
    }

    fn flops_of(&self, node: &Node) -> Option<Expr> {
        match &node.op {
            Op::Map(op) if !op.is_conversion() => Some(self.ty(node.outputs[0]).count()),
            Op::Reduce { .. } => Some(self.ty(node.inputs[0]).count()),
            Op::Contract | Op::QuantizedContract { .. } => Some(
                self.ty(node.outputs[0]).count() * &self.ty(node.inputs[0]).shape[2] * (2 * node.outputs.len() as i64),
            ),
            Op::Attention { .. } => {
                let depth = &self.ty(node.inputs[0]).shape[2] + &self.ty(node.inputs[2]).shape[2];
                Some(self.elements_read(node, 3) * depth * 2)
            }
            Op::Depthwise(_) => {
                Some(self.ty(node.outputs[0]).count() * Expr::product(&self.ty(node.inputs[1]).shape[..2]) * 2)
            }
            Op::Rnn { .. } => {
                let weights = &self.ty(node.inputs[0]).shape;
                Some(self.ty(node.outputs[0]).count() * &weights[1] * &weights[3] * 2)
            }
            _ => None,
        }
    }

    /// The launches that compute it, in order.
    fn generate(&self) -> Result<Vec<Stage>, Error> {
        let anchors: Vec<&Node> = self.nodes().iter().filter(|node| node.op.is_anchor()).collect();
        let reduces = self.nodes().iter().any(|node| matches!(node.op, Op::Reduce { .. }));
        Ok(vec![match (self.kernel.kind, self.kernel.space.len(), &anchors[..], reduces) {
            _ if self.kernel.space.first().is_some_and(|extent| extent.is(0)) => Stage::default(),
            (KernelKind::Pointwise, 1, [], false) => {
                self.stage(describe::pointwise(self), |_, c| pointwise::emit(self, c))
            }
            (KernelKind::Rows, 2, [], _) => self.stage(describe::rows(self), |p, c| rows::emit(self, p, c)),
            (KernelKind::Anchored, _, [node], false) if self.kernel.space == self.ty(node.outputs[0]).shape => {
                match node.op {
                    Op::Attention { .. } if !self.ty(node.inputs[0]).dtype.is_half() => {
                        let problem = FmaAttention(describe::attention(self, node));
                        self.stage(problem, |p, c| attention::emit_fma(self, node, p, c))
                    }
                    Op::Attention { .. } => {
                        self.stage(describe::attention(self, node), |p, c| attention::emit(self, node, p, c))
                    }
                    Op::Recurrence { .. } => {
                        self.stage(describe::recurrence(self, node), |p, c| recurrence::emit(self, node, p, c))
                    }
                    Op::Rnn { .. } => self.stage(rnn::describe(self, node), |p, c| rnn::emit(self, node, p, c)),
                    Op::Depthwise(_) => {
                        self.stage(depthwise::describe(self, node), |p, c| depthwise::emit(self, node, p, c))
                    }
                    Op::Scan(combine) => {
                        self.stage::<Scan>(describe::ordered(self, node), |_, c| ordered::scan(self, node, combine, c))
                    }
                    Op::Sort { descending } => self
                        .stage::<Sort>(describe::ordered(self, node), |_, c| ordered::sort(self, node, descending, c)),
                    Op::Merge { descending, ref run } => self.stage(Merge(describe::ordered(self, node)), |_, c| {
                        ordered::merge(self, node, descending, run, c)
                    }),
                    Op::Suppress => {
                        self.stage(Suppress(describe::ordered(self, node)), |_, c| ordered::suppress(self, node, c))
                    }
                    Op::Scatter { .. } => return Ok(scatter::generate(self, node)),
                    _ => self.stage(describe::gemm(self, node), |p, c| gemm::emit(self, node, p, c)),
                }
            }
            (kind, ..) => {
                return Err(Error::Unsupported(format!("'{}' is not a well-formed {kind} kernel", self.node.label)));
            }
        }])
    }

    /// Plans a problem, and emits each of its configs.
    fn stage<P: Problem>(&self, problem: P, emit: impl Fn(&P, &P::Config) -> Generated) -> Stage {
        let (configs, site): (Vec<(Expr, P::Config)>, _) = match self.trial {
            Some(configs) => {
                (configs.iter().filter_map(plan::restore).map(|config| (1.into(), config)).collect(), None)
            }
            None => {
                let plan = self.planner.plan(&problem);
                (plan.variants(), Some(plan.site))
            }
        };
        let variant = |(condition, config): &(Expr, P::Config)| Alternative {
            is_optional: configs.last().is_some_and(|(_, last)| last != config && problem.can_stand_in(last, config)),
            ..Alternative::new(condition.clone(), config, emit(&problem, config))
        };
        Stage { variants: configs.iter().map(variant).collect(), site, ..Stage::default() }
    }

    /// Whether any of these values of the region is computed from an operand whose position `wanted` accepts.
    fn reads(&self, values: &[ValueId], wanted: impl Fn(usize) -> bool) -> bool {
        let arguments = self.node.regions[0].arguments.iter().enumerate();
        let mut reached: FxHashSet<ValueId> =
            arguments.filter(|(at, _)| wanted(*at)).map(|(_, &value)| value).collect();
        for node in self.nodes() {
            if node.inputs.iter().any(|input| reached.contains(input)) {
                reached.extend(&node.outputs);
            }
        }
        values.iter().any(|value| reached.contains(value))
    }

    /// Whether these values of the region are computed from buffers that no launch near this one writes.
    fn is_constant(&self, values: &[ValueId]) -> bool {
        let varies = |position: usize| !matches!(self.buffers[position], Buffer::Constant(_));
        (0..self.buffers.len()).any(varies) && !self.reads(values, varies)
    }

    /// Whether it runs at load, where the time to compile it counts for more than its own.
    fn runs_once(&self) -> bool {
        matches!(self.buffers.last(), Some(Buffer::Constant(_)))
    }

    /// The position among the kernel's results of a value in its region, if it is stored.
    fn result(&self, value: ValueId) -> Option<usize> {
        self.node.regions[0].results.iter().position(|&result| result == value)
    }
}

/// The values of a region whose only use, perhaps after views, is in a sum along rows.
fn summed(region: &Block) -> FxHashSet<ValueId> {
    let mut uses: FxHashMap<ValueId, usize> = FxHashMap::default();
    let used = region.nodes.iter().flat_map(|node| &node.inputs).chain(&region.results);
    used.for_each(|&value| *uses.entry(value).or_default() += 1);
    let mut summed = FxHashSet::default();
    for node in region.nodes.iter().rev() {
        let passes_on = match node.op {
            Op::Reduce { combine, .. } => combine == Combine::Sum,
            Op::Reshape | Op::Transpose(_) | Op::Refine | Op::View(_) => summed.contains(&node.outputs[0]),
            _ => false,
        };
        summed.extend(node.inputs.iter().filter(|input| passes_on && uses[*input] == 1));
    }
    summed
}

/// One launch of a kernel node.
#[derive(Clone, Default)]
struct Stage {
    /// The first whose condition holds runs.
    variants: Vec<Alternative>,
    unless_same: Option<[Buffer; 2]>,
    /// Whether that copy changes nothing whenever both buffers have one size.
    is_identity: bool,
    /// What it must move, where that is only a part of the kernel's.
    bytes: Option<Expr>,
    site: Option<usize>,
}

/// A variant whose kernel is still a draft.
#[derive(Clone)]
struct Alternative {
    condition: Expr,
    draft: Rc<Draft>,
    numbers: Vec<Number>,
    arguments: Vec<Argument>,
    workgroups: Expr,
    extents: Vec<Expr>,
    is_optional: bool,
}

impl Alternative {
    fn new(condition: Expr, config: &impl Serialize, generated: Generated) -> Self {
        let Generated { mut draft, numbers, arguments, workgroups, extents } = generated;
        draft.config = plan::spell(&plan::erase(config));
        Self { condition, draft: Rc::new(draft), numbers, arguments, workgroups, extents, is_optional: false }
    }
}

/// Whether `count` is a multiple of `width` whatever the symbols are.
fn divisible(count: &Expr, width: i64) -> bool {
    count.terms().iter().all(|term| term.coefficient % width == 0)
}
