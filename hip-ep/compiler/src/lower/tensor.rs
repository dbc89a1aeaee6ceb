//! A handle to a value being built, with arithmetic that broadcasts as ONNX does.
//!
//! Methods that cannot fail on a valid model return a tensor whatever happens, and leave a mismatch with the
//! builder, which declines the node for it.

use std::ops::{Add, Div, Mul, Neg, Not, Sub};

use hip_ep_ir::{Combine, DType, Data, Expr, Op, Scalar, ScalarOp, TensorType, ValueId};

use super::host::Known;
use super::{Builder, Decline, Result, Trust, decline};

#[derive(Clone, Copy)]
pub struct Tensor<'b> {
    pub b: &'b Builder,
    pub id: ValueId,
}

/// The other side of an operation: a tensor, or a number or size that takes the first side's element type.
pub trait Operand<'b> {
    fn beside(self, other: Tensor<'b>) -> Tensor<'b>;
}

impl<'b> Operand<'b> for Tensor<'b> {
    fn beside(self, _: Tensor<'b>) -> Tensor<'b> {
        self
    }
}

impl<'b> Operand<'b> for &Expr {
    fn beside(self, other: Tensor<'b>) -> Tensor<'b> {
        other.b.size(other.dtype(), self)
    }
}

impl<'b> Operand<'b> for i64 {
    fn beside(self, other: Tensor<'b>) -> Tensor<'b> {
        other.like(self)
    }
}

impl<'b> Operand<'b> for f64 {
    fn beside(self, other: Tensor<'b>) -> Tensor<'b> {
        other.like(self)
    }
}

impl<'b> Tensor<'b> {
    pub fn ty(self) -> TensorType {
        self.b.with_type(self.id, Clone::clone)
    }

    pub fn dtype(self) -> DType {
        self.b.with_type(self.id, |ty| ty.dtype)
    }

    pub fn shape(self) -> Vec<Expr> {
        self.ty().shape
    }

    pub fn rank(self) -> usize {
        self.b.with_type(self.id, TensorType::rank)
    }

    pub fn dim(self, axis: usize) -> Expr {
        self.b.with_type(self.id, |ty| ty.shape[axis].clone())
    }

    pub fn count(self) -> Expr {
        self.b.with_type(self.id, TensorType::count)
    }

    /// The shape, which must have `N` dimensions.
    pub fn dims<const N: usize>(self) -> Result<[Expr; N]> {
        let invalid = |_| Decline::invalid(format!("it needs {N} dimensions where the model gives {}", self.ty()));
        self.shape().try_into().map_err(invalid)
    }

    /// The elements as expressions, read back during the run if they depend on data.
    pub fn ints(self) -> Result<Vec<Expr>> {
        self.b.ints(self)
    }

    /// What the elements of an integer tensor would be if nothing on their way had wrapped or been rounded, as far
    /// as that is trusted so much, and otherwise what they are. Only tensors that the host knows have any.
    pub fn ideal_ints(self, trust: Trust) -> Option<Vec<Expr>> {
        let ideal = |known: &Known| match &known.ideal {
            Some(ideal) if ideal.trust >= trust => ideal.numerator.clone(),
            _ => known.value.clone(),
        };
        Some(self.b.known(self).filter(|_| !self.dtype().is_float())?.iter().map(ideal).collect())
    }

    /// The only element, as [`Tensor::ints`] gives it.
    pub fn int(self) -> Result<Expr> {
        match &self.ints()?[..] {
            [only] => Ok(only.clone()),
            _ => Err(Decline::invalid(format!("it needs one integer where the model gives {}", self.ty()))),
        }
    }

    /// The elements of a small constant.
    pub fn numbers(self) -> Option<Vec<f64>> {
        self.b.known(self)?.iter().map(|known| Known::as_scalar(known).map(Scalar::to_f64)).collect()
    }

    /// The value of a constant with one element.
    pub fn number(self) -> Option<f64> {
        self.numbers().filter(|numbers| numbers.len() == 1).map(|numbers| numbers[0])
    }

    /// A scalar of this tensor's element type.
    pub fn like(self, value: impl Into<Scalar>) -> Self {
        self.b.scalar(self.dtype(), value)
    }

    fn convert(self, op: ScalarOp, dtype: DType) -> Self {
        if self.dtype() == dtype {
            return self;
        }
        if op != ScalarOp::Bitcast && dtype.is_minifloat() {
            return self.to_minifloat(dtype, true);
        }
        if op != ScalarOp::Bitcast && self.dtype().is_minifloat() {
            return self.codes().decoded_as(self.dtype()).convert(op, dtype);
        }
        if dtype.bits() < 8 {
            self.b.fail_on_type(format!("computing {dtype} values is not supported"));
        }
        self.b.emit(Op::Map(op), &[self], TensorType::new(dtype, self.shape()))
    }

    pub fn cast(self, dtype: DType) -> Self {
        self.convert(ScalarOp::Cast, dtype)
    }

