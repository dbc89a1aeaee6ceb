//! `RNN`, `GRU` and `LSTM`. One product takes in the whole sequence. The `rnn` primitive then adds the state at each
//! step, or for a large batch, a loop around a tiled product does. Tensors have an axis for the directions.

use hip_ep_ir::{self as ir, DType, Expr, Op, ScalarOp, TensorType};

use super::matmul::matmul;
use super::quantize::Quantized;
use super::{Family, Lowered, activation};
use crate::lower::{Onnx, Result, Tensor, Turn, decline, ensure};
use crate::plan::rnn::MOST_UNITS;

pub const OPERATORS: Family = &[
    ("GRU", |n| recur(n, if n.flag("linear_before_reset", false)? { &GRU_RESET_LAST } else { &GRU }, false)),
    ("LSTM", |n| recur(n, lstm_cell(n)?, false)),
    ("RNN", |n| recur(n, &RNN, false)),
    ("com.microsoft::DynamicQuantizeLSTM", |n| recur(n, lstm_cell(n)?, true)),
];

const RNN: Cell = Cell { states: 1, functions: &["Tanh"], phases: &[(1, plain)], keeps_bias: false };
const GRU: Cell = Cell { functions: &["Sigmoid", "Tanh"], phases: &[(2, gru_gates), (1, gru_state)], ..RNN };
const GRU_RESET_LAST: Cell = Cell { phases: &[(3, gru_reset_last)], keeps_bias: true, ..GRU };
const LSTM: Cell = Cell { states: 2, functions: &["Sigmoid", "Tanh", "Tanh"], phases: &[(4, lstm::<false>)], ..RNN };
const COUPLED_LSTM: Cell = Cell { phases: &[(4, lstm::<true>)], ..LSTM };

fn lstm_cell(n: &Onnx<'_, '_>) -> Result<&'static Cell> {
    Ok(if n.flag("input_forget", false)? { &COUPLED_LSTM } else { &LSTM })
}

/// The `rnn` primitive takes any batch with up to this many recurrent weights in a direction, which one workgroup holds.
const FEW_WEIGHTS: i64 = 1 << 16;
/// With more, it takes this many sequences, or as many as make this many products in a step.
const SMALL_BATCH: i64 = 8;
const FEW_PRODUCTS: i64 = 1 << 25;

struct Cell {
    states: usize,
    /// The default activations.
    functions: &'static [&'static str],
    /// For each part of a step, the number of its gates and its arithmetic.
    phases: &'static [(usize, Update)],
    /// Whether the last gate's recurrent bias stays apart from its input.
    keeps_bias: bool,
}

/// From what the first state adds to each of a phase's gates, and the states, the next states. Those that a step began
/// with come last until it ends. The first of them is also its output.
type Update = for<'b> fn(&Unit<'_, 'b>, &[Tensor<'b>], &[Tensor<'b>]) -> Vec<Tensor<'b>>;

type Function<'b> = Box<dyn Fn(Tensor<'b>) -> Tensor<'b> + 'b>;

#[derive(Clone, Copy)]
enum Weights<'b> {
    /// With a row for each unit of each gate.
    Plain(Tensor<'b>),
    /// Of one direction, with a column for each unit. What it multiplies is quantised too, by its own range.
    Quantized(Quantized<'b>),
}

impl<'b> Weights<'b> {
    /// The widened product of `x[direction, row, ·]` with `count` units from `first` on.
    fn apply(self, x: Tensor<'b>, first: Expr, count: &Expr) -> Result<Tensor<'b>> {
        let part = |all: Tensor<'b>| if all.rank() == 0 { all } else { all.slice(all.rank() - 1, &first, count) };
        match self {
            Self::Plain(rows) => Ok(matmul(x.narrowed(rows.dtype()), part(rows.transpose(&[0, 2, 1])))?.widened()),
            Self::Quantized(Quantized { steps, scale, zero }) => {
                Quantized::dynamic(x).times(Quantized { steps: part(steps), scale: part(scale), zero: zero.map(part) })
            }
        }
    }
}

/// What a step's arithmetic takes beside sums and states: scalars of one unit, or tensors of all.
struct Unit<'a, 'b> {
    /// Each gate's projected input, with its biases.
    inputs: &'a [Tensor<'b>],
    /// Peepholes, or a bias that is kept apart.
    extras: &'a [Tensor<'b>],
    activate: &'a dyn Fn(usize, Tensor<'b>) -> Tensor<'b>,
    clip: Option<f64>,
}

