//! Convolution, as a contraction over a view of the input's windows.

use hip_ep_ir::{Combine, Expr, Op, TensorType, Window};

use super::window::{self, Slide, channels_first, channels_last};
use super::{Family, Lowered, activation, one};
use crate::lower::{Onnx, Result, Tensor, ensure};

/// Groups with no more channels than this would leave most of a matrix block empty.
const MOST_THIN_CHANNELS: i64 = 4;

pub const OPERATORS: Family = &[
    ("Conv", |n| one(channels_first(biased(n, n.input(0)?, n.input(1)?)?)?)),
    ("com.microsoft::FusedConv", fused_conv),
    ("com.microsoft::NhwcConv", |n| one(biased(n, channels_first(n.input(0)?)?, channels_first(n.input(1)?)?)?)),
];

/// The convolution with the node's bias. It has its channels last.
fn biased<'b>(n: &Onnx<'_, 'b>, x: Tensor<'b>, weights: Tensor<'b>) -> Result<Tensor<'b>> {
    let y = convolve(n, x, weights)?;
    Ok(n.optional(2).map_or(y, |bias| y + bias.expect_shape(&[y.dim(y.rank() - 1)], "the bias")))
}

fn fused_conv<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let mut y = biased(n, n.input(0)?, n.input(1)?)?;
    if let Some(residual) = n.optional(3) {
        y = y + channels_last(residual)?.expect_shape(&y.shape(), "the added input");
    }
    let parameters = n.floats("activation_params")?.unwrap_or_default();
    one(channels_first(activation::named(n.string("activation", "")?, &parameters, y.widened())?.narrowed(y.dtype()))?)
}

/// Convolves `x` with `weights` as the node's attributes say. The result has its channels last.
pub fn convolve<'b>(n: &Onnx<'_, 'b>, x: Tensor<'b>, weights: Tensor<'b>) -> Result<Tensor<'b>> {
    let (weights, groups) = (window::weights(n, x, weights)?, n.int("group", 1)?);
    ensure!(groups >= 1, "it has {groups} groups");
    let shape = weights.shape();
    let slides = window::slides(n, &x.shape()[2..], &shape[2..], window::Rounding::Down)?;
    n.b.check(shape[0].modulo(groups).equals(0), "{} filters do not divide into its groups", &[&shape[0]]);
    let mut input = x.shape();
    input[1] = &shape[1] * groups;
    let x = x.expect_shape(&input, "the input").move_axis(1, input.len() - 1);
    correlate(x, weights, &slides, groups)
}

/// Slides `weights[filter, channel, taps…]` over `x`. It and the result have their channels last.
pub fn correlate<'b>(x: Tensor<'b>, weights: Tensor<'b>, slides: &[Slide], groups: i64) -> Result<Tensor<'b>> {
    let is_thin = weights.dim(1).as_const().is_some_and(|channels| (1..=MOST_THIN_CHANNELS).contains(&channels))
        && weights.dim(0).never_exceeds(&(2 * MOST_THIN_CHANNELS * groups).into())
        && slides.len() <= 2
        && slides.last().is_some_and(|slide| slide.dilation == 1 && slide.kernel.as_const().is_some());
    if groups > 1 && (is_thin || weights.dim(1).is(1)) {
        Ok(depthwise(x, weights, slides, groups))
    } else {
        grouped(x, weights, slides, groups)
    }
}

/// With one channel to a group there is no matrix to multiply: each output sums its own few taps. A few channels count as
/// further taps along the last axis. What the primitive does not take, such as a volume, is a reduction.
fn depthwise<'b>(x: Tensor<'b>, weights: Tensor<'b>, slides: &[Slide], groups: i64) -> Tensor<'b> {
    let (last, filters, each) = (slides.len() + 1, weights.dim(0), weights.dim(1).eval(&[]));
    let mut shape = x.shape();
    (shape[last - 1], shape[last]) = (&shape[last - 1] * each, filters.clone());
    let x = x.materialize().view(&shape, |at| {
        let channel = at[last].div_floor(filters.div_floor(groups)) * each + at[last - 1].modulo(each);
        [&at[..last - 1], &[at[last - 1].div_floor(each), channel]].concat()
    });
    let (mut slides, weights) = (slides.to_vec(), weights.move_axis(1, last));
    if let Some(Slide { kernel, stride, before, after, .. }) = slides.last_mut() {
        (*kernel, *stride, *before, *after) = (&*kernel * each, *stride * each, &*before * each, &*after * each);
    }
    let slides = &slides[..];
    let window: Vec<Expr> = [&filters].into_iter().chain(slides.iter().map(|slide| &slide.kernel)).cloned().collect();
    let taps = weights.reshape(&window).move_axis(0, slides.len()).materialize();
    let is_fixed = window.iter().all(|size| size.as_const().is_some_and(|size| (1..1 << 24).contains(&size)));
    if slides.len() > 2
        || !is_fixed
        || !Op::is_depthwise_type(x.dtype())
        || taps.dtype() != x.dtype()
        || x.count().is(0)
    {
        let products = window::windows(x, slides, x.like(0)).widened() * taps.move_axis(slides.len(), 0).widened();
        return products.reduce_last(Combine::Sum, slides.len()).narrowed(x.dtype());
    }
    // A line is an image of one column.
    let planar = |mut shape: Vec<Expr>| {
        shape.splice(shape.len() - 1..shape.len() - 1, (slides.len() == 1).then(|| 1.into()));
        shape
    };
    let windows = [0, 1].map(|axis| match slides.get(axis) {
        Some(slide) => Window { stride: slide.stride, dilation: slide.dilation, before: slide.before.clone() },
        None => Window { stride: 1, dilation: 1, before: 0.into() },
    });
    let result = window::result_shape(&x.dim(0), slides, &filters);
    let operands = [x, taps].map(|operand| operand.reshape(&planar(operand.shape())));
    x.b.emit(Op::Depthwise(windows), &operands, TensorType::new(x.dtype(), planar(result.clone()))).reshape(&result)
}

fn grouped<'b>(x: Tensor<'b>, weights: Tensor<'b>, slides: &[Slide], groups: i64) -> Result<Tensor<'b>> {
    let (last, filters) = (slides.len() + 1, weights.dim(0));
    let (mut x, mut weights) = (x, weights.move_axis(1, last));
    // Tiles are loaded 16 bytes at a time, so a few channels, such as an image's three, are padded to that.
    let chunk = i64::from(128 / x.b.operand_type(x.dtype()).bits());
    if groups == 1 && x.dim(last).as_const().is_some_and(|channels| channels % chunk != 0) {
        let padded = x.dim(last).div_ceil(chunk) * chunk;
        (x, weights) = (x.zero_extended(last, &padded), weights.zero_extended(last, padded).materialize());
    }
    let result = window::result_shape(&x.dim(0), slides, &filters);
    let (pixels, channels) = (Expr::product(&result[..last]), weights.dim(last));
    let taps = Expr::product(slides.iter().map(|slide| &slide.kernel));
    let (groups, depth) = (Expr::from(groups), &taps * &channels);

    let rows = window::windows(x.materialize(), slides, x.like(0))
        .reshape(&[pixels.clone(), groups.clone(), channels, taps])
        .transpose(&[1, 0, 3, 2])
        .reshape(&[groups.clone(), pixels, depth.clone()]);
    let columns = weights.reshape(&[groups.clone(), filters.div_floor(groups), depth]);
    Ok(rows.contract(columns)?.transpose(&[1, 0, 2]).reshape(&result))
}
