//! `GroupQueryAttention`, with its cache.

use hip_ep_ir::{DType, Expr};

use super::attend::{Attend, merge_heads, split_heads};
use super::indexing::{replaced, take};
use super::normalization::root_mean_square;
use super::rotary::rotate;
use super::{Family, Lowered};
use crate::lower::{Onnx, Result, Tensor, decline, ensure};

pub const OPERATORS: Family = &[("com.microsoft::GroupQueryAttention", group_query_attention)];

/// The caches, grown to `least` entries if they are shorter, with the new keys and values written at `positions`,
/// which broadcasts to `[batch, sequence]`. Where the host binds a cache as its own result, nothing else moves.
/// A separate result gets zeros past the `filled` entries of each sequence, `[batch, 1]`, if those are given.
pub fn append<'b>(
    caches: [Tensor<'b>; 2],
    new: [Tensor<'b>; 2],
    positions: Tensor<'b>,
    least: &Expr,
    filled: Option<Tensor<'b>>,
) -> Result<[Tensor<'b>; 2]> {
    let ([batch, heads, sequence, size], [_, _, length, _]) = (new[0].dims()?, caches[0].dims()?);
    let capacity = positions.b.named(length.maximum(least));
    let shape = [batch.clone(), heads, length, size];
    let grown = caches.map(|cache| cache.expect_shape(&shape, "the cache").zero_extended(2, &capacity));
    let kept = filled.map(|filled| counting(filled, &capacity).less(filled).unsqueeze(1).unsqueeze(3));
    let grown = grown.map(|cache| kept.map_or(cache, |kept| cache.cleared_if_copied(kept)));
    let new = [new[0], new[1].expect_shape(&new[0].shape(), "the values")];
    let positions = positions.broadcast_to(&[batch, sequence]).unsqueeze(1).unsqueeze(3);
    let written =
        Tensor::scatter(&grown, &new, None, &[(positions, capacity)], |at, values| replaced(at, 2, &values[0]));
    Ok([written[0], written[1]])
}

/// The queries, keys and values, each `[batch, heads, sequence, size]`. A layer that shares another's cache brings
/// no keys and values: their sequence has a length of 0. The weights of the two norms are the inputs from `norms` on.
pub fn projections<'b>(n: &Onnx<'_, 'b>, given: [Option<Tensor<'b>>; 3], norms: usize) -> Result<[Tensor<'b>; 3]> {
    let (heads, key_heads) = (n.required_int("num_heads")?, n.required_int("kv_num_heads")?);
    ensure!((1..=heads).contains(&key_heads) && heads < 1 << 20, "it has {heads} heads and {key_heads} key heads");
    let (q, k, v) = match given {
        [Some(q), Some(k), Some(v)] => (split_heads(q, heads)?, split_heads(k, key_heads)?, split_heads(v, key_heads)?),
        [Some(packed), None, None] => {
            let packed = split_heads(packed, heads + 2 * key_heads)?;
            (
                packed.slice(1, 0, heads),
                packed.slice(1, heads, key_heads),
                packed.slice(1, heads + key_heads, key_heads),
            )
        }
        _ => decline!("it has only some of query, key and value"),
    };
    let (queries, keys) = (q.dim(2), k.dim(2));
    n.b.check(keys.equals(&queries).or(keys.equals(0)), "it has {} keys for {} queries", &[&keys, &queries]);
    let k = k.expect_shape(&[q.dim(0), key_heads.into(), keys, q.dim(3)], "the keys");
    let shared_epsilon = n.float("qk_norm_epsilon", 1e-6)?;
    let normalized = |x: Tensor<'b>, position: usize, epsilon: &str| -> Result<Tensor<'b>> {
        let epsilon = n.float(epsilon, shared_epsilon)?;
        let Some(weight) = n.optional(position) else { return Ok(x) };
        let weight = weight.expect_shape(&[x.dim(3)], "a norm's weight").widened();
        Ok((root_mean_square(x.widened(), &[3], epsilon)[0] * weight).narrowed(x.dtype()))
    };
    Ok([normalized(q, norms, "q_norm_epsilon")?, normalized(k, norms + 1, "k_norm_epsilon")?, v])
}

