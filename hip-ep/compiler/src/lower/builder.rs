//! Builds a graph of primitives, folding on the host whatever is small and known.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use hip_ep_ir::{
    Block, DType, Data, Expr, Graph, Node, Op, Piece, Precision, Scalar, ScalarOp, Symbol, TensorType, ValueId,
};
use hip_ep_program::ELEMENT_LIMIT;
use itertools::Itertools;

use super::host::{self, Known};
use super::integers::Measures;
use super::{Decline, Result, Tensor, Trust, decline};
use crate::Options;
use crate::plan::Planner;

const LARGEST_READ_MASK: i64 = 1 << 20;

/// What the bounds of expressions assume.
pub(super) const DIMENSION_LIMIT: i64 = 1 << 40;
/// Sizes longer than this get a symbol of their own.
const LONGEST_SIZE: usize = 24;
/// So do other values longer than this, since arithmetic can double their length at each step.
const LONGEST_VALUE: usize = 128;
/// The most elements that a kernel chooses among, to get a tensor that has wrapped or been rounded from the host.
const MOST_CHOICES: usize = 8;

#[derive(Default)]
pub struct Builder(RefCell<State>, Options, Precision);

#[derive(Default)]
struct State {
    graph: Graph,
    block: Scope,
    label: Arc<str>,
    constants: HashMap<ValueId, Data>,
    known: HashMap<ValueId, Rc<[Known]>>,
    measures: Measures,
    error: Option<Decline>,
    /// The one integer that fills each of these tensors, whose sizes may be dynamic.
    fillings: HashMap<ValueId, Expr>,
    /// The conditions that are assumed here, each with its outcome, and how many have been assumed anywhere.
    decided: Vec<(Expr, bool)>,
    decision_count: usize,
    /// The number of the first symbol of the outermost loop that is being built.
    loop_start: Option<u32>,
}

/// A block being built, and what holds at its end.
#[derive(Default)]
struct Scope {
    nodes: Vec<Node>,
    checked: HashSet<Expr>,
    equalities: Vec<(Expr, Expr)>,
    read: HashMap<ValueId, Vec<Expr>>,
    /// For each mask, the offsets of its true elements.
    selections: HashMap<ValueId, ValueId>,
    named: HashMap<Expr, Symbol>,
    abridged: HashMap<Expr, Symbol>,
}

impl Builder {
    pub(super) fn new(options: Options, precision: Precision) -> Self {
        Self(RefCell::default(), options, precision)
    }

    pub(crate) fn operand_type(&self, dtype: DType) -> DType {
        self.2.operand_type(dtype)
    }

