//! Linear quantisation, and products and convolutions of quantised integers.

use hip_ep_ir::{Combine, DType, Expr};

use super::convolution::convolve;
use super::indexing::replaced;
use super::matmul::{matmul, matrix_product};
use super::window::{channels_first, in_layout};
use super::{Family, Lowered, one};
use crate::lower::{Onnx, Result, Tensor, decline, ensure};

pub const OPERATORS: Family = &[
    ("ConvInteger", |n| one(channels_first(integer_convolution(n, n.input(0)?, 2, [1, 3])?)?)),
    ("DequantizeLinear", dequantize),
    ("DynamicQuantizeLinear", |n| Ok(dynamic_quantize(n.input(0)?).into())),
    ("MatMulInteger", |n| one(integer_product(n, [0, 2], [1, 3])?)),
    ("QLinearConv", |n| one(quantized_convolution(n, n.input(0)?)?)),
    ("QLinearMatMul", quantized_product),
    ("QuantizeLinear", quantize),
    ("com.microsoft::DequantizeLinear", dequantize),
    ("com.microsoft::DynamicQuantizeMatMul", dynamic_product),
    ("com.microsoft::MatMulIntegerToFloat", product_to_float),
    ("com.microsoft::QGemm", quantized_gemm),
    ("com.microsoft::QLinearConv", |n| {
        one(in_layout(n.input(0)?, n.flag("channels_last", false)?, |x| quantized_convolution(n, x))?)
    }),
    ("com.microsoft::QuantizeLinear", quantize),
];

/// `x` rounded, moved by the zero point, and clamped to the integers of `dtype`. NaN gives the lowest.
pub fn saturated<'b>(x: Tensor<'b>, zero: Option<Tensor<'b>>, dtype: DType) -> Tensor<'b> {
    let x = if dtype.bits() >= 32 { x.cast(DType::F64) } else { x };
    let moved = zero.map_or(x.round(), |zero| x.round() + zero.cast(x.dtype()));
    let [low, high] = [Combine::Max, Combine::Min].map(|combine| combine.identity(dtype).to_f64());
    moved.greater(low).select(moved.min(high), low).cast(dtype)
}

/// `x / scale`, [`saturated`].
pub fn in_steps<'b>(x: Tensor<'b>, scale: Tensor<'b>, zero: Option<Tensor<'b>>, dtype: DType) -> Tensor<'b> {
    let is_usual = [x, scale].iter().all(|it| it.dtype() == DType::F32) && zero.is_none_or(|it| it.dtype() == dtype);
    match is_usual && dtype.is_byte() {
        true => x.quantized(scale, zero.unwrap_or_else(|| x.b.scalar(dtype, 0))),
        false => saturated(x / scale, zero, dtype),
    }
}

/// A scale or a zero point, given for the whole of `x`, along an axis or in blocks, in a shape that broadcasts.
fn spread<'b>(n: &Onnx<'_, 'b>, x: Tensor<'b>, parameter: Tensor<'b>) -> Result<Tensor<'b>> {
    let (axis, block) = (n.int("axis", 1)?, n.int("block_size", 0)?);
    ensure!(block >= 0, "its block size is {block}");
    if parameter.count().is(1) {
        return Ok(parameter.reshape(&[]));
    }
    if block == 0 && parameter.rank() == 1 && Onnx::wrap_axis(axis, x.rank()).is_err() {
        return Ok(parameter.expect_shape(&[1.into()], "a parameter without a valid axis").reshape(&[]));
    }
    let axis = Onnx::wrap_axis(axis, x.rank())?;
    if block == 0 {
        return Ok(parameter.broadcast_to(&[x.dim(axis)]).along(axis, x.rank()));
    }
    let blocks = parameter.expect_shape(&replaced(&x.shape(), axis, &x.dim(axis).div_ceil(block)), "a parameter");
    Ok(blocks.view(&x.shape(), |at| replaced(at, axis, &at[axis].div_floor(block))))
}