    /// The same bits as another type of the same width.
    pub fn bitcast(self, dtype: DType) -> Self {
        if dtype.bits() != self.dtype().bits() {
            self.b.fail_on_type(format!("{} and {dtype} differ in width", self.dtype()));
        }
        self.convert(ScalarOp::Bitcast, dtype)
    }

    /// In `float32` if it is of a half type. Operators of several steps start so, and end with
    /// [`Tensor::narrowed`], so that a step that reaches memory loses nothing.
    pub fn widened(self) -> Self {
        if self.dtype().is_half() { self.cast(DType::F32) } else { self }
    }

    pub fn narrowed(self, dtype: DType) -> Self {
        let op = if self.dtype() == DType::F32 && dtype.is_half() { ScalarOp::Narrow } else { ScalarOp::Cast };
        self.convert(op, dtype)
    }

    /// These bytes in `shape`, whose last size is a multiple of four, with every four read as a `uint32`.
    pub fn words(self, shape: &[Expr]) -> Result<Self> {
        let (last, mut words) = (shape.len() - 1, shape.to_vec());
        words[last] = shape[last].div_floor(4);
        let count = self.b.same(&self.count(), &Expr::product(shape), "the given and the needed number of bytes");
        self.b.take_error()?;
        if let Some(data) = self.b.data(self).filter(Data::is_dense) {
            return Ok(self.b.constant(TensorType::new(DType::U32, words), data));
        }
        let bytes = self.reshape(&[count]);
        let byte = |at: i64| bytes.view(&words, |word| vec![Expr::offset(word, &words) * 4 + at]).cast(DType::U32);
        Ok((1..4).fold(byte(0), |word, at| word.binary(ScalarOp::Or, byte(at).binary(ScalarOp::ShiftLeft, 8 * at))))
    }

    /// Applies `op` to `operands`, broadcast together.
    fn apply(op: ScalarOp, operands: &[Self]) -> Self {
        let last = operands[operands.len() - 1];
        let (b, dtype) = (last.b, last.dtype());
        let values = &operands[usize::from(op.arity() == 3)..];
        let bitwise = matches!(op, ScalarOp::Not | ScalarOp::And | ScalarOp::Or | ScalarOp::Xor);
        let shift = matches!(op, ScalarOp::ShiftLeft | ScalarOp::ShiftRight);
        if let Some(other) = values.iter().find(|value| value.dtype() != dtype) {
            b.fail_on_type(format!("it mixes {} and {dtype}", other.dtype()));
        } else if op.arity() == 3 && operands[0].dtype() != DType::Bool {
            b.fail_on_type(format!("its condition is {}", operands[0].dtype()));
        } else if dtype.bits() < 8
            || dtype.is_minifloat()
            || if dtype.is_float() { bitwise || shift } else { op.is_float_function() }
        {
            b.fail_on_type(format!("{op} is not defined on {dtype}"));
        }
        Self::mapped(op, operands)
    }

    fn mapped(op: ScalarOp, operands: &[Self]) -> Self {
        let (b, dtype) = (operands[0].b, operands[operands.len() - 1].dtype());
        let shape = b.common_shape(&operands.iter().map(|operand| operand.shape()).collect::<Vec<_>>());
        let operands: Vec<Self> = operands.iter().map(|operand| operand.broadcast_to(&shape)).collect();
        b.emit(Op::Map(op), &operands, TensorType::new(if op.is_comparison() { DType::Bool } else { dtype }, shape))
    }

    /// This in steps of `scale` from `zero`, which is of a type of bytes. The others are `float32`.
    pub fn quantized(self, scale: Self, zero: Self) -> Self {
        Self::mapped(ScalarOp::Quantize, &[self, scale, zero])
    }

    pub fn unary(self, op: ScalarOp) -> Self {
        Self::apply(op, &[self])
    }

    pub fn binary(self, op: ScalarOp, other: impl Operand<'b>) -> Self {
        Self::apply(op, &[self, other.beside(self)])
    }

    /// `then` where this boolean tensor is true, else `otherwise`.
    pub fn select(self, then: Self, otherwise: impl Operand<'b>) -> Self {
        Self::apply(ScalarOp::Select, &[self, then, otherwise.beside(then)])
    }

    /// This with zeros where `kept` is false, as a scatter's target. One that works in place clears nothing.
    pub fn cleared_if_copied(self, kept: Self) -> Self {
        Self::apply(ScalarOp::SelectOrKeep, &[kept, self, self.like(0)])
    }

    pub fn exp(self) -> Self {
        self.unary(ScalarOp::Exp)
    }

    pub fn log(self) -> Self {
        self.unary(ScalarOp::Log)
    }

    pub fn sqrt(self) -> Self {
        self.unary(ScalarOp::Sqrt)
    }

    pub fn abs(self) -> Self {
        self.unary(ScalarOp::Abs)
    }

    pub fn recip(self) -> Self {
        self.like(1) / self
    }

