//! `GroupQueryAttention`, with its cache.

use hip_ep_ir::{DType, Expr, ScalarOp};

use super::attend::{Attend, merge_heads, split_heads};
use super::indexing::{replaced, take};
use super::normalization::root_mean_square;
use super::rotary::rotate;
use super::{Family, Lowered};
use crate::lower::{Onnx, Result, Tensor, decline, ensure};

pub const OPERATORS: Family = &[("com.microsoft::GroupQueryAttention", group_query_attention)];

/// The caches, grown to `least` entries if they are shorter, with the new keys and values written at `positions`,
/// which broadcasts to `[batch, sequence]`. Where the host binds a cache as its own result, nothing else moves.
pub fn append<'b>(
    caches: [Tensor<'b>; 2],
    new: [Tensor<'b>; 2],
    positions: Tensor<'b>,
    least: &Expr,
) -> Result<[Tensor<'b>; 2]> {
    let ([batch, heads, sequence, size], [_, _, length, _]) = (new[0].dims()?, caches[0].dims()?);
    let capacity = positions.b.named(length.maximum(least));
    let shape = [batch.clone(), heads, length, size];
    let grown = caches.map(|cache| cache.expect_shape(&shape, "the cache").zero_extended(2, &capacity));
    let new = [new[0], new[1].expect_shape(&new[0].shape(), "the values")];
    let positions = positions.broadcast_to(&[batch, sequence]).unsqueeze(1).unsqueeze(3);
    let written =
        Tensor::scatter(&grown, &new, None, &[(positions, capacity)], |at, values| replaced(at, 2, &values[0]));
    Ok([written[0], written[1]])
}

/// The queries, keys and values, each `[batch, heads, sequence, size]`.
fn projections<'b>(n: &Onnx<'_, 'b>) -> Result<[Tensor<'b>; 3]> {
    let (heads, key_heads) = (n.required_int("num_heads")?, n.required_int("kv_num_heads")?);
    ensure!((1..=heads).contains(&key_heads) && heads < 1 << 20, "it has {heads} heads and {key_heads} key heads");
    let (q, k, v) = match (n.optional(1), n.optional(2)) {
        (Some(k), Some(v)) => {
            (split_heads(n.input(0)?, heads)?, split_heads(k, key_heads)?, split_heads(v, key_heads)?)
        }
        (None, None) => {
            let packed = split_heads(n.input(0)?, heads + 2 * key_heads)?;
            (
                packed.slice(1, 0, heads),
                packed.slice(1, heads, key_heads),
                packed.slice(1, heads + key_heads, key_heads),
            )
        }
        _ => decline!("it has only one of key and value"),
    };
    let k = k.expect_shape(&[q.dim(0), key_heads.into(), q.dim(2), q.dim(3)], "the keys");
    let shared_epsilon = n.float("qk_norm_epsilon", 1e-6)?;
    let normalized = |x: Tensor<'b>, position: usize, epsilon: &str| -> Result<Tensor<'b>> {
        let epsilon = n.float(epsilon, shared_epsilon)?;
        let Some(weight) = n.optional(position) else { return Ok(x) };
        let weight = weight.expect_shape(&[x.dim(3)], "a norm's weight").widened();
        Ok((root_mean_square(x.widened(), &[3], epsilon)[0] * weight).narrowed(x.dtype()))
    };
    Ok([normalized(q, 14, "q_norm_epsilon")?, normalized(k, 15, "k_norm_epsilon")?, v])
}

fn group_query_attention<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let quantized = n.string("k_quant_type", "NONE")? != "NONE" || n.string("v_quant_type", "NONE")? != "NONE";
    ensure!(!quantized, "a quantised cache is not supported");
    n.ignore("kv_cache_bit_width");
    ensure!(!n.flag("sliding_window_cache", false)?, "a cache that holds only the window is not supported");
    let [mut q, mut k, v] = projections(n)?;
    let [batch, heads, sequence, _] = q.dims()?;
    let longest = n.b.dimension(n.input(6)?.int()?);
    let lengths = n.input(5)?;
    n.b.same(&lengths.count(), &batch, "the number of sequence lengths and the batch size");
    let total = lengths.reshape(&[batch.clone(), 1.into()]).cast(DType::I32) + 1;

    // A first prompt has no past, though some of its sequences may be shorter than the batch's.
    let continues = n.b.size(DType::I32, &sequence.differs(&longest));
    let past = (total - n.b.size(DType::I32, &sequence)).max(0) * continues;
    let position = past + n.b.iota(DType::I32, std::slice::from_ref(&sequence), |at| at[0].clone());

    let (caches, given, interleaved) =
        ([n.optional(7), n.optional(8)], n.optional(9), n.flag("rotary_interleaved", false)?);
    if n.flag("do_rotary", false)? {
        let [Some(cos), Some(sin)] = caches else { decline!("its rotary embedding lacks a cache") };
        let at = given.map_or(position, |given| given.expect_shape(&position.shape(), "the positions"));
        let angles = [cos, sin].map(|cache| take(cache, 0, at));
        (q, k) = (rotate(q, angles, interleaved)?, rotate(k, angles, interleaved)?);
    }

    let nothing = || k.slice(2, 0, 0);
    let caches = [n.optional(3).unwrap_or_else(nothing), n.optional(4).unwrap_or_else(nothing)];
    // A length outside the cache becomes a position outside it, which fails the run.
    let capacity = n.b.size(DType::I32, &caches[0].dims::<4>()?[2].maximum(&longest));
    let fits = total.greater(0).binary(ScalarOp::And, total.binary(ScalarOp::LessOrEqual, capacity));
    let [k, v] = append(caches, [k, v], fits.select(position, capacity), &longest)?;

    let mut attend = Attend::new(n, q, k, v)?;
    (attend.softcap, attend.cached, attend.zero_hidden) = (n.float("softcap", 0.0)?, true, true);
    attend.hide_from(total);
    if n.flag("causal", true)? {
        attend.hide_from(position + 1);
    }
    if let window @ 0.. = n.int("local_window_size", -1)? {
        attend.hide_before(position + (1 - window.min(1 << 30)));
    }
    if let Some(bias) = n.optional(10) {
        bias.dims::<4>()?;
        attend.add_bias(bias.zero_extended(3, k.dim(2)));
    }
    let smooth = (n.int("smooth_softmax", 0)? == 1).then(|| q.like(0).broadcast_to(std::slice::from_ref(&heads)));
    attend.sink = n.optional(11).map(|sink| sink.expect_shape(&[heads], "the sinks")).or(smooth);

    let mut outputs = vec![merge_heads(attend.output()?), k, v];
    // Scores before the softmax are declined: runtimes differ on what the hidden ones hold.
    if n.int("qk_output", 0)? == 2 && n.wants(3) {
        outputs.push(attend.steps()?.weights.slice(3, 0, longest).narrowed(q.dtype()));
    }
    Ok(outputs)
}
