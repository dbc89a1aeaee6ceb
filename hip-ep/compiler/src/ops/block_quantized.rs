//! Operators on weights that are quantised in blocks.

use hip_ep_ir::{DType, Expr, Op, ScalarOp};

use super::indexing::{replaced, take};
use super::matmul::dealt_product;
use super::prepacked::{self, Packing};
use super::{Family, Lowered, one};
use crate::lower::{Onnx, Result, Tensor, decline, ensure};
use crate::overflow::LEAST_RELAXED_LEVEL;

pub const OPERATORS: Family =
    &[("com.microsoft::GatherBlockQuantized", gather_block_quantized), ("com.microsoft::MatMulNBits", matmul_n_bits)];

/// Matrices `[g, n, k]` in the form that [`Op::QuantizedContract`] reads.
#[derive(Clone, Copy)]
pub struct Weights<'b> {
    words: Tensor<'b>,
    scales: Tensor<'b>,
    zeros: Tensor<'b>,
    bits: i64,
    block: i64,
    relaxed: bool,
    floats: bool,
}

/// Weights as a model holds them: row after row, lowest bits first, unless they are packed for CUDA.
#[derive(Clone, Copy)]
pub struct Stored<'b> {
    pub bytes: Tensor<'b>,
    pub packing: Option<Packing>,
}

/// Words with their even weights in the low half and their odd ones in the high half.
fn dealt(mut words: Tensor<'_>, bits: i64) -> Tensor<'_> {
    // This swaps the middle quarters of ever larger groups of bits.
    for (shift, mask) in [(2, 0x0c0c_0c0c), (4, 0x00f0_00f0), (8, 0x0000_ff00)] {
        if shift >= bits {
            let difference = words.binary(ScalarOp::Xor, words.binary(ScalarOp::ShiftRight, shift)).and(mask);
            words = words
                .binary(ScalarOp::Xor, difference)
                .binary(ScalarOp::Xor, difference.binary(ScalarOp::ShiftLeft, shift));
        }
    }
    words
}

/// The first `count` integers of `bits` bits along the last axis of `bytes`, lowest bits first.
pub fn unpack<'b>(bytes: Tensor<'b>, bits: i64, count: &Expr) -> Tensor<'b> {
    let (last, per_byte) = (bytes.rank() - 1, 8 / bits);
    let shape = replaced(&bytes.shape(), last, count);
    let spread = bytes.view(&shape, |at| replaced(at, last, &at[last].div_floor(per_byte)));
    if bits == 8 {
        return spread;
    }
    let shift = bytes.b.iota(DType::I32, std::slice::from_ref(count), |at| at[0].modulo(per_byte) * bits);
    spread.cast(DType::I32).binary(ScalarOp::ShiftRight, shift).binary(ScalarOp::And, (1 << bits) - 1)
}

/// From matrices `[g, k, n / 2]` with two numbers of 4 bits to a byte, their transposes `[g, n, k / 2]`.
pub fn transposed_nibbles(bytes: Tensor<'_>) -> Result<Tensor<'_>> {
    let [g, k, pairs] = bytes.dims()?;
    let (codes, shape) = (unpack(bytes, 4, &(&pairs * 2)), [g, pairs * 2, k.div_floor(2)]);
    let half = |which: i64| codes.view(&shape, |at| vec![at[0].clone(), &at[2] * 2 + which, at[1].clone()]);
    Ok((half(0) + half(1) * 16).cast(DType::U8))
}

/// `x` in a shape that must hold as many elements.
fn arranged<'b>(x: Tensor<'b>, shape: &[Expr], what: &str) -> Tensor<'b> {
    x.b.same(&x.count(), &Expr::product(shape), &format!("the given and the needed number of {what}"));
    x.reshape(shape)
}

impl<'b> Weights<'b> {
    /// `shape` is `[g, n, blocks]`. Zero points are packed like the weights if they are bytes.
    pub fn new(
        stored: Stored<'b>,
        scales: Tensor<'b>,
        zeros: Option<Tensor<'b>>,
        shape: [i64; 3],
        bits: i64,
        block: i64,
    ) -> Result<Self> {
        Self::pack(stored, scales, zeros, shape, shape[2] * block, bits, block)
    }

