//! Softmax and the normalisations.

use hip_ep_ir::{Combine, DType};

use super::{Family, Lowered, one};
use crate::lower::{Onnx, Result, Tensor, ensure};

pub const OPERATORS: Family = &[
    ("BatchNormalization", batch_normalization),
    ("LayerNormalization", layer_normalization),
    ("LogSoftmax", |n| along_softmax_axes(n, log_softmax)),
    ("RMSNormalization", rms_normalization),
    ("SimplifiedLayerNormalization", rms_normalization),
    ("Softmax", |n| along_softmax_axes(n, softmax)),
    ("com.microsoft::SkipLayerNormalization", |n| skip_normalization(n, true)),
    ("com.microsoft::SkipSimplifiedLayerNormalization", |n| skip_normalization(n, false)),
];

pub fn softmax<'b>(x: Tensor<'b>, axes: &[usize]) -> Tensor<'b> {
    let powers = (x - x.reduce(Combine::Max, axes)).exp();
    powers * powers.reduce(Combine::Sum, axes).recip()
}

pub fn log_softmax<'b>(x: Tensor<'b>, axes: &[usize]) -> Tensor<'b> {
    let shifted = x - x.reduce(Combine::Max, axes);
    shifted - shifted.exp().reduce(Combine::Sum, axes).log()
}

/// Before opset 13, softmax spans every axis from `axis` on.
fn along_softmax_axes<'b>(n: &Onnx<'_, 'b>, function: fn(Tensor<'b>, &[usize]) -> Tensor<'b>) -> Lowered<'b> {
    let x = n.input(0)?;
    let axes: Vec<usize> =
        if n.since(13) { vec![n.axis(-1, x.rank())?] } else { (n.axis(1, x.rank())?..x.rank()).collect() };
    one(function(x.widened(), &axes).narrowed(x.dtype()))
}

/// `x` with zero mean and unit variance along `axes`, its mean, and the inverse of its standard deviation.
pub fn standardize<'b>(x: Tensor<'b>, axes: &[usize], epsilon: f64) -> [Tensor<'b>; 3] {
    let mean = x.mean(axes);
    let centered = x - mean;
    let inverse_deviation = ((centered * centered).mean(axes) + epsilon).sqrt().recip();
    [centered * inverse_deviation, mean, inverse_deviation]
}

fn layer_normalization<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let x = n.input(0)?;
    let axes: Vec<usize> = (n.axis(-1, x.rank())?..x.rank()).collect();
    let stash = n.dtype("stash_type")?.unwrap_or(DType::F32);
    let [normal, mean, inverse_deviation] = standardize(x.widened(), &axes, n.float("epsilon", 1e-5)?);
    let spread = |parameter: Tensor<'b>| parameter.broadcast_to(&x.shape()).cast(normal.dtype());
    let scaled = normal * spread(n.input(1)?);
    let y = n.optional(2).map_or(scaled, |bias| scaled + spread(bias));
    Ok(vec![y.narrowed(x.dtype()), mean.narrowed(stash), inverse_deviation.narrowed(stash)])
}

/// `x` with a mean square of one along `axes`, and the factor that makes it so.
pub fn root_mean_square<'b>(x: Tensor<'b>, axes: &[usize], epsilon: f64) -> [Tensor<'b>; 2] {
    let factor = ((x * x).mean(axes) + epsilon).sqrt().recip();
    [x * factor, factor]
}

fn rms_normalization<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (x, scale) = (n.input(0)?, n.input(1)?);
    let axes: Vec<usize> = (n.axis(-1, x.rank())?..x.rank()).collect();
    let [normal, factor] = root_mean_square(x.widened(), &axes, n.float("epsilon", 1e-5)?);
    let y = normal * scale.broadcast_to(&x.shape()).cast(normal.dtype());
    Ok(vec![y.narrowed(scale.dtype()), factor.narrowed(n.dtype("stash_type")?.unwrap_or(DType::F32))])
}

/// Normalises the sum of two inputs and a bias, about its mean if `centered`.
fn skip_normalization<'b>(n: &Onnx<'_, 'b>, centered: bool) -> Lowered<'b> {
    let x = n.input(0)?;
    ensure!(x.rank() > 0, "its input is a scalar");
    let plus = |sum: Tensor<'b>, term: Option<Tensor<'b>>| {
        term.map_or(sum, |term| sum + term.broadcast_to(&x.shape()).widened())
    };
    let sum = plus(plus(x.widened(), Some(n.input(1)?)), n.optional(3 + usize::from(centered))).narrowed(x.dtype());
    let (axes, epsilon) = ([x.rank() - 1], n.float("epsilon", 1e-12)?);
    let [normal, mean, factor] = if centered {
        standardize(sum.widened(), &axes, epsilon)
    } else {
        let [normal, factor] = root_mean_square(sum.widened(), &axes, epsilon);
        [normal, factor.like(0).broadcast_to(&factor.shape()), factor]
    };
    let scaled = normal * n.input(2)?.broadcast_to(&x.shape()).widened();
    let y = plus(scaled, n.optional(3).filter(|_| centered));
    Ok(vec![y.narrowed(x.dtype()), mean.cast(DType::F32), factor.cast(DType::F32), sum])
}

fn batch_normalization<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    ensure!(!n.flag("training_mode", false)? && !n.wants(1), "training mode is not supported");
    ensure!(n.flag("spatial", true)?, "statistics per activation are not supported");
    // It matters only to training.
    n.ignore("momentum");
    let x = n.input(0)?;
    ensure!(x.rank() >= 2, "its input {} has no channel axis", x.ty());
    let wide = x.widened();
    let parameter = |position| -> Result<Tensor<'b>> {
        let mut shape = vec![1.into(); x.rank() - 1];
        shape[0] = x.dim(1);
        Ok(n.input(position)?.expect_shape(&shape[..1], "a parameter").cast(wide.dtype()).reshape(&shape))
    };
    let scale = parameter(1)? / (parameter(4)? + n.float("epsilon", 1e-5)?).sqrt();
    one((wide * scale + (parameter(2)? - parameter(3)? * scale)).narrowed(x.dtype()))
}
