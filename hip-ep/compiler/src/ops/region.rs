//! Pooling over regions of interest.
//!
//! Every bin is given as many samples as the largest needs, and masks those that it does not.

use hip_ep_ir::{Combine, DType, Expr, ScalarOp};

use super::sample::{self, Tap};
use super::{Family, Lowered, one, window};
use crate::lower::{Onnx, Result, Tensor, ensure};

pub const OPERATORS: Family = &[("MaxRoiPool", max_region_pool), ("RoiAlign", region_align)];

/// Samples are `[region, channel, bin row, bin column, sample row, sample column]`.
const RANK: usize = 6;

/// The largest of some whole numbers, and at least 1.
fn largest(counts: Tensor<'_>) -> Result<Expr> {
    let largest = counts.cast(DType::I32).reduce_last(Combine::Max, counts.rank()).max(1);
    Ok(counts.b.dimension(largest.int()?))
}

fn index(at: &[Expr], values: &[Expr]) -> Vec<Expr> {
    [&values[..1], &at[1..2], &values[1..]].concat()
}

fn region_align<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (x, regions) = (n.input(0)?, n.input(1)?);
    let ([batch, channels, height, width], [count, _]) = (x.dims()?, regions.dims()?);
    let regions = regions.expect_shape(&[count.clone(), 4.into()], "the regions").widened();
    let images = n.input(2)?.expect_shape(std::slice::from_ref(&count), "the batch indices").along(0, RANK);
    let (bins, ratio) = ([n.int("output_height", 1)?, n.int("output_width", 1)?], n.int("sampling_ratio", 0)?);
    ensure!(bins.iter().all(|&bins| bins > 0) && ratio >= 0, "it has no bins, or a negative sampling ratio");
    let centered = n.choice("coordinate_transformation_mode", &["half_pixel", "output_half_pixel"])? == "half_pixel"
        && n.since(16);
    let corners = regions * n.float("spatial_scale", 1.0)? - if centered { 0.5 } else { 0.0 };
    let averages = n.choice("mode", &["avg", "max"])? == "avg";

    let mut shape = vec![count, channels, bins[0].into(), bins[1].into()];
    let mut axes = vec![vec![Tap { index: (images, batch), weight: None, present: None }]];
    let (mut used, mut samples) = (n.b.scalar(DType::Bool, 1), corners.like(1));
    for (axis, size) in [height, width].iter().enumerate() {
        let [start, end] = [1, 3].map(|column| corners.pick(1, column - axis as i64).along(0, RANK));
        let bin = if centered { end - start } else { (end - start).max(1) } / bins[axis];
        let needed = if ratio > 0 { bin.like(ratio) } else { bin.unary(ScalarOp::Ceil).max(0) };
        shape.push(largest(needed)?);
        let counting = |axis: usize| n.b.counting(bin.dtype(), &shape[axis]).along(axis, RANK);
        let at = start + counting(2 + axis) * bin + (counting(4 + axis) + 0.5) * bin / needed;
        let present = Some(at.at_least(-1).and(!at.greater(size)));
        let tap = |(position, weight)| Tap { present, ..Tap::clamped(position, size, weight) };
        axes.push(sample::linear(at.clamp(0, &(size - 1))).into_iter().map(tap).collect());
        (used, samples) = (used.and(counting(4 + axis).less(needed)), samples * needed);
    }
    // As in ONNX's reference, `max` is over the weighted corners of the samples.
    let combine = if averages { Combine::Sum } else { Combine::Max };
    let values = sample::blend(x, &shape, &axes, combine, index);
    let pooled = used.select(values, values.like(combine.identity(values.dtype()))).reduce(combine, &[4, 5]);
    let pooled = if averages { pooled / samples.max(1) } else { samples.greater(0).select(pooled, 0) };
    one(pooled.reshape(&shape[..4]).narrowed(x.dtype()))
}

fn max_region_pool<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (x, regions) = (n.input(0)?, n.input(1)?);
    let ([batch, channels, height, width], [count, _]) = (x.dims()?, regions.dims()?);
    let regions = regions.expect_shape(&[count.clone(), 5.into()], "the regions").widened();
    let (bins, scaled) = (window::per_axis(n, "pooled_shape", 2, 1)?, regions * n.float("spatial_scale", 1.0)?);
    // Halves round away from zero.
    let corners = scaled.less(0).select(-(-scaled + 0.5).floor(), (scaled + 0.5).floor());

    let mut shape = vec![count, channels, bins[0].into(), bins[1].into()];
    let mut indices = vec![(regions.pick(1, 0).cast(DType::I32).along(0, RANK), batch)];
    let (mut used, mut filled) = (n.b.scalar(DType::Bool, 1), n.b.scalar(DType::Bool, 1));
    for (axis, size) in [height, width].iter().enumerate() {
        let [start, end] = [2, 4].map(|column| corners.pick(1, column - axis as i64).along(0, RANK));
        let bin = (end - start + 1).max(1) / bins[axis];
        let number = n.b.counting(bin.dtype(), &shape[2 + axis]).along(2 + axis, RANK);
        let first = ((number * bin).floor() + start).clamp(0, size);
        let past = (((number + 1) * bin).unary(ScalarOp::Ceil) + start).clamp(0, size);
        shape.push(largest(past - first)?);
        let at = first + n.b.counting(bin.dtype(), &shape[4 + axis]).along(4 + axis, RANK);
        indices.push(Tap::clamped(at, size, None).index);
        (used, filled) = (used.and(at.less(past)), filled.and(first.less(past)));
    }
    let pooled = used.select(x.gather(&shape, &indices, index), f64::NEG_INFINITY).reduce(Combine::Max, &[4, 5]);
    one(filled.select(pooled, 0).reshape(&shape[..4]))
}
