//! Operators that compute each element from the same element of their inputs.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use hip_ep_ir::{DType, ScalarOp};

use super::{Family, Lowered, one};
use crate::lower::{Onnx, Tensor, decline};

pub const OPERATORS: Family = &[
    ("Abs", |n| unary(n, ScalarOp::Abs)),
    ("Add", |n| binary(n, ScalarOp::Add)),
    ("And", |n| binary(n, ScalarOp::And)),
    ("Cast", cast),
    ("Ceil", |n| unary(n, ScalarOp::Ceil)),
    ("Clip", clip),
    ("Cos", |n| unary(n, ScalarOp::Cos)),
    ("Div", |n| binary(n, ScalarOp::Div)),
    ("Equal", |n| one(n.input(0)?.equal(n.input(1)?))),
    ("Erf", |n| unary(n, ScalarOp::Erf)),
    ("Exp", |n| unary(n, ScalarOp::Exp)),
    ("Floor", |n| unary(n, ScalarOp::Floor)),
    ("Gelu", gelu),
    ("Greater", |n| one(n.input(0)?.greater(n.input(1)?))),
    ("GreaterOrEqual", |n| one(n.input(1)?.binary(ScalarOp::LessOrEqual, n.input(0)?))),
    ("Identity", |n| one(n.input(0)?)),
    ("IsNaN", |n| one(n.input(0)?.equal(n.input(0)?).unary(ScalarOp::Not))),
    ("Less", |n| binary(n, ScalarOp::Less)),
    ("LessOrEqual", |n| binary(n, ScalarOp::LessOrEqual)),
    ("Log", |n| unary(n, ScalarOp::Log)),
    ("Max", |n| variadic(n, ScalarOp::Max)),
    ("Min", |n| variadic(n, ScalarOp::Min)),
    ("Mul", |n| binary(n, ScalarOp::Mul)),
    ("Neg", |n| unary(n, ScalarOp::Neg)),
    ("Not", |n| unary(n, ScalarOp::Not)),
    ("Or", |n| binary(n, ScalarOp::Or)),
    ("Pow", pow),
    ("Reciprocal", |n| one(n.input(0)?.recip())),
    ("Relu", |n| one(n.input(0)?.max(0))),
    ("Sigmoid", |n| formula(n, Tensor::sigmoid)),
    ("Sin", |n| unary(n, ScalarOp::Sin)),
    ("Sqrt", |n| unary(n, ScalarOp::Sqrt)),
    ("Sub", |n| binary(n, ScalarOp::Sub)),
    ("Sum", |n| variadic(n, ScalarOp::Add)),
    ("Tanh", |n| unary(n, ScalarOp::Tanh)),
    ("Where", |n| one(n.input(0)?.select(n.input(1)?, n.input(2)?))),
    ("Xor", |n| binary(n, ScalarOp::Xor)),
    ("com.microsoft::BiasGelu", |n| with_bias(n, exact_gelu)),
    ("com.microsoft::FastGelu", |n| with_bias(n, tanh_gelu)),
    ("com.microsoft::Gelu", |n| formula(n, exact_gelu)),
    ("com.microsoft::QuickGelu", |n| {
        n.float("alpha", 1.702).and_then(|alpha| formula(n, |x| x * (x * alpha).sigmoid()))
    }),
];

fn unary<'b>(n: &Onnx<'_, 'b>, op: ScalarOp) -> Lowered<'b> {
    one(n.input(0)?.unary(op))
}

fn binary<'b>(n: &Onnx<'_, 'b>, op: ScalarOp) -> Lowered<'b> {
    one(n.input(0)?.binary(op, n.input(1)?))
}

fn variadic<'b>(n: &Onnx<'_, 'b>, op: ScalarOp) -> Lowered<'b> {
    let inputs = n.inputs()?;
    one(inputs[1..].iter().fold(inputs[0], |result, &next| result.binary(op, next)))
}

/// A function of the first input that takes several steps.
fn formula<'b>(n: &Onnx<'_, 'b>, function: impl FnOnce(Tensor<'b>) -> Tensor<'b>) -> Lowered<'b> {
    let x = n.input(0)?;
    one(function(x.widened()).narrowed(x.dtype()))
}

fn with_bias<'b>(n: &Onnx<'_, 'b>, function: fn(Tensor<'b>) -> Tensor<'b>) -> Lowered<'b> {
    formula(n, |x| function(n.optional(1).map_or(x, |bias| x + bias.widened())))
}

fn cast<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    // Both concern only 8-bit floats, which are declined.
    n.ignore("saturate");
    n.ignore("round_mode");
    let Some(to) = n.dtype("to")? else { decline!("attribute 'to' is missing") };
    one(n.input(0)?.cast(to))
}

fn clip<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let mut x = n.input(0)?;
    for (name, position, op) in [("min", 1, ScalarOp::Max), ("max", 2, ScalarOp::Min)] {
        if let Some(bound) = n.optional_float(name)?.map(|bound| x.like(bound)).or_else(|| n.optional(position)) {
            x = x.binary(op, bound);
        }
    }
    one(x)
}

pub fn exact_gelu(x: Tensor<'_>) -> Tensor<'_> {
    x * 0.5 * ((x * FRAC_1_SQRT_2).unary(ScalarOp::Erf) + 1.0)
}

/// The approximation by `tanh`, written with the sigmoid that it equals.
pub fn tanh_gelu(x: Tensor<'_>) -> Tensor<'_> {
    x * (x * (x * x * 0.044715 + 1.0) * (2.0 * FRAC_2_PI.sqrt())).sigmoid()
}

fn gelu<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    match n.string("approximate", "none")? {
        "none" => formula(n, exact_gelu),
        "tanh" => formula(n, tanh_gelu),
        other => decline!("approximation '{other}' is not supported"),
    }
}

fn pow<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (x, exponent) = (n.input(0)?, n.input(1)?);
    let (dtype, float) = (x.dtype(), x.dtype().is_float());
    one(match exponent.number().filter(|_| exponent.rank() <= x.rank()) {
        Some(1.0) => x,
        Some(2.0) => x * x,
        Some(3.0) => x * x * x,
        Some(-1.0) if float => x.recip(),
        _ if float && exponent.dtype() != DType::F64 => {
            let x = x.widened();
            x.binary(ScalarOp::Pow, exponent.cast(x.dtype())).narrowed(dtype)
        }
        _ if exponent.dtype().is_float() => {
            x.cast(DType::F64).binary(ScalarOp::Pow, exponent.cast(DType::F64)).cast(dtype)
        }
        _ => x.cast(DType::I64).binary(ScalarOp::Pow, exponent.cast(DType::I64)).cast(dtype),
    })
}
