//! Rotary position embeddings.

use hip_ep_ir::{DType, Expr};

use super::attend::{merge_heads, split_heads};
use super::indexing::{replaced, take};
use super::{Family, Lowered, one};
use crate::lower::{Onnx, Result, Tensor, decline, ensure};

pub const OPERATORS: Family = &[
    ("RotaryEmbedding", standard),
    ("com.microsoft::MRotaryEmbedding", multimodal),
    ("com.microsoft::RotaryEmbedding", microsoft),
];

/// Rotates pairs from the front of each head of `x`, `[batch, heads, sequence, size]`. `angles` are the cosines
/// and sines, `[batch, sequence, pairs]`. A pair is two neighbours if `interleaved`, else lies `pairs` apart.
pub fn rotate<'b>(x: Tensor<'b>, angles: [Tensor<'b>; 2], interleaved: bool) -> Result<Tensor<'b>> {
    let ([batch, _, sequence, size], [.., pairs]) = (x.dims()?, angles[0].dims::<3>()?);
    let span = &pairs * 2;
    x.b.check(size.at_least(&span), "it rotates {} elements of a head of {}", &[&span, &size]);
    let front = x.slice(3, 0, &span);
    let shape = front.shape();
    // An element's pair, and which of the two it is.
    let place = |at: &Expr| {
        if interleaved { (at.div_floor(2), at.modulo(2)) } else { (at.modulo(&pairs), at.div_floor(&pairs)) }
    };
    let [cos, sin] = angles.map(|angle| {
        let angle = angle.broadcast_to(&[batch.clone(), sequence.clone(), pairs.clone()]);
        angle.view(&shape, |at| vec![at[0].clone(), at[2].clone(), place(&at[3]).0]).cast(x.widened().dtype())
    });
    let distance = if interleaved { 1.into() } else { pairs.clone() };
    let partner =
        front.view(&shape, |at| replaced(at, 3, &(&at[3] + place(&at[3]).1.select(-&distance, &distance)))).widened();
    let second = x.b.iota(DType::Bool, std::slice::from_ref(&span), |at| place(&at[0]).1);
    let rotated = (front.widened() * cos + second.select(partner, -partner) * sin).narrowed(x.dtype());
    Ok(if span == size { rotated } else { x.b.concat(&[rotated, x.slice(3, &span, size - &span)], 3) })
}

/// Rotates the first input by the angles that `lookup` takes from each of `caches`.
fn embed<'b>(
    n: &Onnx<'_, 'b>,
    caches: [Tensor<'b>; 2],
    lookup: impl Fn(Tensor<'b>, &Expr) -> Tensor<'b>,
) -> Lowered<'b> {
    let (input, rotated) = (n.input(0)?, n.int("rotary_embedding_dim", 0)?);
    let Some(cached_pairs) = caches[0].shape().pop() else { decline!("its cache is a scalar") };
    let x = match (input.rank(), n.int("num_heads", 0)?) {
        (3, 0) => match input.dim(2).div_floor(&cached_pairs * 2).as_const() {
            Some(heads) => split_heads(input, heads)?,
            None => decline!("the number of its heads is dynamic"),
        },
        (3, heads) => split_heads(input, heads)?,
        _ => input,
    };
    let [_, _, sequence, size] = x.dims()?;
    let pairs = if rotated > 0 { (rotated / 2).into() } else { size.div_floor(2) };
    n.b.check(cached_pairs.at_least(&pairs), "its cache holds {} angles for {} pairs", &[&cached_pairs, &pairs]);
    let caches = [caches[0], caches[1].expect_shape(&caches[0].shape(), "the sines")];
    let angles = caches.map(|cache| lookup(cache.slice(cache.rank() - 1, 0, &pairs), &sequence));
    let y = rotate(x, angles, n.flag("interleaved", false)?)?;
    one(if input.rank() == 3 { merge_heads(y) } else { y })
}

fn standard<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let positions = n.optional(3);
    embed(n, [n.input(1)?, n.input(2)?], |cache, _| positions.map_or(cache, |positions| take(cache, 0, positions)))
}

fn microsoft<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    ensure!(!n.flag("is_packed_batching", false)?, "packed batches are not supported");
    // No runtime applies it.
    n.ignore("scale");
    let given = n.input(1)?;
    embed(n, [n.input(2)?, n.input(3)?], |cache, sequence| {
        if given.rank() == 2 {
            return take(cache, 0, given);
        }
        // One number is the position of the first token.
        let steps = n.b.iota(given.dtype(), &[1.into(), sequence.clone()], |at| at[1].clone());
        take(cache, 0, given.expect_shape(&vec![1.into(); given.rank()], "the position") + steps)
    })
}

/// Each token has a position in time, in height and in width, and each pair is rotated by one of the three.
fn multimodal<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    // Every token has its own positions, so this only lets a sequence be longer than the tables.
    n.ignore("is_packed_batching");
    ensure!(n.float("scale", 1.0)? == 1.0, "a scale is not supported");
    let sections = n.ints("mrope_section")?.unwrap_or_default();
    let [time @ 0..0x10000, height @ 0..0x10000, width @ 0..0x10000] = sections[..] else {
        decline!("mrope_section needs three sizes");
    };
    let (layout, given, [_, _]) = (n.int("mrope_layout", 0)?, n.input(1)?, n.input(2)?.dims()?);
    ensure!([0, 1].contains(&layout), "layout {layout} is not supported");
    let [_, batch, sequence] = given.dims()?;
    let given = given.expect_shape(&[3.into(), batch.clone(), sequence.clone()], "the positions");
    let stream = |pair: &Expr| match layout {
        0 => pair.at_least(time) + pair.at_least(time + height),
        _ => pair.less_than(pair.modulo(3).equals(1).select(3 * height, 3 * width)).select(pair.modulo(3), 0),
    };
    embed(n, [n.input(2)?, n.input(3)?], |cache, _| {
        n.b.same(&cache.dim(1), &(time + height + width).into(), "the rotated pairs and the sum of mrope_section");
        let shape = [batch.clone(), sequence.clone(), cache.dim(1)];
        let positions = given.view(&shape, |at| vec![stream(&at[2]), at[0].clone(), at[1].clone()]);
        cache.gather(&shape, &[(positions, cache.dim(0))], |at, position| vec![position[0].clone(), at[2].clone()])
    })
}