    /// With one scale to a row. `shape` is `[g, n, k]`.
    pub fn by_row(
        stored: Stored<'b>,
        scales: Tensor<'b>,
        zeros: Option<Tensor<'b>>,
        shape: [i64; 3],
        bits: i64,
    ) -> Result<Self> {
        let block = (shape[2].max(64) as u64).next_power_of_two() as i64;
        Self::pack(stored, scales, zeros, [shape[0], shape[1], 1], shape[2], bits, block)
    }

    /// Of 4-bit floats. `shape` is `[g, n, blocks]`.
    pub fn of_floats(bytes: Tensor<'b>, scales: Tensor<'b>, shape: [i64; 3], block: i64) -> Result<Self> {
        let weights = Self::new(Stored { bytes, packing: None }, scales, None, shape, 4, block)?;
        Ok(Self { zeros: bytes.like(0).broadcast_to(&weights.zeros.shape()), floats: true, ..weights })
    }

    /// The matrices that `indices` names.
    pub fn of(self, indices: Tensor<'b>) -> Self {
        let [words, scales, zeros] = [self.words, self.scales, self.zeros].map(|part| take(part, 0, indices));
        Self { words, scales, zeros, ..self }
    }

    fn pack(
        stored: Stored<'b>,
        scales: Tensor<'b>,
        zeros: Option<Tensor<'b>>,
        shape: [i64; 3],
        depth: i64,
        bits: i64,
        block: i64,
    ) -> Result<Self> {
        let Stored { bytes, packing } = stored;
        ensure!([2, 4, 8].contains(&bits), "{bits}-bit weights are not supported");
        ensure!((16..=1 << 20).contains(&block) && block.count_ones() == 1, "its block size is {block}");
        ensure!(bytes.dtype() == DType::U8 && scales.dtype().bits() <= 32, "its weights or scales have the wrong type");
        ensure!(depth * bits % 32 == 0, "a row of its weights is not a multiple of four bytes");
        let [g, n, blocks] = shape;
        let rows = |length: i64| [g.into(), n.into(), length.into()];
        let row_bytes = depth * bits / 8;
        let padded_bytes = (row_bytes + 15) / 16 * 16;
        let padded_blocks = (padded_bytes * 8 / bits + block - 1) / block;
        let zeros = match zeros {
            None => bytes.like(1 << (bits - 1)).broadcast_to(&rows(padded_blocks)),
            Some(packed) if packed.dtype() == DType::U8 => {
                let packed = arranged(packed, &rows((blocks * bits + 7) / 8), "zero points");
                unpack(packed, bits, &blocks.into()).cast(DType::U8)
            }
            Some(plain) => arranged(plain, &rows(blocks), "zero points").cast(scales.dtype()),
        };
        let [scales, zeros] = [arranged(scales, &rows(blocks), "scales"), zeros]
            .map(|per_block| per_block.zero_extended(2, padded_blocks));

        let words = match packing {
            Some(packing) => prepacked::words(bytes, packing, [g, n, depth], bits)?,
            None => dealt(bytes.words(&rows(row_bytes))?.zero_extended(2, padded_bytes / 4), bits),
        };
        Ok(Self { words, scales, zeros, bits, block, relaxed: false, floats: false })
    }