/// Where a step's tokens lie in their sequences, as `int32`.
#[derive(Clone, Copy)]
struct Places<'b> {
    /// Each sequence's length before and after the step, `[batch, 1]`.
    past: Tensor<'b>,
    total: Tensor<'b>,
    /// Each token's position, `[batch, sequence]`.
    position: Tensor<'b>,
}

impl<'b> Places<'b> {
    fn new(n: &Onnx<'_, 'b>, batch: &Expr, sequence: &Expr, longest: &Expr) -> Result<Self> {
        let each = |lengths: Tensor<'b>| {
            n.b.same(&lengths.count(), batch, "the number of sequence lengths and the batch size");
            lengths.reshape(&[batch.clone(), 1.into()]).cast(DType::I32)
        };
        let total = each(n.input(5)?) + 1;
        let past = match n.optional(16) {
            Some(unpadded) => (total - each(unpadded)).max(0),
            // A first prompt has no past, though some of its sequences may be shorter than the batch's.
            None => (total - n.b.size(DType::I32, sequence)).max(0) * n.b.size(DType::I32, &sequence.differs(longest)),
        };
        Ok(Self { past, total, position: past + counting(total, sequence) })
    }

    /// Of `count` of the tokens, in a cache that lacks the first `dropped` positions.
    fn within(self, count: &Expr, dropped: Tensor<'b>) -> Self {
        let position = self.position.slice(1, 0, count) - dropped;
        Self { past: self.past - dropped, total: self.total - dropped, position }
    }

    /// Where to write. A length outside `capacity` becomes a position outside every cache, which fails the run.
    fn rows(self, capacity: &Expr) -> Tensor<'b> {
        let fits = self.total.greater(0).and(self.total.b.size(DType::I32, capacity).at_least(self.total));
        fits.select(self.position, i64::from(i32::MAX))
    }
}

/// The positions that the model gives, `[batch, sequence]`. As in the CPU provider, a first prompt counts on from the
/// very first of them, and longer rows are read as if they had no surplus.
fn given_positions<'b>(given: Tensor<'b>, [batch, sequence]: [Expr; 2], longest: &Expr) -> Result<Tensor<'b>> {
    let (b, [rows, columns]) = (given.b, given.dims()?);
    b.same(&rows, &batch, "the number of rows of positions and the batch size");
    b.check(columns.at_least(&sequence), "it has {} positions for {} tokens", &[&columns, &sequence]);
    let (is_first, shape) = (sequence.equals(longest), [batch, sequence]);
    let read = given.reshape(&[given.count()]).view(&shape, |at| vec![Expr::offset(at, &shape) * is_first.negated()]);
    Ok(read + b.iota(given.dtype(), &shape[1..], |at| &at[0] * is_first))
}

fn counting<'b>(beside: Tensor<'b>, length: &Expr) -> Tensor<'b> {
    beside.b.iota(DType::I32, std::slice::from_ref(length), |at| at[0].clone())
}

/// The scales of the keys and of the values, where their cache holds `int8`. They broadcast to `new`.
fn cache_scales<'b>(n: &Onnx<'_, 'b>, new: Tensor<'b>) -> Result<[Option<Tensor<'b>>; 2]> {
    let bits = n.int("kv_cache_bit_width", 8)?;
    let scale = |which: usize, attribute: &str| {
        let shape = match n.choice(attribute, &["NONE", "PER_TENSOR", "PER_CHANNEL"])? {
            "NONE" => return Ok(None),
            "PER_TENSOR" => Vec::new(),
            _ => vec![new.dim(1), 1.into(), new.dim(3)],
        };
        let (cache, scale) = (n.input(3 + which)?.dtype(), n.input(12 + which)?);
        ensure!(cache == DType::I8 && bits != 4, "a quantised cache must hold int8");
        n.b.same(&scale.count(), &Expr::product(&shape), "the given and the needed number of a cache's scales");
        Ok(Some(scale.reshape(&shape).cast(DType::F32)))
    };
    Ok([scale(0, "k_quant_type")?, scale(1, "v_quant_type")?])
}

