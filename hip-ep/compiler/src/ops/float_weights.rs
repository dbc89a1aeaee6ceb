//! Products with weights that are stored as 8-bit or 4-bit floats. The weights stay so, and are decoded as they are read.

use hip_ep_ir::{DType, Expr, ScalarOp};

use super::block_quantized::{Weights, unpack};
use super::matmul::{matmul, matrix_product};
use super::{Family, Lowered, activation, one};
use crate::lower::{Onnx, Result, Tensor, decline, ensure};

pub const OPERATORS: Family = &[
    ("com.microsoft::GemmFloat8", gemm_float8),
    ("com.microsoft::MatMulBlockQuantizedFp4Weight", fp4_product),
    ("com.microsoft::MatMulBlockQuantizedFp8Weight", fp8_product),
    ("com.microsoft::MatMulBnb4", bnb4_product),
];

/// The magnitudes of bitsandbytes' FP4, in twelfths. The highest bit is the sign.
const FP4: [f64; 8] = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];
/// The values of NF4: quantiles of the normal distribution.
#[rustfmt::skip]
const NF4: [f64; 16] = [
    -1.0, -0.696_192_801, -0.525_073_051, -0.394_917_488, -0.284_441_382, -0.184_773_430, -0.091_050_036, 0.0,
    0.079_580_300, 0.160_930_201, 0.246_112_302, 0.337_915_242, 0.440_709_829, 0.562_617_004, 0.722_956_836, 1.0,
];

fn block_size(n: &Onnx<'_, '_>, default: i64) -> Result<i64> {
    let block = n.int("block_size", default)?;
    ensure!((1..1 << 30).contains(&block), "its block size is {block}");
    Ok(block)
}

fn bnb4_product<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (a, bytes, block) = (n.input(0)?, n.input(1)?, block_size(n, 0)?);
    let (columns, depth) = (n.required_int("N")?, n.required_int("K")?);
    ensure!([columns, depth].iter().all(|size| (1..1 << 24).contains(size)), "K or N is out of range");
    ensure!(bytes.dtype() == DType::U8, "its weights are {}", bytes.dtype());
    // It only keeps the weights for a backward pass.
    n.ignore("training_mode");
    let values: Vec<f64> = match n.required_int("quant_type")? {
        0 => [1.0, -1.0].into_iter().flat_map(|sign| FP4.map(|twelfths| sign * twelfths / 12.0)).collect(),
        1 => NF4.into(),
        other => decline!("quant_type {other} is not supported"),
    };

    // Bytes and blocks run on from row to row, and the first weight of a byte is in its high half.
    let shape = [columns.into(), depth.into()];
    let every = |x: Tensor<'b>, run: i64, what| {
        let x = x.expect_shape(&[Expr::product(&shape).div_ceil(run)], what);
        x.view(&shape, |at| vec![Expr::offset(at, &shape).div_floor(run)])
    };
    let shift = n.b.iota(DType::I32, &shape, |at| (Expr::offset(at, &shape) + 1).modulo(2) * 4);
    let codes = every(bytes, 2, "the weights").cast(DType::I32).binary(ScalarOp::ShiftRight, shift).and(15);
    let weights = codes.look_up(&values) * every(n.input(2)?, block, "the scales").cast(DType::F32);
    let weights = weights.narrowed(a.dtype());
    one(matmul(a, if n.flag("transB", true)? { weights.transpose(&[1, 0]) } else { weights })?)
}

/// `a` times the transpose of `weights[n, k]`, which have a scale for each `block` of a row.
fn block_product<'b>(a: Tensor<'b>, weights: Tensor<'b>, scales: Tensor<'b>, block: i64) -> Result<Tensor<'b>> {
    let [columns, depth] = weights.dims()?;
    let scales = scales.expect_shape(&[columns, depth.div_ceil(block)], "the scales");
    let scales = scales.view(&weights.shape(), |at| vec![at[0].clone(), at[1].div_floor(block)]);
    matmul(a, (weights.cast(DType::F32) * scales.cast(DType::F32)).narrowed(a.dtype()).transpose(&[1, 0]))
}

fn plus<'b>(product: Tensor<'b>, bias: Option<Tensor<'b>>) -> Lowered<'b> {
    one(bias.map_or(product, |bias| product + bias.broadcast_to(&product.shape())))
}

fn fp8_product<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let mut a = n.input(0)?;
    if let Some(scale) = n.scalar(3) {
        a = ((a.cast(DType::F32) / scale).to_minifloat(DType::F8E4M3, true).cast(DType::F32) * scale)
            .narrowed(a.dtype());
    }
    plus(block_product(a, n.input(1)?, n.input(2)?, block_size(n, 128)?)?, n.optional(4))
}

fn fp4_product<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (bytes, scales) = (n.input(1)?, n.input(2)?);
    ensure!(bytes.dtype() == DType::U8 && scales.dtype().bits() == 8, "its weights or scales have the wrong type");
    // The activations' scale serves only hardware that quantises them too.
    n.optional(4);
    let (a, block, [columns, pairs]) = (n.input(0)?, block_size(n, 16)?, bytes.dims()?);
    let scales = scales.bitcast(DType::F8E4M3).cast(DType::F32) * n.required_scalar(3)?;
    let product = match (columns.as_const(), pairs.as_const()) {
        (Some(columns @ 1..), Some(pairs @ 1..)) if block == 16 && pairs % 8 == 0 => {
            Weights::of_floats(bytes, scales.cast(a.dtype()), [1, columns, pairs / 8], block)?.project(a, 2 * pairs)?
        }
        _ => block_product(a, unpack(bytes, 4, &(pairs * 2)).decoded_as(DType::F4E2M1), scales, block)?,
    };
    plus(product, n.optional(5))
}

fn gemm_float8<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (a, b, dtype) = (n.input(0)?, n.input(1)?, n.dtype("dtype")?.unwrap_or(DType::F32));
    let mut y = matrix_product(n, a.cast(DType::F32), b.cast(DType::F32))? * n.float("alpha", 1.0)?;
    y = [3, 4].into_iter().filter_map(|position| n.scalar(position)).fold(y, |y, scale| y * scale);
    let beta = n.float("beta", 0.0)?;
    if let Some(c) = n.optional(2).filter(|_| beta != 0.0) {
        y = y + c.broadcast_to(&y.shape()).cast(DType::F32) * beta;
    }
    y = match n.choice("activation", &["NONE", "RELU", "GELU"])? {
        "RELU" => y.max(0),
        "GELU" => activation::tanh_gelu(y),
        _ => y,
    };
    // As in cuBLASLt, only a result of 8 bits is scaled.
    one(n.scalar(5).filter(|_| dtype.is_minifloat()).map_or(y, |scale| y * scale).narrowed(dtype))
}