impl<'b> Unit<'_, 'b> {
    fn gate(&self, gate: usize, function: usize, feedback: Tensor<'b>) -> Tensor<'b> {
        let sum = self.inputs[gate] + feedback;
        (self.activate)(function, self.clip.map_or(sum, |clip| sum.clamp(-clip, clip)))
    }
}

fn plain<'b>(unit: &Unit<'_, 'b>, sums: &[Tensor<'b>], _: &[Tensor<'b>]) -> Vec<Tensor<'b>> {
    vec![unit.gate(0, 0, sums[0])]
}

fn gru_gates<'b>(unit: &Unit<'_, 'b>, sums: &[Tensor<'b>], states: &[Tensor<'b>]) -> Vec<Tensor<'b>> {
    let [update, reset] = [0, 1].map(|gate| unit.gate(gate, 0, sums[gate]));
    vec![reset * states[0], update, states[0]]
}

fn gru_state<'b>(unit: &Unit<'_, 'b>, sums: &[Tensor<'b>], states: &[Tensor<'b>]) -> Vec<Tensor<'b>> {
    let (update, state) = (states[1], states[2]);
    vec![(-update + 1) * unit.gate(2, 1, sums[0]) + update * state]
}

fn gru_reset_last<'b>(unit: &Unit<'_, 'b>, sums: &[Tensor<'b>], states: &[Tensor<'b>]) -> Vec<Tensor<'b>> {
    let remembered = unit.extras.first().map_or(sums[2], |bias| sums[2] + bias.widened());
    let gated = gru_gates(unit, sums, &[remembered]);
    gru_state(unit, &gated[..1], &[gated[0], gated[1], states[0]])
}

fn lstm<'b, const COUPLED: bool>(unit: &Unit<'_, 'b>, sums: &[Tensor<'b>], states: &[Tensor<'b>]) -> Vec<Tensor<'b>> {
    let gate = |gate: usize, cell: Tensor<'b>| {
        unit.gate(gate, 0, unit.extras.get(gate).map_or(sums[gate], |peephole| sums[gate] + peephole.widened() * cell))
    };
    let input = gate(0, states[1]);
    let forget = if COUPLED { -input + 1 } else { gate(2, states[1]) };
    let cell = forget * states[1] + input * unit.gate(3, 1, sums[3]);
    vec![gate(1, cell) * (unit.activate)(2, cell), cell]
}

/// The activations of all directions. Those that take an alpha or a beta consume them in order.
fn functions<'b>(n: &Onnx<'_, 'b>, cell: &Cell, directions: usize) -> Result<Vec<Function<'b>>> {
    let names: Vec<&str> = match n.strings("activations")?.filter(|names| !names.is_empty()) {
        Some(names) => names.iter().map(String::as_str).collect(),
        None => cell.functions.repeat(directions),
    };
    ensure!(names.len() >= cell.functions.len() * directions, "it has too few activations");
    let mut alphas = n.floats("activation_alpha")?.unwrap_or_default().into_iter();
    let mut betas = n.floats("activation_beta")?.unwrap_or_default().into_iter();
    let function = |name: &str| -> Result<Function<'b>> {
        let mut one = |default, function: fn(Tensor<'b>, f64) -> Tensor<'b>| -> Function<'b> {
            let alpha = alphas.next().unwrap_or(default);
            Box::new(move |x| function(x, alpha))
        };
        let (defaults, function): (_, fn(Tensor<'b>, f64, f64) -> Tensor<'b>) = match &name.to_lowercase()[..] {
            "relu" => return Ok(Box::new(|x| x.max(0))),
            "tanh" => return Ok(Box::new(|x| x.unary(ScalarOp::Tanh))),
            "sigmoid" => return Ok(Box::new(Tensor::sigmoid)),
            "softsign" => return Ok(Box::new(activation::softsign)),
            "softplus" => return Ok(Box::new(activation::softplus)),
            "elu" => return Ok(one(1.0, activation::elu)),
            "leakyrelu" => return Ok(one(0.01, activation::leaky_relu)),
            "thresholdedrelu" => return Ok(one(1.0, activation::thresholded_relu)),
            "affine" => ((1.0, 0.0), |x, alpha, beta| x * alpha + beta),
            "scaledtanh" => ((1.0, 1.0), |x, alpha, beta| (x * beta).unary(ScalarOp::Tanh) * alpha),
            "hardsigmoid" => ((0.2, 0.5), activation::hard_sigmoid),
            _ => decline!("activation '{name}' is not supported"),
        };
        let (alpha, beta) = (alphas.next().unwrap_or(defaults.0), betas.next().unwrap_or(defaults.1));
        Ok(Box::new(move |x| function(x, alpha, beta)))
    };
    names.into_iter().map(function).collect()
}

