//! Gives each value a buffer and each kernel a place in the program's steps.

use std::rc::Rc;

use hip_ep_ir::{Block, Data, Expr, Graph, Kernel, Node, Op, ValueId};
use hip_ep_program::{Allocation, Buffer, Constant, Launch, Planned, Port, Program, Segment, Step, Variant};
use rustc_hash::{FxHashMap, FxHashSet};

use super::aliases::Aliases;
use super::repeats::Repeats;
use super::sharing::{Number, share};
use super::source::Draft;
use super::{Alternative, Fused, describe, recurrence, rnn};
use crate::analysis::{is_harmless, is_static};
use crate::plan::structure::AbsorbConfig;
use crate::plan::{Config, Planner, Planning, Site};
use crate::{Error, Options};

/// The program of a fused graph.
pub fn generate(graph: &Graph, options: &Options) -> Result<Program, Error> {
    schedule(graph, options, None)
}

/// A program that has only the launches of one site of `graph`, each with a variant for every one of `configs`, which
/// are among the site's candidates. Its buffers and symbols are those of the whole program.
pub fn trial(graph: &Graph, options: &Options, site: &Site, configs: &[Config]) -> Result<Program, Error> {
    schedule(graph, &options.clone(), Some(Trial { kernels: site.kernels.iter().copied().collect(), configs }))
}

struct Trial<'a> {
    /// The first result of each.
    kernels: FxHashSet<ValueId>,
    configs: &'a [Config],
}

fn schedule(graph: &Graph, options: &Options, trial: Option<Trial<'_>>) -> Result<Program, Error> {
    let planner = options.planner();
    let port = |value: ValueId, name: String| match graph[value].ty.as_tensor() {
        Some(ty) => Ok(Port { name, ty: ty.clone() }),
        None => Err(Error::Unsupported(format!("'{name}' is not a tensor of known rank"))),
    };
    let (arguments, results) = (&graph.body.arguments, &graph.body.results);
    let input = |(position, &value): (usize, &ValueId)| {
        port(value, graph[value].name.clone().unwrap_or_else(|| format!("input_{position}")))
    };
    let program = Program {
        inputs: arguments.iter().enumerate().map(input).collect::<Result<_, _>>()?,
        outputs: results
            .iter()
            .zip(&graph.output_names)
            .map(|(&v, name)| port(v, name.clone()))
            .collect::<Result<_, _>>()?,
        symbol_count: graph.symbol_count,
        prelude: super::prelude(&planner.machine.hardware),
        ..Program::empty(options.target.clone())
    };
    let mut buffers: FxHashMap<ValueId, Buffer> = arguments.iter().copied().zip((0..).map(Buffer::Input)).collect();
    buffers.extend(results.iter().copied().zip((0..).map(Buffer::Output)));
    let written: FxHashSet<ValueId> = graph
        .body
        .nodes
        .iter()
        .filter(|node| matches!(node.op, Op::Kernel(_)))
        .flat_map(|node| node.outputs.clone())
        .collect();
    if !results.iter().all(|result| written.contains(result)) || buffers.len() != arguments.len() + results.len() {
        return Err(unfused("an output"));
    }
    let (aliases, drafts, repeats) = (Aliases::new(graph), FxHashMap::default(), Repeats::default());
    let mut scheduler = Scheduler { graph, planner, trial, program, buffers, aliases, drafts, repeats };
    scheduler.program.steps = scheduler.block(&graph.body, &[])?;

    let (mut program, mut drafts) = (scheduler.program, scheduler.drafts.iter().collect::<Vec<_>>());
    drafts.sort_by_key(|(_, position)| **position);
    let drafts: Vec<_> = drafts.into_iter().map(|((draft, numbers), _)| (&**draft, &numbers[..])).collect();
    let shares;
    (program.kernels, shares) = share(&drafts);
    for variant in program.launches_mut().into_iter().flat_map(|launch| &mut launch.variants) {
        let (kernel, numbers) = shares[variant.kernel].clone();
        variant.kernel = kernel;
        variant.arguments.extend(numbers);
    }
    Ok(program)
}

fn unfused(what: &str) -> Error {
    Error::Unsupported(format!("{what} is not in a kernel: the passes must end with hip-fuse"))
}

