//! Transposed convolution.
//!
//! Outputs that are a stride apart use the same taps. So each phase of the stride is an ordinary convolution of the
//! input with its own share of the kernel, and no zeros are inserted between the input's elements.

use hip_ep_ir::Expr;

use super::convolution::correlate;
use super::window::{self, Slide, per_axis};
use super::{Family, Lowered, one};
use crate::lower::{Onnx, Result, Tensor, ensure};

pub const OPERATORS: Family = &[("ConvTranspose", transposed_convolution)];

/// How one spatial axis grows.
struct Spread {
    stride: i64,
    dilation: i64,
    /// The phase of the first output.
    first: Expr,
    size: Expr,
    /// The convolution that computes all its phases.
    slide: Slide,
}

impl Spread {
    /// The element of the kernel that a phase uses for a tap of the slide, or one out of range.
    fn element(&self, phase: &Expr, tap: &Expr) -> Expr {
        let distance = phase + (&self.slide.kernel - 1 - tap) * (self.stride * self.slide.dilation);
        distance.modulo(self.dilation).equals(0).select(distance.div_floor(self.dilation), -1)
    }
}

fn spreads(n: &Onnx<'_, '_>, sizes: &[Expr], kernel: &[Expr]) -> Result<Vec<Spread>> {
    let rank = sizes.len();
    let (strides, dilations) = (per_axis(n, "strides", rank, 1)?, per_axis(n, "dilations", rank, 1)?);
    let (pads, extra) = (per_axis(n, "pads", 2 * rank, 0)?, per_axis(n, "output_padding", rank, 0)?);
    let auto_pad = n.choice("auto_pad", &["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"])?;
    let asked = n.ints("output_shape")?.filter(|asked| !asked.is_empty());
    ensure!(
        asked.as_ref().is_none_or(|asked| [rank, rank + 2].contains(&asked.len())),
        "output_shape has the wrong length"
    );
    let spread = |axis: usize| {
        let (stride, dilation) = (strides[axis], dilations[axis]);
        let reach = (&kernel[axis] - 1) * dilation + 1;
        let full = (&sizes[axis] - 1) * stride + &reach + extra[axis];
        let cropped_to = |size: Expr| {
            let excess = (&full - &size).maximum(0);
            (if auto_pad == "SAME_UPPER" { excess.div_floor(2) } else { excess.div_ceil(2) }, size)
        };
        let (before, size) = match (&asked, auto_pad) {
            (Some(asked), _) => cropped_to(asked[asked.len() - rank + axis].into()),
            (_, "SAME_UPPER" | "SAME_LOWER") => cropped_to((&sizes[axis] * stride).minimum(&full)),
            (_, "VALID") => (0.into(), full.clone()),
            _ => (pads[axis].into(), &full - pads[axis] - pads[rank + axis]),
        };
        let (size, first) = (n.b.dimension(size), before.modulo(stride));
        let (taps, step) = if stride == 1 { (kernel[axis].clone(), dilation) } else { (reach.div_ceil(stride), 1) };
        let slide = Slide {
            before: (&taps - 1) * step - before.div_floor(stride),
            after: 0.into(),
            kernel: taps,
            stride: 1,
            dilation: step,
            count: n.b.dimension((&size + &first).div_ceil(stride)),
        };
        Spread { stride, dilation, first, size, slide }
    };
    Ok((0..rank).map(spread).collect())
}

fn transposed_convolution<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (x, groups) = (n.input(0)?, n.int("group", 1)?);
    ensure!(groups >= 1, "it has {groups} groups");
    let weights = window::weights(n, x, n.input(1)?)?;
    let (rank, channels, filters) = (x.rank() - 2, weights.dim(0).div_floor(groups), weights.dim(1));
    n.b.check(weights.dim(0).modulo(groups).equals(0), "{} channels do not divide into its groups", &[&weights.dim(0)]);
    let x = x.expect_shape(&[&[x.dim(0), &channels * groups], &x.shape()[2..]].concat(), "the input");
    n.b.check(Expr::product(&x.shape()[2..]).at_least(1), "its image is empty", &[]);
    let spreads = spreads(n, &x.shape()[2..], &weights.shape()[2..])?;
    let slides: Vec<Slide> = spreads.iter().map(|spread| spread.slide.clone()).collect();

    // `[group, phases…, filter]` takes the place of the filters.
    let mut phased: Vec<Expr> = vec![groups.into()];
    phased.extend(spreads.iter().map(|spread| spread.stride.into()).chain([filters.clone()]));
    let window: Vec<Expr> = [&channels].into_iter().chain(slides.iter().map(|slide| &slide.kernel)).cloned().collect();
    let shares = weights.view_padded(&[&phased[..], &window].concat(), weights.like(0), |at| {
        let elements =
            spreads.iter().enumerate().map(|(axis, spread)| spread.element(&at[1 + axis], &at[rank + 3 + axis]));
        [&at[0] * &channels + &at[rank + 2], at[rank + 1].clone()].into_iter().chain(elements).collect()
    });
    let shares = shares.reshape(&[&[Expr::product(&phased)], &window[..]].concat());
    let shares = shares.move_axis(1, rank + 1).materialize().move_axis(rank + 1, 1);
    let mut y = correlate(x.move_axis(1, rank + 1), shares, &slides, groups)?;
    if let Some(bias) = n.optional(2) {
        let bias = bias.expect_shape(&[&filters * groups], "the bias");
        y = y + bias.view(&phased, |at| vec![&at[0] * &filters + &at[rank + 1]]).reshape(&[y.dim(rank + 1)]);
    }
    one(interleaved(y.reshape(&[&y.shape()[..=rank], &phased].concat()), &spreads))
}

/// From `[batch, steps…, group, phases…, filter]`, the image with channels first.
fn interleaved<'b>(y: Tensor<'b>, spreads: &[Spread]) -> Tensor<'b> {
    let (rank, last) = (spreads.len(), y.rank() - 1);
    let pairs = (0..rank).flat_map(|axis| [1 + axis, rank + 2 + axis]);
    let ordered = y.transpose(&[0].into_iter().chain(pairs).chain([rank + 1, last]).collect::<Vec<_>>());
    let merged: Vec<Expr> = [y.dim(0)].into_iter().chain(ordered.shape()[1..].chunks(2).map(Expr::product)).collect();
    let cropped = |y: Tensor<'b>, (axis, spread): (usize, &Spread)| y.slice(1 + axis, &spread.first, &spread.size);
    spreads.iter().enumerate().fold(ordered.reshape(&merged), cropped).move_axis(rank + 1, 1)
}