    pub(crate) fn planner(&self) -> Planner<'_> {
        self.1.planner()
    }

    pub(super) fn finish(self, arguments: Vec<ValueId>, results: Vec<ValueId>) -> (Graph, Vec<(Expr, Expr)>) {
        let State { mut graph, block, .. } = self.0.into_inner();
        graph.body = Block { arguments, nodes: block.nodes, results };
        (graph, block.equalities)
    }

    pub(super) fn set_label(&self, label: Arc<str>) -> Arc<str> {
        std::mem::replace(&mut self.0.borrow_mut().label, label)
    }

    pub(super) fn set_name(&self, tensor: Tensor<'_>, name: Option<String>) {
        self.0.borrow_mut().graph[tensor.id].name = name;
    }

    pub(super) fn symbol_count(&self) -> u32 {
        self.0.borrow().graph.symbol_count
    }

    /// Records a mismatch that tensor arithmetic has no way to return. The node declines for the first.
    pub(super) fn fail(&self, reason: String) {
        self.0.borrow_mut().error.get_or_insert(Decline::invalid(reason));
    }

    /// The same for element types that we cannot compute with.
    pub(super) fn fail_on_type(&self, reason: String) {
        self.0.borrow_mut().error.get_or_insert(Decline::unsupported(reason));
    }

    pub(crate) fn take_error(&self) -> Result<()> {
        self.0.borrow_mut().error.take().map_or(Ok(()), Err)
    }

    /// For a method that returns a tensor whatever happens.
    pub(super) fn or_nothing<'b>(&'b self, built: Result<Tensor<'b>>, dtype: DType, shape: &[Expr]) -> Tensor<'b> {
        built.unwrap_or_else(|why| {
            self.0.borrow_mut().error.get_or_insert(why);
            self.nothing(TensorType::new(dtype, shape))
        })
    }

    /// The outcome of a step. A mismatch noticed in it is the cause of whatever failed after it, but excuses no panic.
    pub(super) fn blame<T>(&self, outcome: Result<T>) -> Result<T> {
        match (self.take_error(), outcome) {
            (_, Err(fault)) if fault.is_fault() => Err(fault),
            (mismatch, outcome) => mismatch.and(outcome),
        }
    }

    pub(super) fn with_type<T>(&self, value: ValueId, read: impl FnOnce(&TensorType) -> T) -> T {
        read(self.0.borrow().graph.tensor(value))
    }

    pub fn symbol(&self, signed: bool) -> Symbol {
        self.0.borrow_mut().graph.fresh_symbol(signed)
    }

    /// A value that no node defines yet.
    pub fn argument(&self, ty: TensorType) -> Tensor<'_> {
        let fixed = || ty.shape.iter().filter_map(Expr::as_const);
        if fixed().any(|size| size >= DIMENSION_LIMIT) || fixed().fold(1, i64::saturating_mul) >= ELEMENT_LIMIT {
            self.fail(format!("{ty} is too large: the limits are 2^40 for a dimension and 2^48 for a tensor"));
        }
        Tensor { b: self, id: self.0.borrow_mut().graph.add_value(ty, None) }
    }

    /// Appends a node as it is.
    pub fn push(
        &self,
        op: Op,
        inputs: &[Tensor<'_>],
        results: Vec<TensorType>,
        regions: Vec<Block>,
    ) -> Vec<Tensor<'_>> {
        let outputs: Vec<Tensor<'_>> = results.into_iter().map(|ty| self.argument(ty)).collect();
        let ids = |tensors: &[Tensor<'_>]| tensors.iter().map(|tensor| tensor.id).collect();
        let mut state = self.0.borrow_mut();
        let label = state.label.clone();
        state.block.nodes.push(Node { op, inputs: ids(inputs), outputs: ids(&outputs), regions, label });
        outputs
    }

    /// Appends a primitive with one result, or a constant in its place if the host can work that out.
    pub fn emit(&self, op: Op, inputs: &[Tensor<'_>], ty: TensorType) -> Tensor<'_> {
        if ty.shape.iter().any(|size| size.as_const().is_some_and(|size| size < 0)) {
            self.fail(format!("a tensor would have the shape of {ty}"));
        }
        if ty.count().is(0) {
            return self.nothing(ty);
        }
        if host::is_small(&ty) && !ty.dtype.is_minifloat() {
            let operands: Option<Vec<_>> = inputs.iter().map(|&input| Some((input.ty(), self.known(input)?))).collect();
            let elements = operands.and_then(|operands| host::fold(&op, &operands, &ty, &self.0.borrow().measures));
            if let Some(elements) = elements {
                return self.folded(op, inputs, ty, elements);
            }
        }
        let is_view = matches!(op, Op::View(_) | Op::Reshape | Op::Refine) && ty.dtype.is_integer();
        let filling = is_view.then(|| self.filling(inputs[0])).flatten();
        let result = self.push(op, inputs, vec![ty], Vec::new())[0];
        self.0.borrow_mut().fillings.extend(filling.map(|filling| (result.id, filling)));
        result
    }

    /// The value of every element of an integer tensor, if the host knows them to be equal.
    pub(crate) fn filling(&self, tensor: Tensor<'_>) -> Option<Expr> {
        match self.known(tensor).as_deref() {
            Some([first, rest @ ..]) => {
                rest.iter().all(|other| other.value == first.value).then(|| first.value.clone())
            }
            _ => self.0.borrow().fillings.get(&tensor.id).cloned(),
        }
    }

    /// The result of a primitive whose elements the host has worked out.
    fn folded(&self, op: Op, inputs: &[Tensor<'_>], ty: TensorType, mut elements: Vec<Known>) -> Tensor<'_> {
        elements.iter_mut().for_each(|element| element.value = self.abridged(&element.value));
        let is_typed = elements.iter().any(|element| element.value.is_typed());
        if is_typed && elements.len() > MOST_CHOICES && elements.iter().any(|other| other.value != elements[0].value) {
            let tensor = self.push(op, inputs, vec![ty], Vec::new())[0];
            self.0.borrow_mut().known.insert(tensor.id, elements.into());
            return tensor;
        }
        self.elements(ty, elements)
    }

    /// The value itself if it is short, else a symbol for it with the same bounds.
    fn abridged(&self, value: &Expr) -> Expr {
        if value.weight() <= LONGEST_VALUE {
            return value.clone();
        }
        if !self.0.borrow().block.abridged.contains_key(value) {
            let symbol = self.symbol(true);
            self.push(Op::Define(symbol, value.clone()), &[], Vec::new(), Vec::new());
            self.0.borrow_mut().block.abridged.insert(value.clone(), symbol);
        }
        let (symbol, (low, high)) = (Expr::from(self.0.borrow().block.abridged[value]), value.range());
        let is_near = |bound: i128| bound.unsigned_abs() < 1 << 60;
        if is_near(low) && is_near(high) { symbol.maximum(low as i64).minimum(high as i64) } else { symbol }
    }

    /// A tensor that no one can read an element of.
    pub fn nothing(&self, ty: TensorType) -> Tensor<'_> {
        self.push(Op::View(Vec::new()), &[self.scalar(ty.dtype, 0)], vec![ty], Vec::new())[0]
    }

    pub fn constant(&self, ty: TensorType, data: Data) -> Tensor<'_> {
        let data = match (ty.count().as_const(), &data) {
            (Some(0), _) => return self.nothing(ty),
            (Some(1), Data::Bytes(_) | Data::File { .. }) => {
                data.read().map(|one| Data::Splat(one.into())).unwrap_or(data)
            }
            // Exporters leave masks that hide nothing.
            (Some(..=LARGEST_READ_MASK), _) if data.is_dense() && ty.dtype == DType::Bool => {
                let only = data.sample().ok().and_then(|bytes| bytes.iter().copied().all_equal_value().ok());
                only.map_or(data, |only| Data::Splat([only].into()))
            }
            _ => data,
        };
        let tensor = self.push(Op::Constant(data.clone()), &[], vec![ty], Vec::new())[0];
        self.0.borrow_mut().constants.insert(tensor.id, data);
        tensor
    }

    pub fn scalar(&self, dtype: DType, value: impl Into<Scalar>) -> Tensor<'_> {
        self.constant(TensorType::new(dtype, []), Data::Splat(value.into().encode(dtype)))
    }

    /// A size, as a scalar on the device.
    pub fn size(&self, dtype: DType, value: &Expr) -> Tensor<'_> {
        self.iota(DType::I64, &[], |_| value.clone()).cast(dtype)
    }

    /// A tensor's dimensions, or its number of elements, as an `int64` vector.
    pub fn sizes(&self, values: &[Expr]) -> Tensor<'_> {
        let ty = TensorType::fixed(DType::I64, &[values.len() as i64]);
        self.0.borrow_mut().measures.note(values);
        self.elements(ty, values.iter().map(|value| Known::new(DType::I64, value.clone())).collect())
    }

    /// A tensor of integers or booleans, each a function of its coordinates.
    pub fn iota(&self, dtype: DType, shape: &[Expr], value: impl FnOnce(&[Expr]) -> Expr) -> Tensor<'_> {
        if dtype == DType::I32 {
            shape.iter().for_each(|size| self.check_positions(size));
        }
        self.emit(Op::Iota(value(&Expr::coordinates(shape))), &[], TensorType::new(dtype, shape))
    }

    /// Demands that the positions along an axis fit `int32`.
    pub(super) fn check_positions(&self, length: &Expr) {
        self.check(length.less_than(1i64 << 31), "it numbers {} positions, past its limit of 2^31", &[length]);
    }

    /// The vector `0, 1, …` of this length.
    pub fn counting(&self, dtype: DType, length: &Expr) -> Tensor<'_> {
        let integer = if dtype.bits() == 64 { DType::I64 } else { DType::I32 };
        self.iota(integer, std::slice::from_ref(length), |at| at[0].clone()).cast(dtype)
    }

    /// A random `int64` scalar, new each time that the run comes here.
    pub fn draw(&self, seed: Option<i64>) -> Tensor<'_> {
        let symbol = self.symbol(true);
        self.push(Op::Draw { symbol, seed }, &[], Vec::new(), Vec::new());
        self.push(Op::Iota(symbol.into()), &[], vec![TensorType::new(DType::I64, [])], Vec::new())[0]
    }

    fn elements(&self, ty: TensorType, elements: Vec<Known>) -> Tensor<'_> {
        if let Some(scalars) = elements.iter().map(Known::as_scalar).collect::<Option<Vec<_>>>() {
            let encoded: Vec<Vec<u8>> = scalars.iter().map(|scalar| scalar.encode(ty.dtype)).collect();
            let data = match encoded.first() {
                Some(first) if encoded.iter().all(|other| other == first) => Data::Splat(first.clone()),
                _ => Data::from_scalars(ty.dtype, scalars),
            };
            return self.constant(ty, data);
        }
        let push = |op, inputs: &[Tensor<'_>], dtype, shape: &[Expr]| {
            self.push(op, inputs, vec![TensorType::new(dtype, shape)], Vec::new())[0]
        };
        let bits = match ty.dtype {
            DType::F16 | DType::BF16 => DType::U16,
            DType::F32 => DType::U32,
            DType::F64 => DType::U64,
            integer => integer,
        };
        let position = Expr::offset(&Expr::coordinates(&ty.shape), &ty.shape);
        let values: Vec<Expr> = elements.iter().map(|element| element.value.clone()).collect();
        let mut tensor = if values.iter().all(|value| *value == values[0]) {
            push(Op::Iota(values[0].clone()), &[], bits, &ty.shape)
        } else if values.len() <= MOST_CHOICES && values.iter().any(Expr::is_typed) {
            // Such values may fill their type, and a kernel's sum of them would overflow.
            let scalars: Vec<_> = values.iter().map(|value| push(Op::Iota(value.clone()), &[], bits, &[])).collect();
            let piece = |end: i64| Piece { condition: position.less_than(end), index: Vec::new() };
            push(Op::Join((1..=values.len() as i64).map(piece).collect()), &scalars, bits, &ty.shape)
        } else {
            push(Op::Iota(Self::pick(&values, &position)), &[], bits, &ty.shape)
        };
        if ty.dtype.is_float() {
            tensor = push(Op::Map(ScalarOp::Bitcast), &[tensor], ty.dtype, &ty.shape);
        }
        self.0.borrow_mut().known.insert(tensor.id, elements.into());
        tensor
    }

    /// `values[position]`, or zero where there is no such entry.
    pub fn pick(values: &[Expr], position: &Expr) -> Expr {
        Expr::sum(values.iter().zip(0..).map(|(value, at): (_, i64)| position.equals(at) * value))
    }

    /// The contents of a constant.
    pub(super) fn data(&self, tensor: Tensor<'_>) -> Option<Data> {
        self.0.borrow().constants.get(&tensor.id).cloned()
    }

    /// The elements of a small tensor, if the host knows them.
    pub(super) fn known(&self, tensor: Tensor<'_>) -> Option<Rc<[Known]>> {
        let ty = tensor.ty();
        if ty.count().is(0) {
            return Some(Rc::new([]));
        }
        let mut state = self.0.borrow_mut();
        if !state.known.contains_key(&tensor.id) && host::is_small(&ty) && !ty.dtype.is_minifloat() {
            let scalars = state.constants.get(&tensor.id)?.scalars(ty.dtype, ty.count().as_const()? as usize).ok()?;
            state.known.insert(tensor.id, scalars.into_iter().map(|scalar| Known::number(ty.dtype, scalar)).collect());
        }
        state.known.get(&tensor.id).cloned()
    }

    /// The elements of an integer tensor as expressions. Those that depend on data are read back during the run.
    pub(super) fn ints(&self, tensor: Tensor<'_>) -> Result<Vec<Expr>> {
        if tensor.dtype().is_float() || tensor.dtype().is_minifloat() {
            decline!("it needs integers where the model gives {}", tensor.dtype());
        }
        if let Some(known) = self.known(tensor) {
            let int = |known: &Known| match &known.ideal {
                Some(ideal) if ideal.trust == Trust::Sure => self.assume(&known.value, &ideal.numerator),
                _ => known.value.clone(),
            };
            return Ok(known.iter().map(int).collect());
        }
        let Some(count @ 0..=4096) = tensor.count().as_const() else {
            decline!("a list of sizes has the type {}; its length must be fixed and small", tensor.ty());
        };
        if let Some(data) = self.data(tensor) {
            let scalars = data
                .scalars(tensor.dtype(), count as usize)
                .map_err(|error| Decline::unsupported(error.to_string()))?;
            return Ok(scalars.into_iter().map(|scalar| scalar.to_i64().into()).collect());
        }
        if !self.0.borrow().block.read.contains_key(&tensor.id) {
            let symbols: Vec<Symbol> = (0..count).map(|_| self.symbol(true)).collect();
            self.push(Op::Read(symbols.clone()), &[tensor], Vec::new(), Vec::new());
            self.0.borrow_mut().block.read.insert(tensor.id, symbols.into_iter().map(Expr::from).collect());
        }
        Ok(self.0.borrow().block.read[&tensor.id].clone())
    }

    /// What `select` gives for a mask, which is built only once, since it makes the host wait.
    pub(crate) fn selection<'b>(
        &'b self,
        mask: Tensor<'b>,
        select: impl FnOnce() -> Result<Tensor<'b>>,
    ) -> Result<Tensor<'b>> {
        if !self.0.borrow().block.selections.contains_key(&mask.id) {
            let offsets = select()?;
            self.0.borrow_mut().block.selections.insert(mask.id, offsets.id);
        }
        Ok(Tensor { b: self, id: self.0.borrow().block.selections[&mask.id] })
    }

    /// Demands that nothing has wrapped or been rounded on the way to a size, and returns its ideal value.
    pub fn assume(&self, exact: &Expr, ideal: &Expr) -> Expr {
        self.check(exact.equals(ideal), "a size of {} has wrapped or been rounded to {}", &[ideal, exact]);
        ideal.clone()
    }

    /// Makes the run fail unless `condition` holds, and the node decline if it never can. Each `{}` in `message`
    /// shows the next of `values`.
    pub fn check(&self, condition: Expr, message: &str, values: &[&Expr]) {
        if condition.is(0) {
            return self
                .fail(values.iter().fold(message.into(), |text, value| text.replacen("{}", &value.to_string(), 1)));
        }
        if condition.as_const().is_none() && self.0.borrow_mut().block.checked.insert(condition.clone()) {
            let message = match &*self.0.borrow().label {
                "" => message.to_owned(),
                label => format!("node '{}': {message}", label.replace("{}", "{ }")),
            };
            let values = values.iter().map(|&value| value.clone()).collect();
            self.push(Op::Check { condition, message, values }, &[], Vec::new(), Vec::new());
        }
    }

    /// Whether `condition` holds, if it is constant or has been assumed.
    pub(super) fn decided(&self, condition: &Expr) -> Option<bool> {
        let assumed = || self.0.borrow().decided.iter().find(|(other, _)| other == condition).map(|&(_, holds)| holds);
        condition.as_const().map(|value| value != 0).or_else(assumed)
    }

    /// Makes the run fail with `message` unless `condition` has this outcome.
    pub(super) fn decide(&self, condition: &Expr, holds: bool, message: &str) {
        self.check(if holds { condition.differs(0) } else { condition.equals(0) }, message, &[]);
        let mut state = self.0.borrow_mut();
        state.decided.push((condition.clone(), holds));
        state.decision_count += 1;
    }

    /// Whether a value may differ between the turns of a loop that is being built.
    pub(super) fn may_change(&self, value: &Expr) -> bool {
        self.0.borrow().loop_start.is_some_and(|start| value.symbols().iter().any(|symbol| symbol.id >= start))
    }

    pub(super) fn in_loop<T>(&self, build: impl FnOnce() -> T) -> T {
        let outer = self.0.borrow().loop_start;
        let start = outer.unwrap_or(self.symbol_count());
        self.0.borrow_mut().loop_start = Some(start);
        let built = build();
        self.0.borrow_mut().loop_start = outer;
        built
    }

    /// Demands that two sizes be equal, and returns the simpler.
    pub fn same(&self, a: &Expr, b: &Expr, what: &str) -> Expr {
        if a != b {
            self.check(a.equals(b), &format!("{what} differ: {{}} and {{}}"), &[a, b]);
            // What follows from an assumption must not go into the inputs' types, which are checked before it.
            let mut state = self.0.borrow_mut();
            if state.decision_count == 0 {
                state.block.equalities.push((a.clone(), b.clone()));
            }
        }
        if b.weight() < a.weight() { b.clone() } else { a.clone() }
    }

    /// A computed value as a dimension: checked not to be negative, and named if it is long.
    pub fn dimension(&self, size: Expr) -> Expr {
        self.check(size.at_least(0), "a dimension would be {}", &[&size]);
        if size.weight() <= LONGEST_SIZE && !size.is_typed() && size.symbols().iter().all(|symbol| !symbol.signed) {
            return size;
        }
        self.named(size)
    }

    /// A symbol for a size, so that indices treat it as one factor.
    pub fn named(&self, size: Expr) -> Expr {
        if size.as_const().is_some() || size.as_symbol().is_some_and(|symbol| !symbol.signed) {
            return size;
        }
        if !self.0.borrow().block.named.contains_key(&size) {
            let symbol = self.symbol(false);
            self.push(Op::Define(symbol, size.clone()), &[], Vec::new(), Vec::new());
            self.0.borrow_mut().block.named.insert(size.clone(), symbol);
        }
        self.0.borrow().block.named[&size].into()
    }

    /// How often 1 must be doubled to reach `size`, up to 40 times.
    pub(crate) fn doublings(&self, size: &Expr) -> Expr {
        self.named(Expr::sum((0..40).map(|exponent| size.at_least((1i64 << exponent) + 1))))
    }

    /// For an exponent of up to 40.
    pub(crate) fn power_of_two(&self, exponent: &Expr) -> Expr {
        self.named(Expr::sum((0..40).map(|bit| exponent.at_least(bit + 1) * (1i64 << bit))) + 1)
    }

    /// Appends the nodes of a region without arguments, and returns its results.
    pub(super) fn splice(&self, region: Block) -> Vec<Tensor<'_>> {
        self.0.borrow_mut().block.nodes.extend(region.nodes);
        region.results.into_iter().map(|id| Tensor { b: self, id }).collect()
    }

    /// Collects what `build` appends into a region. It returns the region's arguments, its results, and
    /// anything else.
    pub(super) fn region<'b, T>(
        &'b self,
        build: impl FnOnce() -> Result<(Vec<Tensor<'b>>, Vec<Tensor<'b>>, T)>,
    ) -> Result<(Block, T)> {
        self.take_error()?;
        let outer = std::mem::take(&mut self.0.borrow_mut().block);
        let (decided, decision_count) = (self.0.borrow().decided.len(), self.0.borrow().decision_count);
        let built = self.blame(build()).map_err(|why| match why.is_invalid() {
            // Under other assumptions, a run may well get through the region.
            true if self.0.borrow().decision_count > decision_count => Decline::unsupported(why.reason),
            _ => why,
        });
        self.0.borrow_mut().decided.truncate(decided);
        let inner = std::mem::replace(&mut self.0.borrow_mut().block, outer);
        let (arguments, results, rest) = built?;
        let ids = |tensors: &[Tensor<'_>]| tensors.iter().map(|tensor| tensor.id).collect();
        Ok((Block { arguments: ids(&arguments), nodes: inner.nodes, results: ids(&results) }, rest))
    }
}