struct Scheduler<'g> {
    graph: &'g Graph,
    planner: Planner<'g>,
    trial: Option<Trial<'g>>,
    program: Program,
    buffers: FxHashMap<ValueId, Buffer>,
    aliases: Aliases<'g>,
    /// The position of each distinct kernel. Variants name those until the program's kernels are made of them.
    drafts: FxHashMap<(Rc<Draft>, Vec<Number>), usize>,
    repeats: Repeats<'g>,
}

/// The steps of one block while they are gathered.
#[derive(Default)]
struct Steps<'g> {
    done: Vec<Step>,
    /// The launches since the host last had to step in.
    segment: Segment,
    /// The node behind the last of those launches.
    latest: Option<&'g Node>,
    /// How many nodes use each value.
    users: FxHashMap<ValueId, usize>,
    /// The segment's.
    extents: FxHashSet<Expr>,
    /// Whether the block is a branch or a loop's body, which a run may never enter.
    is_conditional: bool,
}

impl Steps<'_> {
    fn flush(&mut self) {
        self.latest = None;
        self.extents.clear();
        let segment = std::mem::take(&mut self.segment);
        if !segment.launches.is_empty() || !segment.allocations.is_empty() {
            self.done.push(Step::Run(segment));
        }
    }
}

impl<'g> Scheduler<'g> {
    /// The steps that run a block and leave its results in the held slots `destinations`.
    fn block(&mut self, block: &'g Block, destinations: &[usize]) -> Result<Vec<Step>, Error> {
        // Stretches of kernels, and the nodes between them, are numbered; a value's last use is such a number.
        let mut stretch = 0;
        let number = |node: &Node| {
            let ends = matches!(node.op, Op::Read(_) | Op::If { .. } | Op::While { .. });
            stretch += 2 * usize::from(ends);
            stretch - usize::from(ends)
        };
        let stretches: Vec<usize> = block.nodes.iter().map(number).collect();
        let uses =
            block.nodes.iter().zip(&stretches).flat_map(|(node, &at)| node.uses().into_iter().map(move |v| (v, at)));
        let last_use: FxHashMap<ValueId, usize> = uses.chain(block.results.iter().map(|&v| (v, usize::MAX))).collect();

        let mut steps = Steps { is_conditional: !std::ptr::eq(block, &self.graph.body), ..Steps::default() };
        block.nodes.iter().flat_map(Node::uses).for_each(|value| *steps.users.entry(value).or_default() += 1);
        let mut held: Vec<(usize, usize)> = Vec::new();
        for (node, &stretch) in block.nodes.iter().zip(&stretches) {
            let last_use = |value: ValueId| last_use.get(&value).copied().unwrap_or(stretch);
            match &node.op {
                Op::Constant(data) if data.is_dense() => self.constant(node.outputs[0], Some(data.clone())),
                Op::Check { condition, message, values } => steps.done.push(Step::Check {
                    condition: condition.clone(),
                    message: message.clone(),
                    values: values.clone(),
                }),
                Op::Define(symbol, value) => steps.done.push(Step::Bind(vec![(*symbol, value.clone())])),
                &Op::Draw { symbol, seed } => steps.done.push(Step::Draw { symbol, seed }),
                Op::Kernel(kernel) => self.kernel(node, kernel, &mut steps, |value| last_use(value) > stretch)?,
                _ => {
                    steps.flush();
                    self.control(node, &mut steps.done)?;
                    let finished: Vec<usize> =
                        held.extract_if(.., |(_, last)| *last <= stretch).map(|(slot, _)| slot).collect();
                    steps.done.extend((!finished.is_empty()).then_some(Step::Release(finished)));
                }
            }
            for &value in &node.outputs {
                if let Buffer::Held(slot) = self.buffers[&value] {
                    held.push((slot, last_use(value)));
                }
            }
        }
        steps.flush();
        steps.done.extend(self.moves(destinations, &block.results));
        Ok(steps.done)
    }

    fn moves(&self, slots: &[usize], values: &[ValueId]) -> Option<Step> {
        let moves: Vec<(usize, Buffer)> =
            slots.iter().zip(values).map(|(&slot, value)| (slot, self.buffers[value])).collect();
        (!moves.is_empty()).then_some(Step::Move(moves))
    }

