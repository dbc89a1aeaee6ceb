//! Replaces ONNX operators with primitives. A node is supported exactly when this succeeds on it.

mod assume;
mod builder;
mod control;
mod decline;
mod formula;
mod host;
mod ideal;
mod integers;
mod minifloat;
mod node;
mod operators;
mod sequence;
mod sort;
mod survey;
mod tensor;
mod unify;
mod value;
mod views;

use std::cell::RefCell;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use hip_ep_ir::{Block, Expr, Graph, Node, Op, TensorType, Type, ValueId};

pub use assume::{Assumption, assumptions, refuted};
pub use builder::Builder;
pub use control::Turn;
pub use decline::{Decline, Result};
pub use ideal::Trust;
pub use node::Onnx;
pub use operators::{Lower, Lowered, NEWEST_OPSET};
pub(crate) use operators::{LowerValues, Objection, Operator, Operators};
pub(crate) use sequence::{Packed, Sequence};
pub(crate) use survey::{Survey, settle, survey};
pub use tensor::{Operand, Tensor};
pub(crate) use value::Value;
pub(crate) use views::EMPTY_AXIS;

use self::assume::Question;
use self::unify::Equalities;
use crate::plan::Site;
use crate::{Error, Options};
pub use crate::{decline, ensure, require};

/// The most dimensions that a model's tensor may have. Lowering may use three times as many.
const MAX_RANK: usize = 12;

/// The `convert-onnx-to-hip` pass.
pub(crate) fn run(graph: &mut Graph, operators: &Operators, options: &Options) -> Result<(), Error> {
    let nodes = &graph.body.nodes;
    let is_onnx = |node: &Node| matches!(node.op, Op::Onnx(_));
    if !nodes.iter().any(is_onnx) && nodes.iter().any(|node| !matches!(node.op, Op::Constant(_))) {
        return Ok(());
    }
    let mut known = Equalities::default();
    let (mut lowered, mut sites) = lower(graph, operators, options, &mut known).or_else(|error| {
        // The usual assumptions may be ones under which the model makes no sense.
        settle(graph, operators);
        if assumptions(graph).is_empty() { Err(error) } else { lower(graph, operators, options, &mut known) }
    })?;
    // What the inputs' dimensions must be may rule a branch out, and leave sizes in it that make no sense.
    while has_failing_check(&mut lowered) {
        let count = known.len();
        (lowered, sites) = lower(graph, operators, options, &mut known)?;
        if known.len() == count {
            break;
        }
    }
    options.planning.log().adopt(sites, |expr| known.apply(expr));
    lowered.name = std::mem::take(&mut graph.name);
    lowered.mixing = std::mem::take(&mut graph.mixing);
    lowered.output_names = std::mem::take(&mut graph.output_names);
    *graph = lowered;
    Ok(())
}

/// Lowers the graph for inputs of which so much is `known`, and adds to that.
fn lower(
    graph: &Graph,
    operators: &Operators,
    options: &Options,
    known: &mut Equalities,
) -> Result<(Graph, Vec<Site>), Error> {
    let builder = Builder::new(options.clone(), graph.mixing.precision);
    let lowering = Lowering::new(graph, &builder, operators, known.clone());
    lowering.declare(&graph.body.arguments);
    let input_symbols = builder.symbol_count();
    for node in &graph.body.nodes {
        lowering.node(node).map_err(|Decline { reason, .. }| Error::Declined {
            node: node.label.to_string(),
            operator: node.op.name().to_owned(),
            reason,
        })?;
    }
    let ports = |values: &[ValueId]| -> Result<Vec<ValueId>, Error> {
        let port =
            |&value| lowering.tensor(value).map(|tensor| tensor.id).map_err(|why| Error::Unsupported(why.reason));
        values.iter().map(port).collect()
    };
    let (arguments, results) = (ports(&graph.body.arguments)?, ports(&graph.body.results)?);
    let sites = builder.planner().planning.sites();
    let (mut lowered, equalities) = builder.finish(arguments, results);
    equalities.into_iter().for_each(|(a, b)| known.add(&a, &b, input_symbols));
    known.restate(&mut lowered);
    Ok((lowered, sites))
}

/// Whether a branch or a loop's body holds a check that no run can pass.
fn has_failing_check(graph: &mut Graph) -> bool {
    let mut found = false;
    for region in graph.body.nodes.iter_mut().flat_map(|node| &mut node.regions) {
        region.walk_mut(&mut |node| found |= matches!(&node.op, Op::Check { condition, .. } if condition.is(0)));
    }
    found
}

/// One graph on its way into a [`Builder`].
pub(crate) struct Lowering<'b> {
    source: &'b Graph,
    builder: &'b Builder,
    operators: &'b Operators,
    values: RefCell<HashMap<ValueId, Value<'b>>>,
    symbols: RefCell<HashMap<Expr, Expr>>,
    /// What an earlier attempt has shown of the inputs' dimensions.
    known: Equalities,
    /// The answers to try in place of the usual ones.
    trial: HashMap<Question, usize>,
    /// What has been guessed so far, in order.
    asked: RefCell<Vec<(Question, usize)>>,
}

impl<'b> Lowering<'b> {
    fn new(source: &'b Graph, builder: &'b Builder, operators: &'b Operators, known: Equalities) -> Self {
        let (values, symbols, trial, asked) = Default::default();
        Self { source, builder, operators, known, values, symbols, trial, asked }
    }