/// The directions that run together.
struct Layer<'a, 'b> {
    cell: &'a Cell,
    /// Of its output: steps, directions, sequences and units.
    shape: [Expr; 4],
    first_backward: usize,
    /// `[direction, step·sequence, gate·unit]`.
    projected: Tensor<'b>,
    recurrence: Weights<'b>,
    /// `[direction, extra·unit]`, and how many there are.
    extras: Option<(Tensor<'b>, usize)>,
    lengths: Option<Tensor<'b>>,
    /// Those of each direction, or one set for all.
    functions: &'a [Function<'b>],
    clip: Option<f64>,
    initial: Vec<Tensor<'b>>,
    /// The type of its output, if that is wanted.
    output: Option<DType>,
}

impl Cell {
    fn gates(&self) -> usize {
        self.phases.iter().map(|(gates, _)| gates).sum()
    }
}

impl<'b> Layer<'_, 'b> {
    fn has_two_sets(&self) -> bool {
        self.functions.len() > self.cell.functions.len()
    }

    /// What [`Layer::update`] takes, in `shape`, whose coordinates `place` turns into those of the output.
    fn givens(&self, shape: &[Expr], place: impl Fn(&[Expr]) -> Vec<Expr>) -> Vec<Tensor<'b>> {
        let (b, [_, _, batch, units]) = (self.projected.b, &self.shape);
        let [step, direction, sequence, unit] = &place(&Expr::coordinates(shape))[..] else { return Vec::new() };
        let column = |part: usize| units * part as i64 + unit;
        let input =
            |gate| self.projected.view(shape, |_| vec![direction.clone(), step * batch + sequence, column(gate)]);
        let mut givens: Vec<Tensor<'b>> = (0..self.cell.gates()).map(input).collect();
        if let Some((all, count)) = self.extras {
            givens.extend((0..count).map(|extra| all.view(shape, |_| vec![direction.clone(), column(extra)])));
        }
        if let Some(lengths) = self.lengths {
            givens
                .extend([b.iota(DType::I32, shape, |_| step.clone()), lengths.view(shape, |_| vec![sequence.clone()])]);
        }
        givens.extend(self.has_two_sets().then(|| b.iota(DType::Bool, shape, |_| direction.equals(0))));
        givens
    }

    /// The states after a phase, and after the last, the output too.
    fn update(
        &self,
        phase: usize,
        givens: &[Tensor<'b>],
        sums: &[Tensor<'b>],
        states: &[Tensor<'b>],
    ) -> Vec<Tensor<'b>> {
        let (inputs, rest) = givens.split_at(self.cell.gates());
        let (extras, rest) = rest.split_at(self.extras.map_or(0, |(_, count)| count));
        let activate = |function: usize, x: Tensor<'b>| match self.functions.get(self.cell.functions.len() + function) {
            Some(second) => rest[rest.len() - 1].select(self.functions[function](x), second(x)),
            None => self.functions[function](x),
        };
        let unit = Unit { inputs, extras, activate: &activate, clip: self.clip };
        let mut next = self.cell.phases[phase].1(&unit, sums, states);
        if phase + 1 == self.cell.phases.len() {
            let mut output = next[0];
            if self.lengths.is_some() {
                let (active, old) = (rest[0].less(rest[1]), &states[states.len() - next.len()..]);
                output = active.select(output, 0);
                next.iter_mut().zip(old).for_each(|(new, &old)| *new = active.select(*new, old));
            }
            next.push(output);
        }
        next
    }

    /// When the primitive is faster than a loop.
    fn suits_primitive(&self) -> Expr {
        let [steps, directions, batch, units] = &self.shape;
        let is_plain =
            matches!(self.recurrence, Weights::Plain(rows) if rows.dtype().is_half() || rows.dtype() == DType::F32);
        let Some(units @ 1..=MOST_UNITS) = units.as_const().filter(|_| is_plain && !steps.is(0) && !batch.is(0)) else {
            return 0.into();
        };
        let weights = self.cell.gates() as i64 * units * units;
        let most = SMALL_BATCH.max(FEW_PRODUCTS / (weights * directions.eval(&[])));
        if weights <= FEW_WEIGHTS { 1.into() } else { batch.less_than(most + 1) }
    }

    /// The last states, then the output if it is wanted.
    fn in_primitive(&self, rows: Tensor<'b>) -> Lowered<'b> {
        let (b, [_, directions, _, units]) = (rows.b, &self.shape);
        let givens = self.givens(&self.shape, <[Expr]>::to_vec);
        let (mut phases, mut states) = (Vec::new(), self.cell.states);
        for (phase, &(gates, _)) in self.cell.phases.iter().enumerate() {
            let types: Vec<DType> =
                givens.iter().map(|given| given.dtype()).chain(vec![DType::F32; gates + states]).collect();
            let update = b.formula(&types, |arguments| {
                let (givens, rest) = arguments.split_at(givens.len());
                self.update(phase, givens, &rest[..gates], &rest[gates..])
            })?;
            states = update.results.len();
            phases.push(ir::Phase { gates, update });
        }
        let weights =
            rows.reshape(&[directions.clone(), (self.cell.gates() as i64).into(), units.clone(), units.clone()]);
        let output = TensorType::new(DType::F32, self.shape.clone());
        let types = [output].into_iter().chain(self.initial.iter().map(|state| state.ty())).collect();
        let op = Op::Rnn { first_backward: self.first_backward, phases };
        let results = b.push(op, &[&[weights], &self.initial[..], &givens].concat(), types, Vec::new());
        Ok(results[1..].iter().copied().chain(self.output.map(|dtype| results[0].narrowed(dtype))).collect())
    }

    /// The same from a loop.
    fn in_loop(&self) -> Lowered<'b> {
        let (shape, [steps, _, _, units]) = (&self.shape, &self.shape);
        // The step that a direction takes in a turn, and the other way round.
        let step = |direction: &Expr, number: &Expr| {
            direction.at_least(self.first_backward as i64).select(steps - 1 - number, number)
        };
        let turn = |number: &Expr, states: &[Tensor<'b>]| {
            let givens = self.givens(&shape[1..], |at| [&[step(&at[0], number)], at].concat());
            let (mut carried, mut first) = (states.to_vec(), 0);
            for (phase, &(gates, _)) in self.cell.phases.iter().enumerate() {
                let all = self.recurrence.apply(carried[0], units * first, &(units * gates as i64))?;
                let sums: Vec<Tensor<'b>> = (0..gates as i64).map(|gate| all.slice(2, units * gate, units)).collect();
                (carried, first) = (self.update(phase, &givens, &sums, &carried), first + gates as i64);
            }
            let stacked = carried.pop().zip(self.output).map(|(output, dtype)| output.narrowed(dtype));
            Ok(Turn { carried, stacked: stacked.into_iter().collect(), again: 1.into() })
        };
        let mut results = self.projected.b.repeat(Some(steps.clone()), 1.into(), &self.initial, turn)?;
        if let Some(y) = results.get_mut(self.cell.states) {
            *y = y.refine(shape).view(shape, |at| [&[step(&at[1], &at[0])], &at[1..]].concat());
        }
        Ok(results)
    }
}

