//! The `QLinear` operators that dequantise their inputs, apply a plain operator, and quantise its result.

use hip_ep_ir::{DType, ScalarOp};

use super::activation::leaky_relu;
use super::normalization::softmax;
use super::pooling::average_pool;
use super::quantize::{centered, in_steps, saturated};
use super::window::in_layout;
use super::{Family, Lowered, axes, indexing, one};
use crate::lower::{Onnx, Result, Tensor, ensure, require};

pub const OPERATORS: Family = &[
    ("com.microsoft::QLinearAdd", |n| binary(n, ScalarOp::Add)),
    ("com.microsoft::QLinearAveragePool", |n| pool(n, |x| average_pool(n, x))),
    ("com.microsoft::QLinearConcat", concat),
    ("com.microsoft::QLinearGlobalAveragePool", |n| pool(n, global_average)),
    ("com.microsoft::QLinearLeakyRelu", |n| unary(n, |x| Ok(leaky_relu(x, n.float("alpha", 0.01)?)))),
    ("com.microsoft::QLinearMul", |n| binary(n, ScalarOp::Mul)),
    ("com.microsoft::QLinearReduceMean", |n| unary(n, |x| mean(n, x))),
    ("com.microsoft::QLinearSigmoid", |n| unary(n, |x| Ok(x.sigmoid()))),
    ("com.microsoft::QLinearSoftmax", quantized_softmax),
    ("com.microsoft::QLinearWhere", |n| {
        one(quantized(n, n.input(0)?.select(real(n, 1)?, real(n, 4)?), 7, n.input(1)?.dtype())?)
    }),
];

/// The input at `position`, dequantised by the scale and the zero point that follow it.
fn real<'b>(n: &Onnx<'_, 'b>, position: usize) -> Result<Tensor<'b>> {
    let steps = centered(n.input(position)?, n.scalar(position + 2))?;
    Ok(steps.cast(DType::F32) * n.required_scalar(position + 1)?)
}

/// `y`, quantised by the scale at `position` and the zero point that follows it.
fn quantized<'b>(n: &Onnx<'_, 'b>, y: Tensor<'b>, position: usize, dtype: DType) -> Result<Tensor<'b>> {
    ensure!(dtype.is_integer(), "it quantises to {dtype}");
    Ok(in_steps(y, n.required_scalar(position)?, n.scalar(position + 1), dtype))
}

fn unary<'b>(n: &Onnx<'_, 'b>, function: impl FnOnce(Tensor<'b>) -> Result<Tensor<'b>>) -> Lowered<'b> {
    one(quantized(n, function(real(n, 0)?)?, 3, n.input(0)?.dtype())?)
}

fn binary<'b>(n: &Onnx<'_, 'b>, op: ScalarOp) -> Lowered<'b> {
    one(quantized(n, real(n, 0)?.binary(op, real(n, 3)?), 6, n.input(0)?.dtype())?)
}

fn pool<'b>(n: &Onnx<'_, 'b>, function: impl FnOnce(Tensor<'b>) -> Result<Tensor<'b>>) -> Lowered<'b> {
    unary(n, |x| in_layout(x, n.flag("channels_last", false)?, function))
}

fn global_average(x: Tensor<'_>) -> Result<Tensor<'_>> {
    require!(x.rank() >= 3, "its input {} has no spatial axis", x.ty());
    Ok(x.mean(&(2..x.rank()).collect::<Vec<_>>()))
}

fn mean<'b>(n: &Onnx<'_, 'b>, x: Tensor<'b>) -> Result<Tensor<'b>> {
    let axes = axes::listed(n, x.rank())?.unwrap_or_else(|| (0..x.rank()).collect());
    let kept: Vec<_> = (0..x.rank()).filter(|axis| !axes.contains(axis)).map(|axis| x.dim(axis)).collect();
    Ok(if n.flag("keepdims", true)? { x.mean(&axes) } else { x.mean(&axes).reshape(&kept) })
}

fn concat<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let dtype = n.input(1)?.dtype();
    let part = |position| Ok((position, quantized(n, real(n, position)?, 0, dtype)?));
    let parts = (2..n.input_count().max(3)).step_by(3).map(part).collect::<Result<Vec<_>>>()?;
    one(indexing::concat(n, parts)?)
}

fn quantized_softmax<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (x, dtype) = (real(n, 0)?, n.input(0)?.dtype());
    let axes: Vec<usize> = match n.required_int("opset")? {
        13.. => vec![n.axis(-1, x.rank())?],
        _ => (n.axis(1, x.rank())?..x.rank()).collect(),
    };
    // As in the CPU provider, a whole number of steps make up a probability of one.
    one(saturated(softmax(x, &axes) * n.required_scalar(3)?.recip().floor(), n.scalar(4), dtype))
}
