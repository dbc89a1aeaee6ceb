//! Multiplies 8-bit integers as they are, where the model first moves them by a zero point and scales them.
//!
//! `Σ (a - za)(b - zb) = Σ ab - za Σ b - zb (Σ a - k za)`, exactly, in `int32`. All but `Σ ab` goes in the epilogue.

use hip_ep_ir::{Combine, DType, Expr, Graph, Node, Op, Piece, ScalarOp, TensorType, ValueId};
use rustc_hash::FxHashMap;

use super::pack;
use super::rewrite::{Rewriter, rewrite};
use crate::analysis::{LONGEST_INDEX, index_length, is_view, source_coordinates};

/// Past this depth a sum may not fit `int32`, and floats would not wrap.
const DEEPEST: i64 = i32::MAX as i64 / (255 * 255);

/// A tensor as `(steps - zero) · scale`.
#[derive(Clone)]
struct Affine {
    steps: ValueId,
    zero: Option<Parameter>,
    scale: Option<Parameter>,
}

/// Where each element of a tensor has its zero point or its scale.
#[derive(Clone)]
struct Parameter {
    value: ValueId,
    index: Vec<Expr>,
}

pub fn run(graph: &mut Graph) {
    let mut known = Known::default();
    rewrite(graph, |r, node| match node.op {
        Op::Contract if node.outputs.len() == 1 => product(r, &mut known, node),
        // The windows of a depthwise convolution then read bytes.
        Op::Materialize if !r.constants.contains(node.inputs[0]) => {
            let affine = known.affine(r, node.inputs[0]).filter(|it| it.zero.is_some() || it.scale.is_some())?;
            let steps = r.insert(Op::Materialize, &[affine.steps], r.graph.tensor(affine.steps).clone());
            Some(Affine { steps, ..affine }.expanded(r, r.graph.tensor(node.outputs[0]).dtype))
        }
        _ => None,
    });
    if known.0.values().any(Option::is_some) {
        super::dce::run(graph);
    }
}