type Pair<'b> = [Tensor<'b>; 2];

/// The result and the new caches, where they have room for the window but perhaps not for the whole sequence.
///
/// Such a cache drops its oldest positions in batches, and moves the rest to the front. A step may need what it
/// drops, so it then works on a longer copy. Both ways are lowered, and the one not taken has no elements.
fn slide<'b>(
    [caches, new]: [Pair<'b>; 2],
    places: Places<'b>,
    (window, longest): (i64, &Expr),
    attend: impl Fn(Pair<'b>, Places<'b>) -> Result<Tensor<'b>>,
) -> Result<(Tensor<'b>, Pair<'b>)> {
    let (b, [batch, heads, sequence, size], [_, _, capacity, _]) = (new[0].b, new[0].dims()?, caches[0].dims()?);
    b.check(capacity.at_least(window), "its cache of {} is shorter than its window", &[&capacity]);
    let shape = [batch.clone(), heads, capacity.clone(), size];
    let caches = caches.map(|cache| cache.expect_shape(&shape, "the cache"));
    let overflows = capacity.less_than(longest);
    let [direct, staged, moved] =
        [overflows.select(0, &sequence), overflows.select(&sequence, 0), overflows.select(&capacity, 0)]
            .map(|count| b.named(count));
    let front = |pair: Pair<'b>, count: &Expr| pair.map(|x| x.slice(2, 0, count));
    let stride = b.size(DType::I32, &(&capacity + (1 - window)).maximum(1));
    let dropped = |length: Tensor<'b>| ((length - b.size(DType::I32, &capacity)).max(0) + stride - 1) / stride * stride;

    let (before, room) = (dropped(places.past), &moved + &staged);
    let in_copy = places.within(&staged, before);
    let copy = append(front(caches, &moved), front(new, &staged), in_copy.rows(&room), &room, None)?;
    let rows = counting(before, &moved).broadcast_to(&[batch, moved.clone()]);
    let sources = (rows + dropped(places.total) - before).clamp(0, b.size(DType::I32, &room) - 1);
    let sources = [(sources.unsqueeze(1).unsqueeze(3), copy[0].dim(2))];
    let written = [0, 1].map(|which| {
        let kept = copy[which].gather(&replaced(&shape, 2, &moved), &sources, |at, row| replaced(at, 2, &row[0]));
        b.concat(&[new[which].slice(2, 0, &direct), kept], 2)
    });
    let in_place = places.within(&direct, before.like(0));
    let present = append(caches, written, b.concat(&[in_place.rows(&capacity), rows], 1), &0.into(), None)?;
    let y = b.concat(&[attend(present, in_place)?, attend(copy, in_copy)?], 1);
    Ok((y.refine(&replaced(&y.shape(), 1, &sequence)).materialize(), present))
}