    fn hold(&mut self, value: ValueId) -> usize {
        self.buffers.insert(value, Buffer::Held(self.program.held_count));
        self.program.held_count += 1;
        self.program.held_count - 1
    }

    fn constant(&mut self, value: ValueId, data: Option<Data>) {
        let (name, ty) = (self.graph[value].name.clone().unwrap_or_default(), self.graph.tensor(value).clone());
        self.buffers.insert(value, Buffer::Constant(self.program.constants.len()));
        self.program.constants.push(Constant { name, ty, data });
    }

    /// The bytes of the largest of the model's own constants so far.
    fn largest_weight(&self) -> u64 {
        let weights = self.program.constants.iter().filter(|constant| constant.data.is_some());
        weights.map(|weight| weight.ty.bytes().eval(&[]) as u64).max().unwrap_or(0)
    }

    fn control(&mut self, node: &'g Node, steps: &mut Vec<Step>) -> Result<(), Error> {
        let slots: Vec<usize> = node.outputs.iter().map(|&value| self.hold(value)).collect();
        match &node.op {
            Op::Read(symbols) => {
                let (buffer, dtype) = (self.buffers[&node.inputs[0]], self.graph.tensor(node.inputs[0]).dtype);
                steps.push(Step::Read { buffer, dtype, symbols: symbols.clone() });
            }
            Op::If { condition, symbols } => {
                let mut branch = |side: usize| -> Result<Vec<Step>, Error> {
                    let mut steps = self.block(&node.regions[side], &slots)?;
                    steps.push(Step::Bind(
                        symbols.iter().map(|merged| (merged.symbol, merged.values[side].clone())).collect(),
                    ));
                    Ok(steps)
                };
                steps.push(Step::If { condition: condition.clone(), then: branch(0)?, otherwise: branch(1)? });
            }
            Op::While { condition, symbols } => {
                steps.extend(self.moves(&slots, &node.inputs));
                steps.push(Step::Bind(symbols.iter().map(|state| (state.symbol, state.first.clone())).collect()));
                self.buffers
                    .extend(node.regions[0].arguments.iter().copied().zip(slots.iter().copied().map(Buffer::Held)));
                let mut body = self.block(&node.regions[0], &slots)?;
                body.push(Step::Bind(symbols.iter().map(|state| (state.symbol, state.next.clone())).collect()));
                steps.push(Step::While { condition: condition.clone(), body });
            }
            op => return Err(unfused(op.name())),
        }
        Ok(())
    }