fn product(r: &mut Rewriter<'_>, known: &mut Known, node: &Node) -> Option<ValueId> {
    let (mut a, mut b) = (known.affine(r, node.inputs[0])?, known.affine(r, node.inputs[1])?);
    let (result, depth) = (r.graph.tensor(node.outputs[0]).clone(), r.graph.tensor(a.steps).shape[2].clone());
    // Between two activations a zero point is 0 by chance, and leaving it out would give that layer kernels of its own.
    let has_weights = r.constants.contains(a.steps) || r.constants.contains(b.steps);
    if has_weights || a.zero.iter().chain(&b.zero).all(|zero| zero.is_zero(r)) {
        [&mut a, &mut b].into_iter().for_each(|side| _ = side.zero.take_if(|zero| zero.is_zero(r)));
    }
    let varies = |side: &Affine, axis: usize| side.zero.iter().chain(&side.scale).any(|it| it.uses(axis));
    let may_overflow = result.dtype.is_float() && !depth.never_exceeds(&DEEPEST.into());
    if varies(&a, 2) || varies(&b, 2) || (may_overflow && depth.as_const().is_some()) {
        return None;
    }
    let shape = &result.shape;
    let is_deep = depth.at_least(DEEPEST + 1);
    let deep = may_overflow.then(|| deep_product(r, [&a, &b], shape, &is_deep));
    (a.steps, b.steps) = (pack::plain(r, a.steps), pack::plain(r, b.steps));
    // These come first, so that the product's kernel is the later one and can use them.
    let [a_totals, b_totals] =
        [(&a, &b), (&b, &a)].map(|(own, other)| other.zero.as_ref().map(|_| totals(r, own.steps)));
    let mut sums = r.insert(Op::Contract, &[a.steps, b.steps], TensorType::new(DType::I32, shape.clone()));

    // What is the same for all rows is computed for one, and so at load if it is constant.
    let rows = if varies(&a, 1) { shape[1].clone() } else { 1.into() };
    let few = [shape[0].clone(), rows, shape[2].clone()];
    if let Some((zero, totals)) = a.zero.as_ref().zip(b_totals) {
        let row = r.insert(
            Op::Reshape,
            &[totals.value],
            TensorType::new(DType::I32, [few[0].clone(), 1.into(), few[2].clone()]),
        );
        let terms = [zero.on_side(r, 0, &few, DType::I32), broadcast(r, row, &few)];
        let excess = map(r, ScalarOp::Mul, &terms);
        let excess = broadcast(r, excess, shape);
        sums = map(r, ScalarOp::Sub, &[sums, excess]);
    }
    if let Some((zero, totals)) = b.zero.as_ref().zip(a_totals) {
        let mut left = totals.on_side(r, 0, shape, DType::I32);
        if let Some(own) = &a.zero {
            let count = r.insert(Op::Iota(depth), &[], TensorType::new(DType::I32, shape.clone()));
            let own = own.on_side(r, 0, shape, DType::I32);
            let excess = map(r, ScalarOp::Mul, &[own, count]);
            left = map(r, ScalarOp::Sub, &[left, excess]);
        }
        let zero = zero.on_side(r, 1, shape, DType::I32);
        let excess = map(r, ScalarOp::Mul, &[zero, left]);
        sums = map(r, ScalarOp::Sub, &[sums, excess]);
    }
    let scales = [&a.scale, &b.scale].into_iter().enumerate();
    let scales: Vec<ValueId> =
        scales.filter_map(|(side, scale)| Some(scale.as_ref()?.on_side(r, side, &few, DType::F32))).collect();
    let scale = scales.into_iter().reduce(|left, right| map(r, ScalarOp::Mul, &[left, right]));
    let scale = scale.map(|scale| broadcast(r, scale, shape));
    let Some(deep) = deep else { return Some(scaled(r, sums, scale, result.dtype)) };
    let shallow = scaled(r, sums, scale, DType::F32);
    // The join reads memory only where it must, and the selection stays in the product's epilogue.
    let zero = r.filled(DType::F32, 0.into(), &[]);
    let pieces = vec![
        Piece { condition: is_deep.clone(), index: Expr::coordinates(shape) },
        Piece { condition: 1.into(), index: Vec::new() },
    ];
    let deep = r.insert(Op::Join(pieces), &[deep, zero], TensorType::new(DType::F32, shape.clone()));
    let is_deep = r.insert(Op::Iota(is_deep), &[], TensorType::new(DType::Bool, shape.clone()));
    let chosen = r.insert(Op::Map(ScalarOp::Select), &[is_deep, deep, shallow], r.graph.tensor(deep).clone());
    Some(convert(r, ScalarOp::Narrow, chosen, result.dtype))
}

/// The product in `float32`, as a reduction that has no rows, and so no launch, unless a run `is_deep`.
fn deep_product(r: &mut Rewriter<'_>, sides: [&Affine; 2], shape: &[Expr], is_deep: &Expr) -> ValueId {
    // Its rows are known to be long, so one kernel serves.
    let depth = r.graph.tensor(sides[0].steps).shape[2].maximum(DEEPEST + 1);
    let terms = [&shape[0] * is_deep, shape[1].clone(), shape[2].clone(), depth];
    let (at, mut factors) = (Expr::coordinates(&terms), Vec::new());
    for (side, row) in sides.into_iter().zip(&at[1..3]) {
        let index = vec![at[0].clone(), row.clone(), at[3].clone()];
        let [zero, scale] = [&side.zero, &side.scale].map(|parameter| parameter.as_ref().map(|it| it.at(&index)));
        let ty = TensorType::new(r.graph.tensor(side.steps).dtype, terms.clone());
        factors
            .push(Affine { steps: r.insert(Op::View(index), &[side.steps], ty), zero, scale }.expanded(r, DType::F32));
    }
    let products = map(r, ScalarOp::Mul, &factors);
    r.insert(Op::Reduce { combine: Combine::Sum, axes: 1 }, &[products], TensorType::new(DType::F32, &terms[..3]))
}

fn map(r: &mut Rewriter<'_>, op: ScalarOp, operands: &[ValueId]) -> ValueId {
    r.insert(Op::Map(op), operands, r.graph.tensor(operands[0]).clone())
}

fn convert(r: &mut Rewriter<'_>, op: ScalarOp, value: ValueId, dtype: DType) -> ValueId {
    let ty = r.graph.tensor(value).clone();
    if ty.dtype == dtype { value } else { r.insert(Op::Map(op), &[value], TensorType { dtype, ..ty }) }
}

