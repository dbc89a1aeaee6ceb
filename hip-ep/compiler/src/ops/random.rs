//! Random operators. Each element hashes its offset with a number that the host draws for every run.

use std::f64::consts::TAU;

use hip_ep_ir::{Combine, DType, Expr, ScalarOp};

use super::{Family, Lowered, one};
use crate::lower::{Onnx, Result, Tensor, decline, ensure};

pub const OPERATORS: Family = &[
    ("Bernoulli", bernoulli),
    ("Dropout", dropout),
    ("Multinomial", multinomial),
    ("RandomNormal", |n| normal(n, stated(n)?)),
    ("RandomNormalLike", |n| normal(n, like_input(n)?)),
    ("RandomUniform", |n| uniform(n, stated(n)?)),
    ("RandomUniformLike", |n| uniform(n, like_input(n)?)),
];

/// The element type and the shape of a result.
type Form = (DType, Vec<Expr>);

fn stated(n: &Onnx<'_, '_>) -> Result<Form> {
    let Some(shape) = n.ints("shape")?.filter(|shape| shape.len() <= 32) else { decline!("it needs a shape") };
    Ok((n.dtype("dtype")?.unwrap_or(DType::F32), shape.into_iter().map(|size| n.b.dimension(size.into())).collect()))
}

fn like_input(n: &Onnx<'_, '_>) -> Result<Form> {
    let x = n.input(0)?;
    Ok((n.dtype("dtype")?.unwrap_or(x.dtype()), x.shape()))
}

/// The type in which to compute random numbers of `dtype`.
fn precision(dtype: DType) -> DType {
    if dtype == DType::F64 { dtype } else { DType::F32 }
}

/// Numbers from 0 up to 1, with as many random bits as `dtype` holds, by the SplitMix64 generator.
fn fractions<'b>(n: &Onnx<'_, 'b>, dtype: DType, shape: &[Expr]) -> Result<Tensor<'b>> {
    let start = n.b.draw(n.optional_float("seed")?.map(|seed| seed.to_bits() as i64)).cast(DType::U64);
    let offsets = n.b.iota(DType::I64, shape, |at| Expr::offset(at, shape)).cast(DType::U64);
    let folded = |x: Tensor<'b>, shift: i64| x.binary(ScalarOp::Xor, x.binary(ScalarOp::ShiftRight, shift));
    let x = offsets * 0x9e37_79b9_7f4a_7c15_u64 as i64 + start;
    let x = folded(x, 30) * 0xbf58_476d_1ce4_e5b9_u64 as i64;
    let x = folded(folded(x, 27) * 0x94d0_49bb_1331_11eb_u64 as i64, 31);
    let (bits, integer) = match dtype {
        DType::F64 => (53, DType::U64),
        DType::F16 => (11, DType::U32),
        DType::BF16 => (8, DType::U32),
        _ => (24, DType::U32),
    };
    Ok(x.binary(ScalarOp::ShiftRight, 64 - bits).cast(integer).cast(precision(dtype)) * 0.5f64.powi(bits as i32))
}

fn uniform<'b>(n: &Onnx<'_, 'b>, (dtype, shape): Form) -> Lowered<'b> {
    ensure!(dtype.is_float(), "its result is {dtype}");
    let (low, high) = (n.float("low", 0.0)?, n.float("high", 1.0)?);
    one((fractions(n, dtype, &shape)? * (high - low) + low).cast(dtype))
}

/// By the Box-Muller transform.
fn normal<'b>(n: &Onnx<'_, 'b>, (dtype, shape): Form) -> Lowered<'b> {
    ensure!(dtype.is_float(), "its result is {dtype}");
    let pairs = fractions(n, precision(dtype), &[&[2.into()], &shape[..]].concat())?;
    let standard = ((-pairs.pick(0, 0) + 1).log() * -2).sqrt() * (pairs.pick(0, 1) * TAU).unary(ScalarOp::Cos);
    one((standard * n.float("scale", 1.0)? + n.float("mean", 0.0)?).cast(dtype))
}

fn bernoulli<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (chances, (dtype, shape)) = (n.input(0)?.widened(), like_input(n)?);
    one(fractions(n, chances.dtype(), &shape)?.less(chances).cast(dtype))
}

/// A sample's class is the number of running totals that its draw is not below.
fn multinomial<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let logits = n.input(0)?.widened();
    let ([batch, classes], samples) = (logits.dims()?, n.b.dimension(n.int("sample_size", 1)?.into()));
    n.b.check(classes.at_least(1), "it has no classes", &[]);
    let totals = (logits - logits.reduce(Combine::Max, &[1])).exp().scan_last(Combine::Sum);
    let draws = fractions(n, totals.dtype(), &[batch, samples])? * totals.slice(1, &classes - 1, 1);
    let passed = draws.unsqueeze(2).at_least(totals.slice(1, 0, classes - 1).unsqueeze(1));
    one(passed.cast(DType::I32).reduce_last(Combine::Sum, 1).cast(n.dtype("dtype")?.unwrap_or(DType::I32)))
}

fn dropout<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let x = n.input(0)?;
    let default = n.b.scalar(DType::F32, n.float("ratio", 0.5)?);
    let ratio = n.scalar(1).map_or(default, |ratio| ratio.cast(DType::F32));
    let Some(training) = n.scalar(2).filter(|training| training.number() != Some(0.0)) else {
        // Nothing is drawn outside training.
        n.ignore("seed");
        return Ok(vec![x, n.b.scalar(if n.since(10) { DType::Bool } else { x.dtype() }, 1).broadcast_to(&x.shape())]);
    };
    let ratio = training.select(ratio, 0);
    let (kept, wide) = (fractions(n, DType::F32, &x.shape())?.at_least(ratio), x.widened());
    Ok(vec![kept.select(wide / (-ratio + 1).cast(wide.dtype()), 0).narrowed(x.dtype()), kept])
}