fn group_query_attention<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let [mut q, mut k, v] = projections(n, [0, 1, 2].map(|position| n.optional(position)), 14)?;
    let [batch, heads, sequence, _] = q.dims()?;
    let longest = n.b.dimension(n.input(6)?.int()?);
    let places = Places::new(n, &batch, &sequence, &longest)?;

    let (tables, given, interleaved) =
        ([n.optional(7), n.optional(8)], n.optional(9), n.flag("rotary_interleaved", false)?);
    if n.flag("do_rotary", false)? {
        let [Some(cos), Some(sin)] = tables else { decline!("its rotary embedding lacks a cache") };
        let at =
            given.map_or(Ok(places.position), |given| given_positions(given, places.position.dims()?, &longest))?;
        // The padding of a chunk may reach past the tables.
        let at = if n.optional(16).is_some() { places.position.less(places.total).select(at, 0) } else { at };
        let angles = [cos, sin].map(|table| take(table, 0, at));
        let of_keys = angles.map(|angle| angle.slice(1, 0, k.dim(2)));
        (q, k) = (rotate(q, angles, interleaved)?, rotate(k, of_keys, interleaved)?);
    }

    let scales = cache_scales(n, k)?;
    let new = [(k, scales[0]), (v, scales[1])].map(|(x, scale)| {
        scale.map_or(x, |scale| (x.cast(DType::F32) / scale).round().clamp(-128, 127).cast(DType::I8))
    });
    let caches = [0, 1].map(|which| n.optional(3 + which).unwrap_or_else(|| new[which].slice(2, 0, 0)));
    let (window, bias) = (n.int("local_window_size", -1)?.min(1 << 30), n.optional(10));
    let attention = |caches: Pair<'b>, Places { total, position, .. }: Places<'b>| -> Result<Attend<'b>> {
        let [k, v] = [(caches[0], scales[0]), (caches[1], scales[1])]
            .map(|(x, scale)| scale.map_or(x, |scale| (x.cast(DType::F32) * scale).narrowed(q.dtype())));
        let mut attend = Attend::new(n, q.slice(2, 0, position.dim(1)), k, v)?;
        (attend.softcap, attend.cached, attend.zero_hidden) = (n.float("softcap", 0.0)?, true, true);
        attend.hide_from(total);
        attend.seen = Some(if window >= 0 && n.flag("causal", true)? {
            longest.minimum(&sequence + window - 1)
        } else {
            longest.clone()
        });
        if n.flag("causal", true)? {
            attend.hide_from(position + 1);
        }
        if window >= 0 {
            attend.hide_before(position + (1 - window));
        }
        if let Some(bias) = bias {
            bias.dims::<4>()?;
            attend.add_bias(bias.zero_extended(3, k.dim(2)));
        }
        let heads = std::slice::from_ref(&heads);
        let smooth = (n.int("smooth_softmax", 0)? == 1).then(|| q.like(0).broadcast_to(heads));
        attend.sink = n.optional(11).map(|sink| sink.expect_shape(heads, "the sinks")).or(smooth);
        Ok(attend)
    };

    let shown = n.int("qk_output", 0)?;
    if n.flag("sliding_window_cache", false)? {
        ensure!(window > 0 && n.optional(3).is_some(), "a cache of the window needs a window and a past");
        ensure!(bias.is_none(), "a bias on a cache of the window is not supported");
        let new = new.map(|x| x.expect_shape(&replaced(&x.shape(), 2, &sequence), "the keys and values"));
        let attend = |caches, places| Ok(merge_heads(attention(caches, places)?.output()?));
        let (y, [k, v]) = slide([caches, new], places, (window, &longest), attend)?;
        return Ok(vec![y, k, v]);
    }
    let rows = places.rows(&caches[0].dims::<4>()?[2].maximum(&longest)).slice(1, 0, k.dim(2));
    let present = append(caches, new, rows, &longest, Some(places.total))?;
    let attend = if k.dim(2).is(0) {
        n.b.check(caches[0].dim(2).at_least(&longest), "its cache of {} lacks keys", &[&caches[0].dim(2)]);
        attention(caches, places)?
    } else {
        attention(present, places)?
    };
    let mut outputs = vec![merge_heads(attend.output()?), present[0], present[1]];
    // Scores before the softmax are declined: runtimes differ on what the hidden ones hold.
    if shown == 2 && n.wants(3) {
        outputs.push(attend.steps()?.weights.slice(3, 0, longest).narrowed(q.dtype()));
    }
    Ok(outputs)
}