/// `int32` values times their scale, as a `dtype`.
fn scaled(r: &mut Rewriter<'_>, steps: ValueId, scale: Option<ValueId>, dtype: DType) -> ValueId {
    if !dtype.is_float() {
        return steps;
    }
    let wide = convert(r, ScalarOp::Cast, steps, DType::F32);
    let product = scale.map_or(wide, |scale| map(r, ScalarOp::Mul, &[wide, scale]));
    convert(r, ScalarOp::Narrow, product, dtype)
}

fn broadcast(r: &mut Rewriter<'_>, value: ValueId, shape: &[Expr]) -> ValueId {
    let own = r.graph.tensor(value).clone();
    let coordinate = |(at, size): (Expr, &Expr)| if size.is(1) { 0.into() } else { at };
    let index = Expr::coordinates(shape).into_iter().zip(&own.shape).map(coordinate).collect();
    if own.shape == shape { value } else { r.insert(Op::View(index), &[value], TensorType::new(own.dtype, shape)) }
}

/// The sum of each row of an operand.
fn totals(r: &mut Rewriter<'_>, steps: ValueId) -> Parameter {
    let (wide, rows) = (convert(r, ScalarOp::Cast, steps, DType::I32), r.graph.tensor(steps).shape[..2].to_vec());
    let index = Expr::coordinates(&rows);
    let op = Op::Reduce { combine: Combine::Sum, axes: 1 };
    Parameter { value: r.insert(op, &[wide], TensorType::new(DType::I32, rows)), index }
}

impl Affine {
    fn expanded(&self, r: &mut Rewriter<'_>, dtype: DType) -> ValueId {
        let shape = r.graph.tensor(self.steps).shape.clone();
        let mut steps = convert(r, ScalarOp::Cast, self.steps, DType::I32);
        if let Some(zero) = &self.zero {
            let zero = zero.spread(r, &shape, DType::I32);
            steps = map(r, ScalarOp::Sub, &[steps, zero]);
        }
        let scale = self.scale.as_ref().map(|scale| scale.spread(r, &shape, DType::F32));
        scaled(r, steps, scale, dtype)
    }

    /// With its parameters for a view that reads it at `at`.
    fn through(self, r: &Rewriter<'_>, at: &[Expr]) -> Option<Self> {
        let [zero, scale] = [self.zero, self.scale].map(|parameter| parameter.map(|it| it.at(at)));
        let is_short = zero.iter().chain(&scale).all(|it| index_length(&it.index) <= LONGEST_INDEX / 8);
        (is_short && zero.iter().chain(&scale).all(|it| it.is_in_range(r))).then_some(Self { zero, scale, ..self })
    }
}

impl Parameter {
    /// Follows a broadcast and a widening back.
    fn behind(r: &Rewriter<'_>, value: ValueId) -> Self {
        let mut found = Self { value, index: Expr::coordinates(&r.graph.tensor(value).shape) };
        while let Some(node) = r.definition(found.value)
            && let [input] = node.inputs[..]
            && let (result, source) = (r.graph.tensor(found.value), r.graph.tensor(input))
            && index_length(&found.index) <= LONGEST_INDEX / 8
            && match node.op {
                Op::Map(ScalarOp::Cast) => source.dtype.is_byte() || source.dtype.is_half(),
                _ => matches!(node.op, Op::Reshape | Op::Transpose(_) | Op::Refine | Op::View(_)),
            }
            && result.dtype.bits() >= source.dtype.bits()
            && result.dtype.is_float() == source.dtype.is_float()
            && (result.dtype == source.dtype || result.dtype.bits() == 32)
        {
            found =
                Self { value: input, index: source_coordinates(&node.op, &found.index, &result.shape, &source.shape) };
        }
        found
    }

    fn at(&self, at: &[Expr]) -> Self {
        Self { value: self.value, index: self.index.iter().map(|expr| expr.at(at)).collect() }
    }

    fn uses(&self, axis: usize) -> bool {
        self.index.iter().any(|expr| expr.uses_var(axis))
    }

    /// Padding has parameters too, where its coordinates are those of no element.
    fn is_in_range(&self, r: &Rewriter<'_>) -> bool {
        self.index.iter().zip(&r.graph.tensor(self.value).shape).all(|(at, size)| at.vars() == 0 || at.is_within(size))
    }