fn quantize<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (x, zero, saturate) = (n.input(0)?, n.optional(2), n.flag("saturate", true)?);
    let dtype = n.dtype("output_dtype")?.or(zero.map(Tensor::dtype)).unwrap_or(DType::U8);
    ensure!(dtype.is_integer() || dtype.is_minifloat(), "it quantises to {dtype}");
    let precision = n.dtype("precision")?.unwrap_or(DType::F32);
    ensure!(precision.is_float(), "it divides in {precision}");
    let scale = spread(n, x, n.input(1)?)?.cast(precision);
    let zero = zero.map(|zero| spread(n, x, zero)).transpose()?;
    if precision == DType::F32 && dtype.is_integer() {
        return one(in_steps(x.cast(precision), scale, zero, dtype));
    }
    let steps = (x.cast(precision).widened() / scale.widened()).cast(precision).widened();
    // The zero point of a float must be zero.
    one(if dtype.is_minifloat() { steps.to_minifloat(dtype, saturate) } else { saturated(steps, zero, dtype) })
}

fn dequantize<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (x, scale) = (n.input(0)?, n.input(1)?);
    let dtype = n.dtype("output_dtype")?.unwrap_or(scale.dtype());
    ensure!(dtype.is_float(), "it dequantises to {dtype}");
    let zero = n.optional(2).map(|zero| spread(n, x, zero)).transpose()?;
    let steps = if x.dtype().is_minifloat() { x } else { centered(x, zero)? };
    one((steps.cast(DType::F32) * spread(n, x, scale)?.cast(DType::F32)).narrowed(dtype))
}

/// `x` as `uint8`, with the scale and the zero point that span its range.
pub fn dynamic_quantize(x: Tensor<'_>) -> [Tensor<'_>; 3] {
    let (low, high) = (x.reduce_last(Combine::Min, x.rank()).min(0), x.reduce_last(Combine::Max, x.rank()).max(0));
    let scale = high.equal(low).select(x.like(1), (high - low) / 255);
    let zero = saturated(-low / scale, None, DType::U8);
    [in_steps(x, scale, Some(zero), DType::U8), scale, zero]
}

/// The `int32` distance of `x` from its zero point.
pub fn centered<'b>(x: Tensor<'b>, zero: Option<Tensor<'b>>) -> Result<Tensor<'b>> {
    ensure!(x.dtype().is_integer(), "its quantised input is {}", x.dtype());
    let wide = x.cast(DType::I32);
    Ok(zero.map_or(wide, |zero| wide - zero.broadcast_to(&x.shape()).cast(DType::I32)))
}

/// A parameter of a product's left side, of which a vector has an entry for each row.
fn by_row(parameter: Tensor<'_>) -> Tensor<'_> {
    if parameter.rank() == 1 && !parameter.count().is(1) { parameter.unsqueeze(1) } else { by_column(parameter) }
}

fn by_column(parameter: Tensor<'_>) -> Tensor<'_> {
    if parameter.count().is(1) { parameter.reshape(&[]) } else { parameter }
}

/// Each side is the position of an input and of its zero point.
fn integer_product<'b>(n: &Onnx<'_, 'b>, left: [usize; 2], right: [usize; 2]) -> Result<Tensor<'b>> {
    let a = centered(n.input(left[0])?, n.optional(left[1]).map(by_row))?;
    matmul(a, centered(n.input(right[0])?, n.optional(right[1]).map(by_column))?)
}

fn quantized_product<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let scale = |position| -> Result<Tensor<'b>> { Ok(n.input(position)?.cast(DType::F32)) };
    let (sums, zero) = (integer_product(n, [0, 2], [3, 5])?, by_row(n.input(7)?));
    let factor = by_row(scale(1)?) * by_column(scale(4)?) / by_row(scale(6)?);
    one(saturated(sums.cast(DType::F32) * factor.broadcast_to(&sums.shape()), Some(zero), zero.dtype()))
}

/// One side of a product of integers.
#[derive(Clone, Copy)]
pub struct Quantized<'b> {
    pub steps: Tensor<'b>,
    pub scale: Tensor<'b>,
    pub zero: Option<Tensor<'b>>,
}