    /// `a[g, m, k]` times the transposed matrices, which may be padded beyond `k`, dealt out to `ways` results.
    pub fn multiply(self, a: Tensor<'b>, ways: usize) -> Lowered<'b> {
        ensure!(a.dtype() == self.scales.dtype(), "it mixes {} and {}", a.dtype(), self.scales.dtype());
        let operands = [a.zero_extended(2, self.words.dim(2) * (32 / self.bits)), self.words, self.scales, self.zeros];
        let op = Op::QuantizedContract {
            bits: self.bits as u32,
            block: self.block as u32,
            relaxed: self.relaxed,
            floats: self.floats,
        };
        dealt_product(op, &operands, ways)
    }

    /// `a[…, depth]` times the only matrix.
    pub fn project(self, a: Tensor<'b>, depth: i64) -> Result<Tensor<'b>> {
        let mut shape = a.shape();
        let Some(given) = shape.pop() else { decline!("it cannot multiply a scalar") };
        a.b.same(&given, &depth.into(), "the input's last size and K");
        let product = self.multiply(a.reshape(&[1.into(), Expr::product(&shape), depth.into()]), 1)?[0];
        shape.push(product.dim(2));
        Ok(product.reshape(&shape))
    }
}

fn matmul_n_bits<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let packing = match n.int("weight_prepacked", 0)? {
        0 => None,
        1 => Some(Packing::Sm80),
        2 => Some(Packing::Sm90),
        other => decline!("packing {other} of its weights is not supported"),
    };
    let stored = Stored { bytes: n.input(1)?, packing };
    let level = n.int("accuracy_level", 0)?;
    let (a, depth, columns, block) =
        (n.input(0)?, n.required_int("K")?, n.required_int("N")?, n.required_int("block_size")?);
    ensure!(
        [depth, columns, block].iter().all(|size| (1..1 << 30).contains(size)),
        "K, N or block_size is out of range"
    );
    let blocks = (depth + block - 1) / block;
    let weights = Weights::new(stored, n.input(2)?, n.optional(3), [1, columns, blocks], n.int("bits", 4)?, block)?;
    let weights = Weights { relaxed: level >= LEAST_RELAXED_LEVEL && a.dtype() == DType::F32, ..weights };
    let product = weights.project(a, depth)?;
    one(n.optional(5).map_or(product, |bias| product + bias.expect_shape(&[columns.into()], "the bias")))
}

fn gather_block_quantized<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (data, indices, scales, rank) = (n.input(0)?, n.input(1)?, n.input(2)?, n.input(0)?.rank());
    let gathered = Onnx::wrap_axis(n.int("gather_axis", 0)?, rank)?;
    let quantized = Onnx::wrap_axis(n.int("quantize_axis", 1)?, rank)?;
    let (bits, block, bytes) = (n.int("bits", 4)?, n.int("block_size", 128)?, data.dtype() == DType::U8);
    ensure!([2, 4, 8].contains(&bits) && block > 0, "it has {bits} bits in blocks of {block}");
    ensure!(!bytes || bits == 8 || quantized == rank - 1, "packed bytes must be quantised along their last axis");
    let plain = |x: Tensor<'b>, count: &Expr| if bytes { unpack(x, bits, count) } else { x };
    let weights = plain(data, &(data.dim(rank - 1) * (8 / bits)));
    let shape = weights.shape();
    let blocks = replaced(&shape, quantized, &shape[quantized].div_ceil(block));
    let spread =
        |x: Tensor<'b>| x.view(&shape, |at| replaced(at, quantized, &at[quantized].div_floor(block))).cast(DType::F32);
    let zeros = match n.optional(3) {
        Some(zeros) => {
            let stored = if bytes { (&blocks[rank - 1] * bits).div_ceil(8) } else { blocks[rank - 1].clone() };
            spread(plain(arranged(zeros, &replaced(&blocks, rank - 1, &stored), "zero points"), &blocks[rank - 1]))
        }
        None => n.b.scalar(DType::F32, if bytes { 1 << (bits - 1) } else { 0 }),
    };
    let table = (weights.cast(DType::F32) - zeros) * spread(scales.expect_shape(&blocks, "the scales"));

    // Here an index out of range gives zeros.
    let limit = n.b.size(indices.dtype(), &shape[gathered]);
    let valid = indices.less(limit).binary(ScalarOp::And, (-limit).binary(ScalarOp::LessOrEqual, indices));
    let rows = take(table, gathered, valid.select(indices, 0));
    let valid = valid.view(&rows.shape(), |at| at[gathered..gathered + indices.rank()].to_vec());
    one(valid.select(rows, 0).narrowed(scales.dtype()))
}