    fn kernel(
        &mut self,
        node: &'g Node,
        kernel: &'g Kernel,
        steps: &mut Steps<'g>,
        outlives: impl Fn(ValueId) -> bool,
    ) -> Result<(), Error> {
        let at_load = node.inputs.iter().all(|input| matches!(self.buffers[input], Buffer::Constant(_)))
            && node.outputs.iter().all(|output| !self.buffers.contains_key(output))
            && is_static(self.graph, node)
            && (!steps.is_conditional || is_harmless(self.graph, node, self.largest_weight()));
        for &output in &node.outputs {
            let bytes = self.graph.tensor(output).bytes();
            match self.buffers.get(&output) {
                None if at_load => self.constant(output, None),
                None if !outlives(output) => {
                    self.buffers.insert(output, Buffer::Temporary(steps.segment.temporaries.len()));
                    steps.segment.temporaries.push(bytes);
                }
                given => {
                    let buffer = given.copied().unwrap_or_else(|| Buffer::Held(self.hold(output)));
                    steps.segment.allocations.push(Allocation { buffer, bytes });
                }
            }
        }
        let workspace = rnn::workspace_bytes(self.graph, node).map(|bytes| {
            steps.segment.temporaries.push(bytes);
            Buffer::Temporary(steps.segment.temporaries.len() - 1)
        });

        let previous = if at_load { steps.latest } else { steps.latest.replace(node) };
        if self.trial.as_ref().is_some_and(|trial| !trial.kernels.contains(&node.outputs[0])) {
            return Ok(());
        }
        // What runs once is not tuned, so that a program with other choices can share this one's constants.
        let untuned = Planning::default();
        let planner = if at_load { Planner { planning: &untuned, ..self.planner } } else { self.planner };
        let prepare = |node: &'g Node, kernel: &'g Kernel| {
            let buffers = node.inputs.iter().chain(&node.outputs).map(|value| self.buffers[value]).collect();
            Fused::new(self.graph, planner, node, kernel, buffers)
        };
        let feeds_this = |producer: &&Node| {
            let result = producer.outputs[0];
            node.inputs.contains(&result) && matches!(self.buffers[&result], Buffer::Temporary(_))
        };
        let producer = previous.filter(feeds_this).and_then(|producer| match &producer.op {
            Op::Kernel(kernel) => Some(prepare(producer, kernel)),
            _ => None,
        });
        let mut fused = prepare(node, kernel);
        fused.buffers.extend(workspace);
        fused.trial = self.trial.as_ref().map(|trial| trial.configs);
        let absorbs = |problem| planner.plan(&problem).chosen.iter().all(|(_, c): &(_, AbsorbConfig)| c.absorb);
        fused.absorbed = producer.as_ref().filter(|producer| describe::absorb(&fused, producer).is_some_and(absorbs));
        fused.shares_row = fused.absorbed.is_some_and(|producer| steps.users[&producer.node.outputs[0]] > 1);
        let latest = steps.segment.launches.last_mut().filter(|_| fused.trial.is_none());
        if let Some((producer, launch)) = fused.absorbed.zip(latest) {
            let needed = producer.kernel.space[0].at_least(2);
            launch.variants.iter_mut().for_each(|variant| variant.workgroups = &variant.workgroups * &needed);
        }
        let updated = recurrence::in_place(&fused).filter(|[source, _]| self.aliases.may_overwrite(*source, node));
        for stage in self.repeats.generate(self.graph, node, &fused)? {
            let variants = stage.variants.into_iter().map(|generated| self.variant(generated, steps)).collect();
            let (flops, bytes) = stage.bytes.map_or_else(|| (fused.flops(), fused.bytes()), |bytes| (0.into(), bytes));
            let is_spent =
                |value: &ValueId, source| self.buffers[value] == source && self.aliases.is_spent(*value, node);
            let may_overwrite = |&[source, _]: &[Buffer; 2]| {
                self.aliases.may_overwrite(source, node)
                    || (stage.is_identity && node.inputs.iter().any(|value| is_spent(value, source)))
            };
            let unless_same = stage.unless_same.filter(may_overwrite);
            let launches = if at_load { &mut self.program.prepare } else { &mut steps.segment.launches };
            let nanoseconds = fused.nanoseconds(&bytes);
            let planned = stage.site.filter(|_| !at_load).map(|site| {
                self.planner.planning.log().all[site].kernels.push(node.outputs[0]);
                let result = |value: &ValueId| (self.buffers[value], self.graph.tensor(*value).clone());
                Planned { site, results: node.outputs.iter().map(result).collect() }
            });
            launches.push(Launch { variants, unless_same, nodes: fused.labels(), flops, bytes, nanoseconds, planned });
        }
        let replaced = self.aliases.replaced(self.graph, node).into_iter();
        let replaced = replaced.map(|(result, input)| [Buffer::Input(input), self.buffers[&node.outputs[result]]]);
        let pairs = replaced.filter(|[_, to]| matches!(to, Buffer::Output(_))).chain(updated);
        steps.segment.launches.extend(pairs.filter(|_| self.trial.is_none()).map(Launch::permitting));
        Ok(())
    }

    fn variant(&mut self, generated: Alternative, steps: &mut Steps<'_>) -> Variant {
        let mut extents: Vec<Expr> =
            generated.extents.into_iter().filter(|size| steps.extents.insert(size.clone())).collect();
        extents.sort();
        steps.segment.extents.extend(extents);
        let next = self.drafts.len();
        let kernel = *self.drafts.entry((generated.draft, generated.numbers)).or_insert(next);
        Variant {
            condition: generated.condition,
            kernel,
            workgroups: generated.workgroups,
            arguments: generated.arguments,
            is_optional: generated.is_optional,
        }
    }
}