impl<'b> Quantized<'b> {
    pub fn read(n: &Onnx<'_, 'b>, [steps, scale, zero]: [usize; 3]) -> Result<Self> {
        Ok(Self { steps: n.input(steps)?, scale: n.input(scale)?, zero: n.optional(zero) })
    }

    pub fn dynamic(x: Tensor<'b>) -> Self {
        let [steps, scale, zero] = dynamic_quantize(x.widened());
        Self { steps, scale, zero: Some(zero) }
    }

    /// The product in `float32`. Parameters may vary by the left side's rows and by the right side's columns.
    pub fn times(self, right: Self) -> Result<Tensor<'b>> {
        let left = centered(self.steps, self.zero.map(by_row))?;
        let sums = matmul(left, centered(right.steps, right.zero.map(by_column))?)?;
        let factor = by_row(self.scale).cast(DType::F32) * by_column(right.scale).cast(DType::F32);
        Ok(sums.cast(DType::F32) * factor.broadcast_to(&sums.shape()))
    }
}

fn plus<'b>(product: Tensor<'b>, bias: Option<Tensor<'b>>) -> Tensor<'b> {
    bias.map_or(product, |bias| product + bias.broadcast_to(&product.shape()).cast(DType::F32))
}

fn dynamic_product<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let a = n.input(0)?;
    one(plus(Quantized::dynamic(a).times(Quantized::read(n, [1, 2, 3])?)?, n.optional(4)).narrowed(a.dtype()))
}

fn product_to_float<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (a, b) = (Quantized::read(n, [0, 2, 4])?, Quantized::read(n, [1, 3, 5])?);
    // Both scales broadcast to the result: the optimiser cannot tell them apart, and may give that of the columns first.
    let scale = by_column(a.scale).widened() * by_column(b.scale).widened();
    let product = Quantized { scale: scale.like(1), ..a }.times(Quantized { scale, ..b })?;
    one(plus(product, n.optional(6)).narrowed(a.scale.dtype()))
}

fn quantized_gemm<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let columns = usize::from(!n.flag("transB", false)?);
    let b = centered(n.input(3)?, n.optional(5).map(|zero| zero.along(columns, 2)))?;
    let sums = matrix_product(n, centered(n.input(0)?, n.scalar(2))?, b)?;
    let sums = n.optional(6).map_or(sums, |bias| sums + bias.broadcast_to(&sums.shape()));
    let factor = n.required_scalar(1)? * n.float("alpha", 1.0)? * by_column(n.input(4)?);
    let scaled = |factor: Tensor<'b>| sums.cast(DType::F32) * factor.broadcast_to(&sums.shape());
    one(match (n.scalar(7), n.scalar(8)) {
        (Some(scale), Some(zero)) => saturated(scaled(factor / scale), Some(zero), zero.dtype()),
        (None, None) => scaled(factor),
        _ => decline!("its result needs both a scale and a zero point, or neither"),
    })
}

/// `zero` is the position of the zero point of `x`. The result has its channels last.
fn integer_convolution<'b>(n: &Onnx<'_, 'b>, x: Tensor<'b>, zero: usize, filters: [usize; 2]) -> Result<Tensor<'b>> {
    let weights = n.input(filters[0])?;
    ensure!(weights.rank() > 0, "its weights are a scalar");
    let weights = centered(weights, n.optional(filters[1]).map(|zero| zero.along(0, weights.rank())))?;
    convolve(n, centered(x, n.scalar(zero))?, weights)
}

fn quantized_convolution<'b>(n: &Onnx<'_, 'b>, x: Tensor<'b>) -> Result<Tensor<'b>> {
    let (sums, zero) = (integer_convolution(n, x, 2, [3, 5])?, n.required_scalar(7)?);
    let filters: [Expr; 1] = [sums.dim(sums.rank() - 1)];
    let sums = n.optional(8).map_or(sums, |bias| sums + bias.expect_shape(&filters, "the bias"));
    let factor = n.required_scalar(1)? * n.input(4)?.broadcast_to(&filters) / n.required_scalar(6)?;
    channels_first(saturated(sums.cast(DType::F32) * factor, Some(zero), zero.dtype()))
}