fn recur<'b>(n: &Onnx<'_, 'b>, cell: &Cell, is_quantized: bool) -> Lowered<'b> {
    let (x, batch_first) = (n.input(0)?, n.flag("layout", false)?);
    let swapped = |x: Tensor<'b>| if batch_first && x.rank() == 3 { x.transpose(&[1, 0, 2]) } else { x };
    let (x, hidden) = (swapped(x), n.input(2)?.dims::<3>()?[if is_quantized { 1 } else { 2 }].clone());
    let [steps, batch, width] = x.dims()?;
    let hidden = n.optional_int("hidden_size")?.map_or(hidden, |size| n.b.dimension(size.into()));
    let (directions, first_backward): (usize, usize) =
        match n.choice("direction", &["forward", "reverse", "bidirectional"])? {
            "forward" => (1, 1),
            "reverse" => (1, 0),
            _ => (2, 1),
        };
    let (functions, clip) = (functions(n, cell, directions)?, n.optional_float("clip")?);
    let lengths = n.optional(4).map(|lengths| lengths.expect_shape(std::slice::from_ref(&batch), "the lengths"));
    let lengths = lengths.map(|lengths| lengths.cast(DType::I32));
    let (all_gates, zero) = (&hidden * cell.gates() as i64, x.like(0).widened());

    let names = n.strings("activations")?.unwrap_or_default();
    let has_parameters = ["activation_alpha", "activation_beta"].iter().any(|name| n.attribute(name).is_some());
    let are_alike = !has_parameters && names[..names.len() / 2] == names[names.len() / 2..];
    let together = if is_quantized { 1 } else { directions };
    let (count, by_column) = (Expr::from(together as i64), [&all_gates]);
    let mut results: Vec<Vec<Tensor<'b>>> = Vec::new();
    for first in (0..directions).step_by(together) {
        let own = |given: Tensor<'b>, shape: &[&Expr], what| {
            let shape: Vec<Expr> = [&(directions as i64).into()].iter().chain(shape).copied().cloned().collect();
            given.expect_shape(&shape, what).slice(0, first as i64, &count)
        };
        let matrix = |position: usize, depth: &Expr, what| -> Result<Weights<'b>> {
            if !is_quantized {
                return Ok(Weights::Plain(own(n.input(position)?, &[&all_gates, depth], what)));
            }
            let parameter =
                |given: Tensor<'b>| own(given, if given.rank() == 2 { &by_column } else { &[] }, what).pick(0, 0);
            let (scale, zero) = (parameter(n.input(6 + 2 * position)?), n.optional(7 + 2 * position).map(parameter));
            let steps = own(n.input(position)?, &[depth, &all_gates], what).pick(0, 0);
            Ok(Weights::Quantized(Quantized { steps, scale, zero }))
        };
        let rows = x.reshape(&[1.into(), &steps * &batch, width.clone()]);
        let mut projected = matrix(1, &width, "the weights")?.apply(rows, 0.into(), &all_gates)?;
        let mut extras = n.optional(7).map(|given| (own(given, &[&(&hidden * 3)], "the peepholes"), 3));
        if let Some(biases) = n.optional(3).map(|given| own(given, &[&(&all_gates * 2)], "the biases")) {
            let merged = &all_gates - &hidden * i64::from(cell.keeps_bias);
            let recurrent = biases.slice(1, &all_gates, &merged).zero_extended(1, &all_gates);
            projected = projected + (biases.slice(1, 0, &all_gates).widened() + recurrent.widened()).unsqueeze(1);
            extras = cell.keeps_bias.then(|| (biases.slice(1, &all_gates + merged, &hidden), 1)).or(extras);
        }
        let shape = [steps.clone(), count.clone(), batch.clone(), hidden.clone()];
        let state = |position: usize| match n.optional(5 + position).map(swapped) {
            Some(given) => own(given, &[&batch, &hidden], "an initial state").widened(),
            None => zero.broadcast_to(&shape[1..]),
        };
        let layer = Layer {
            cell,
            shape: shape.clone(),
            first_backward: first_backward - first,
            projected,
            recurrence: matrix(2, &hidden, "the recurrence weights")?,
            extras,
            lengths,
            functions: &functions[first * cell.functions.len()..]
                [..cell.functions.len() * if are_alike { 1 } else { together }],
            clip,
            initial: (0..cell.states).map(state).collect(),
            output: n.wants(0).then(|| x.dtype()),
        };
        let mut states = n.b.branch(layer.suits_primitive(), |side| match layer.recurrence {
            Weights::Plain(rows) if side == 0 => layer.in_primitive(rows),
            _ => layer.in_loop(),
        })?;
        let outputs = states.split_off(cell.states).pop().unwrap_or_else(|| x.like(0).broadcast_to(&shape));
        // As in ONNX Runtime, an empty sequence leaves a state of zeros.
        let last = |state: Tensor<'b>| {
            lengths.map_or(state, |lengths| lengths.unsqueeze(1).greater(0).select(state, 0)).narrowed(x.dtype())
        };
        results.push([outputs].into_iter().chain(states.into_iter().map(last)).collect());
    }
    let joined = |output: usize| {
        let axis = usize::from(output == 0);
        let all = n.b.concat(&results.iter().map(|own| own[output]).collect::<Vec<_>>(), axis);
        if batch_first { all.move_axis(axis + 1, 0) } else { all }
    };
    Ok((0..=cell.states).map(joined).collect())
}