    fn is_zero(&self, r: &Rewriter<'_>) -> bool {
        r.definition(self.value).is_some_and(|node| match &node.op {
            Op::Constant(data) => data.sample().is_ok_and(|bytes| bytes.iter().all(|&byte| byte == 0)),
            _ => false,
        })
    }

    fn spread(&self, r: &mut Rewriter<'_>, shape: &[Expr], dtype: DType) -> ValueId {
        let ty = TensorType::new(r.graph.tensor(self.value).dtype, shape);
        let view = r.insert(Op::View(self.index.clone()), &[self.value], ty);
        convert(r, ScalarOp::Cast, view, dtype)
    }

    /// For each element of a product of this shape, that of the row of its left (0) or its right (1) operand.
    fn on_side(&self, r: &mut Rewriter<'_>, side: usize, shape: &[Expr], dtype: DType) -> ValueId {
        let at = Expr::coordinates(shape);
        self.at(&[at[0].clone(), at[1 + side].clone(), 0.into()]).spread(r, shape, dtype)
    }
}

#[derive(Default)]
struct Known(FxHashMap<ValueId, Option<Affine>>);

impl Known {
    fn affine(&mut self, r: &mut Rewriter<'_>, value: ValueId) -> Option<Affine> {
        match self.0.get(&value) {
            Some(None) => return None,
            Some(Some(known)) if r.definition(known.steps).is_some() => return Some(known.clone()),
            _ => {}
        }
        let found = r.definition(value).and_then(|node| self.of_node(r, &node));
        self.0.insert(value, found.clone());
        found
    }

    fn of_node(&mut self, r: &mut Rewriter<'_>, node: &Node) -> Option<Affine> {
        let (result, &input) = (r.graph.tensor(node.outputs[0]).clone(), node.inputs.first()?);
        let source = r.graph.tensor(input).clone();
        match (&node.op, source.dtype, result.dtype) {
            (Op::Map(ScalarOp::Cast), DType::I8 | DType::U8, DType::I32) => {
                Some(Affine { steps: input, zero: None, scale: None })
            }
            (Op::Map(ScalarOp::Cast), DType::I32, DType::F32) | (Op::Map(ScalarOp::Narrow), ..) => {
                self.affine(r, input)
            }
            (Op::Map(ScalarOp::Sub), DType::I32, _) => {
                let plain = self.affine(r, input).filter(|plain| plain.zero.is_none())?;
                let zero = Parameter::behind(r, node.inputs[1]);
                let fits = r.graph.tensor(zero.value).dtype == r.graph.tensor(plain.steps).dtype;
                fits.then_some(Affine { zero: Some(zero), ..plain })
            }
            (Op::Map(ScalarOp::Mul), DType::F32, _) => {
                let plain = self.affine(r, input).filter(|plain| plain.scale.is_none())?;
                Some(Affine { scale: Some(Parameter::behind(r, node.inputs[1])), ..plain })
            }
            (Op::Join(pieces), ..) => {
                let ([inside, _], Some(0.0)) = (&pieces[..], r.number(*node.inputs.last()?)) else { return None };
                let affine = self.affine(r, input)?.through(r, &inside.index)?;
                let dtype = r.graph.tensor(affine.steps).dtype;
                // The padding is the zero point.
                let Parameter { value: fill, index } = match &affine.zero {
                    Some(zero) => zero.clone(),
                    None => Parameter { value: r.filled(dtype, 0.into(), &[]), index: Vec::new() },
                };
                let op = Op::Join(vec![inside.clone(), Piece { condition: 1.into(), index }]);
                Some(Affine { steps: r.insert(op, &[affine.steps, fill], TensorType { dtype, ..result }), ..affine })
            }
            (op, ..) if is_view(op) => {
                let affine = self.affine(r, input)?;
                let at = source_coordinates(op, &Expr::coordinates(&result.shape), &result.shape, &source.shape);
                let (affine, dtype) = (affine.clone().through(r, &at)?, r.graph.tensor(affine.steps).dtype);
                Some(Affine { steps: r.insert(op.clone(), &[affine.steps], TensorType { dtype, ..result }), ..affine })
            }
            _ => None,
        }
    }
}