    /// Takes these values as given, in the types that the source declares.
    fn declare(&self, values: &[ValueId]) {
        for &value in values {
            let Type::Tensor(declared) = &self.source[value].ty else { continue };
            let mut symbols = self.symbols.borrow_mut();
            let size = |size: &Expr| match size.as_const() {
                Some(_) => size.clone(),
                None => {
                    self.known.apply(symbols.entry(size.clone()).or_insert_with(|| self.builder.symbol(false).into()))
                }
            };
            let ty = TensorType::new(declared.dtype, declared.shape.iter().map(size).collect::<Vec<_>>());
            self.take_as_given(value, ty);
        }
    }

    fn take_as_given(&self, value: ValueId, ty: TensorType) {
        let tensor = self.builder.argument(ty);
        self.builder.set_name(tensor, self.source[value].name.clone());
        self.values.borrow_mut().insert(value, Value::Tensor(tensor));
    }

    fn name(&self, value: ValueId) -> &str {
        self.source[value].name.as_deref().unwrap_or("a value")
    }

    fn tensor(&self, value: ValueId) -> Result<Tensor<'b>> {
        match (self.value(value)?, &self.source[value].ty) {
            (Value::Sequence(_) | Value::Optional(..), Type::Foreign(what)) => {
                decline!("'{}' is {what}", self.name(value))
            }
            (other, _) => other.tensor(),
        }
    }

    fn value(&self, value: ValueId) -> Result<Value<'b>> {
        let name = self.name(value);
        match (self.values.borrow().get(&value), &self.source[value].ty) {
            (Some(Value::Tensor(tensor)), _) if tensor.rank() > MAX_RANK => {
                decline!("'{name}' has more than {MAX_RANK} dimensions")
            }
            (Some(value), _) => Ok(value.clone()),
            (None, Type::Foreign(what)) => decline!("'{name}' is {what}"),
            (None, _) => decline!("the rank of '{name}' is unknown"),
        }
    }

    /// Lowers a region's nodes into the builder's current block.
    fn inline(&self, block: &'b Block, arguments: &[Value<'b>]) -> Result<Vec<Value<'b>>> {
        ensure!(block.arguments.len() == arguments.len(), "its body has the wrong number of inputs");
        self.values.borrow_mut().extend(block.arguments.iter().copied().zip(arguments.iter().cloned()));
        for node in &block.nodes {
            let inside = |Decline { cause, reason }| Decline {
                cause,
                reason: format!("node '{}' ({}) inside it: {reason}", node.label, node.op.name()),
            };
            self.node(node).map_err(inside)?;
        }
        block.results.iter().map(|&value| self.value(value)).collect()
    }

    fn node(&self, node: &'b Node) -> Result<()> {
        let outer = self.builder.set_label(node.label.clone());
        let results = self.results(node);
        self.builder.set_label(outer);
        let results = self.builder.blame(results)?;

        let mut bound = Vec::new();
        for (position, &output) in node.outputs.iter().enumerate() {
            match (&self.source[output].ty, results.get(position)) {
                (Type::None, _) => {}
                (Type::Foreign(_), Some(result @ (Value::Sequence(_) | Value::Optional(..)))) => {
                    bound.push((output, result.clone()));
                }
                (Type::Foreign(what), _) => decline!("output {position} is {what}"),
                (_, None) => decline!("output {position} is not supported"),
                (declared, Some(result)) => {
                    let computed = result.tensor()?.dtype();
                    let declared = declared.dtype().unwrap_or(computed);
                    ensure!(declared == computed, "output {position} is declared {declared} but would be {computed}");
                    bound.push((output, result.clone()));
                }
            }
        }
        self.values.borrow_mut().extend(bound);
        Ok(())
    }

    fn results(&self, node: &'b Node) -> Result<Vec<Value<'b>>> {
        match (&node.op, &node.outputs[..]) {
            (Op::Constant(data), &[output]) => {
                let Type::Tensor(ty) = &self.source[output].ty else { decline!("it is not a plain tensor") };
                let constant = self.builder.constant(ty.clone(), data.clone());
                self.builder.set_name(constant, self.source[output].name.clone());
                Ok(vec![Value::Tensor(constant)])
            }
            (Op::Onnx(op), _) => {
                let operator = self.operators.lowering(op)?;
                let input = |value: ValueId| match operator {
                    Operator::OnTensors(_) => self.tensor(value).map(Value::Tensor),
                    Operator::OnValues(_) => self.value(value),
                };
                let given = |&value: &ValueId| (self.source[value].ty != Type::None).then(|| input(value));
                let inputs = node.inputs.iter().map(|value| given(value).transpose()).collect::<Result<_>>()?;
                let onnx = Onnx::new(self, node, op, inputs);
                let lower = || match operator {
                    Operator::OnTensors(lower) => Ok(lower(&onnx)?.into_iter().map(Value::Tensor).collect()),
                    Operator::OnValues(lower) => lower(&onnx),
                };
                // Lowerings check what they rely on. One that misses a case must still only decline its node.
                let results =
                    catch_unwind(AssertUnwindSafe(lower)).unwrap_or_else(|panic| Err(Decline::fault(&*panic)))?;
                onnx.ignore(assume::ATTRIBUTE);
                onnx.finish()?;
                Ok(results)
            }
            _ => decline!("primitives cannot be mixed with ONNX operators"),
        }
    }
}