    pub fn sigmoid(self) -> Self {
        ((-self).exp() + 1.0).recip()
    }

    pub fn max(self, other: impl Operand<'b>) -> Self {
        self.binary(ScalarOp::Max, other)
    }

    pub fn min(self, other: impl Operand<'b>) -> Self {
        self.binary(ScalarOp::Min, other)
    }

    pub fn clamp(self, low: impl Operand<'b>, high: impl Operand<'b>) -> Self {
        self.max(low).min(high)
    }

    pub fn floor(self) -> Self {
        self.unary(ScalarOp::Floor)
    }

    pub fn round(self) -> Self {
        self.unary(ScalarOp::Round)
    }

    pub fn and(self, other: impl Operand<'b>) -> Self {
        self.binary(ScalarOp::And, other)
    }

    pub fn or(self, other: impl Operand<'b>) -> Self {
        self.binary(ScalarOp::Or, other)
    }

    pub fn at_least(self, other: impl Operand<'b>) -> Self {
        other.beside(self).binary(ScalarOp::LessOrEqual, self)
    }

    pub fn equal(self, other: impl Operand<'b>) -> Self {
        self.binary(ScalarOp::Equal, other)
    }

    pub fn less(self, other: impl Operand<'b>) -> Self {
        self.binary(ScalarOp::Less, other)
    }

    pub fn greater(self, other: impl Operand<'b>) -> Self {
        other.beside(self).less(self)
    }

    /// Folds the last `count` axes away.
    pub fn reduce_last(self, combine: Combine, count: usize) -> Self {
        let shape = self.shape();
        let (kept, reduced) = shape.split_at(shape.len() - count);
        match Expr::product(reduced).as_const() {
            Some(0) => self.like(combine.identity(self.dtype())).broadcast_to(kept),
            Some(1) => self.reshape(kept),
            _ => self.b.emit(Op::Reduce { combine, axes: count }, &[self], TensorType::new(self.dtype(), kept)),
        }
    }

    /// Folds along `axes`, which remain with size 1.
    pub fn reduce(self, combine: Combine, axes: &[usize]) -> Self {
        let (reduced, kept): (Vec<usize>, Vec<usize>) = (0..self.rank()).partition(|axis| axes.contains(axis));
        let size = |axis| if axes.contains(&axis) { 1.into() } else { self.dim(axis) };
        let shape: Vec<Expr> = (0..self.rank()).map(size).collect();
        self.transpose(&[&kept[..], &reduced[..]].concat()).reduce_last(combine, reduced.len()).reshape(&shape)
    }

    /// The mean along `axes`, which remain with size 1.
    pub fn mean(self, axes: &[usize]) -> Self {
        let count = Expr::product(&axes.iter().map(|&axis| self.dim(axis)).collect::<Vec<_>>());
        self.reduce(Combine::Sum, axes) / self.b.size(self.dtype(), &count)
    }

    /// Applies a primitive on matrices along the last axis.
    pub(super) fn along_rows(self, op: Op, dtype: DType) -> Self {
        let shape = self.shape();
        let matrix = [Expr::product(&shape[..shape.len() - 1]), self.dim(shape.len() - 1)];
        self.b.emit(op, &[self.reshape(&matrix)], TensorType::new(dtype, matrix)).reshape(&shape)
    }

    /// Each element folded with all before it along the last axis.
    pub fn scan_last(self, combine: Combine) -> Self {
        self.along_rows(Op::Scan(combine), self.dtype())
    }

    /// `Σ self[g, m, k] · other[g, n, k]`. Half floats and narrow integers accumulate in 32 bits.
    pub fn contract(self, other: Self) -> Result<Self> {
        let ([g, m, k], [other_g, n, other_k]) = (self.dims()?, other.dims()?);
        let dtype = self.dtype();
        if dtype != other.dtype() || dtype == DType::Bool || dtype.is_minifloat() {
            decline!("it multiplies {dtype} by {}", other.dtype());
        }
        let (g, k) = (self.b.same(&g, &other_g, "batch sizes"), self.b.same(&k, &other_k, "inner dimensions"));
        let shape = [g.clone(), m.clone(), n.clone()];
        if k.is(0) {
            return Ok(self.like(0).broadcast_to(&shape));
        }
        let wide = if dtype.is_integer() && dtype.bits() < 32 { DType::I32 } else { dtype };
        let operands = [self.refine(&[g.clone(), m, k.clone()]).cast(wide), other.refine(&[g, n, k]).cast(wide)];
        Ok(self.b.emit(Op::Contract, &operands, TensorType::new(wide, shape)).cast(dtype))
    }
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident),*) => {$(
        impl<'b, T: Operand<'b>> $trait<T> for Tensor<'b> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(ScalarOp::$trait, other)
            }
        }
    )*};
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Tensor<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(ScalarOp::Neg)
    }
}

impl Not for Tensor<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.unary(ScalarOp::Not)
    }
}
