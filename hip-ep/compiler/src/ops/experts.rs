//! Mixtures of experts. Routing stays on the device, and only the chosen experts' weights are read.
//!
//! Each pair of a token and one of its experts is a row. Rows are sorted by expert into tiles, and each tile is
//! one product with its expert's matrix, which the kernel looks up. With few tokens a tile is a single row, and
//! nothing is sorted.

use hip_ep_ir::{Combine, DType, Expr, Op, ScalarOp};

use super::activation::tanh_gelu;
use super::block_quantized::{Stored, Weights, transposed_nibbles};
use super::indexing::take;
use super::matmul::dealt_product;
use super::prepacked::Packing;
use super::{Family, Lowered, one};
use crate::lower::{Onnx, Result, Tensor, decline, ensure};
use crate::plan::structure::ExpertTile;

pub const OPERATORS: Family = &[("com.microsoft::MoE", dense), ("com.microsoft::QMoE", quantized)];

/// The sparse mixer leaves out the experts whose logits fall short of the chosen one's by more than this share.
const MIXER_MARGIN: f64 = 0.02;

struct Routing<'b> {
    /// `[tokens, k]`: how much each of a token's experts counts, and which row computes it.
    weights: Tensor<'b>,
    rows: Tensor<'b>,
    /// The input of each row, `[tiles, rows, hidden]`, and the expert of each tile.
    inputs: Tensor<'b>,
    experts: Tensor<'b>,
    /// Whether a tile has any row. The host must allow for more tiles than are usually needed.
    is_used: Tensor<'b>,
}

/// For `logits[…, experts]`, distinct `int64` keys in their order. The first of equals has the largest.
fn keys(logits: Tensor<'_>) -> Tensor<'_> {
    let bits = logits.equal(0).select(logits.like(0), logits).cast(DType::F32).bitcast(DType::I32);
    let ordered = bits.less(0).select(bits.binary(ScalarOp::Xor, i64::from(i32::MAX)), bits).cast(DType::I64);
    ordered * (1 << 32) + i64::from(u32::MAX) - logits.b.counting(DType::I64, &logits.dim(logits.rank() - 1))
}

/// The `k` likeliest experts of each token, the first of equals, and their weights. Both are `[tokens, k]`.
///
/// Every reduction here is along the same rows, one for each token and place, so they share a kernel.
fn choose<'b>(n: &Onnx<'_, 'b>, logits: Tensor<'b>, k: i64) -> Result<[Tensor<'b>; 2]> {
    let [tokens, experts] = logits.dims()?;
    let shape = [tokens, k.into(), experts];
    let all = logits.unsqueeze(1).broadcast_to(&shape);
    let (keys, place) = (keys(all), n.b.counting(DType::I32, &shape[1]).unsqueeze(1));
    // Each round goes on to the next key, until the row's own place.
    let next = |key: Tensor<'b>, round: i64| {
        let limit = key - place.at_least(round).cast(DType::I64);
        limit.at_least(keys).select(keys, i64::MIN).reduce(Combine::Max, &[2])
    };
    let key = (1..k).fold(keys.reduce(Combine::Max, &[2]), next);
    let of_chosen = |x: Tensor<'b>| keys.equal(key).select(x, 0).reduce(Combine::Sum, &[2]);

    // A NaN among the logits spoils the token's weights, and every number is still an expert's.
    let weights = match (n.optional(14), n.flag("use_sparse_mixer", false)?) {
        (Some(given), false) => {
            let given = given.expect_shape(&logits.shape(), "the router's weights").widened().unsqueeze(1);
            all.equal(all).select(keys.equal(key).select(given, 0), f64::NAN).reduce(Combine::Sum, &[2])
        }
        (None, false) => {
            let (logit, largest) = (of_chosen(all), all.reduce(Combine::Max, &[2]));
            (logit - largest).exp() / (all - largest).exp().reduce(Combine::Sum, &[2])
        }
        (None, true) if k == 2 && !n.flag("normalize_routing_weights", false)? => {
            let logit = of_chosen(all);
            let is_out = (logit - all).greater(all.abs().max(logit) * MIXER_MARGIN).or(keys.greater(key));
            is_out.select(all.like(0), (all - logit).exp()).reduce(Combine::Sum, &[2]).recip()
        }
        _ => decline!("the sparse mixer needs two experts to a token, and weights that are its own"),
    };
    let numbers = !key.cast(DType::I32);
    Ok([numbers, weights].map(|x| x.reshape(&shape[..2])))
}

/// `x` is `[tokens, hidden]`.
fn route<'b>(n: &Onnx<'_, 'b>, x: Tensor<'b>, experts: i64) -> Result<Routing<'b>> {
    let (b, k, [tokens, hidden]) = (n.b, n.int("k", 1)?, x.dims()?);
    ensure!((1..=experts).contains(&k), "it chooses {k} of {experts} experts");
    let logits = n.input(1)?.expect_shape(&[tokens.clone(), experts.into()], "the router's logits");
    let [numbers, weights] = choose(n, logits.widened(), k)?;

    let pairs = tokens * k;
    let plan = b.planner().plan(&ExpertTile { pairs: pairs.clone(), experts, hidden: hidden.clone() });
    let height = b.named(plan.select(|config| config.block_m.into()));
    let tiles = b.named(height.equals(1).select(&pairs, pairs.div_floor(&height) + experts));
    let numbers = numbers.reshape(std::slice::from_ref(&pairs));

    // With single rows the sort is given nothing, and so launches nothing.
    let is_sorted = height.differs(1);
    let [own_pairs, own_experts, own_tiles] =
        [&pairs, &experts.into(), &tiles].map(|size| b.named(is_sorted.select(size, 0)));
    let sorted = sort(numbers.slice(0, 0, own_pairs), (experts, &own_experts), &own_tiles, &height);
    let either = |sorted: Tensor<'b>, plain: Tensor<'b>, shape: &[Expr]| {
        b.join(&[sorted, plain], shape, |at| vec![(is_sorted.clone(), at.to_vec()), (1.into(), at.to_vec())])
    };
    let gathered = take(x, 0, (sorted.pairs / k).reshape(&[own_tiles, height.clone()])).materialize();
    let shape = [tiles.clone(), height, hidden];
    let inputs = b.join(&[gathered, x], &shape, |at| {
        vec![(is_sorted.clone(), at.to_vec()), (1.into(), vec![at[0].div_floor(k), at[2].clone()])]
    });
    let rows = either(sorted.rows, b.counting(DType::I32, &pairs), &[pairs]).reshape(&weights.shape());
    let tiles = [tiles];
    let is_used = either(sorted.is_used, b.scalar(DType::Bool, 1).broadcast_to(&tiles), &tiles);
    Ok(Routing { weights, rows, inputs, experts: either(sorted.experts, numbers, &tiles), is_used })
}

/// The row of each pair, the pair of each row, and the expert of each tile and whether it has any.
struct Sorted<'b> {
    rows: Tensor<'b>,
    pairs: Tensor<'b>,
    experts: Tensor<'b>,
    is_used: Tensor<'b>,
}

/// Deals pairs out to tiles, by the `numbers` of their experts. Of all the `experts`, it counts `counted`: all or none.
fn sort<'b>(numbers: Tensor<'b>, (experts, counted): (i64, &Expr), tiles: &Expr, height: &Expr) -> Sorted<'b> {
    let (b, pairs) = (numbers.b, numbers.count());
    let counting = |length: &Expr| b.counting(DType::I32, length);
    // With one place more than there are pairs, the last column counts them even when there are none.
    let taken = counting(counted).unsqueeze(1).equal(numbers).cast(DType::I32).zero_extended(1, &pairs + 1);
    let so_far = taken.scan_last(Combine::Sum);
    let rows_each = b.size(DType::I32, height);
    let own_tiles = (so_far.slice(1, &pairs, 1).reshape(std::slice::from_ref(counted)) + (rows_each - 1)) / rows_each;
    let ends = own_tiles.unsqueeze(0).slice(0, 0, counted.minimum(1)).scan_last(Combine::Sum).pick(0, 0);

    let by_expert = [(numbers, counted.clone())];
    let place = so_far.gather(&numbers.shape(), &by_expert, |at, expert| vec![expert[0].clone(), at[0].clone()]);
    let rows = (take(ends - own_tiles, 0, numbers) * rows_each + place - 1).materialize();
    let unused = b.scalar(DType::I32, 0).broadcast_to(&[tiles * height]);
    let pairs =
        Tensor::scatter(&[unused], &[counting(&pairs)], None, &[(rows, tiles * height)], |_, row| row.to_vec())[0];
    let passed = ends.slice(0, 0, experts - 1).binary(ScalarOp::LessOrEqual, counting(tiles).unsqueeze(1));
    let is_used = counting(tiles).less(ends.view(std::slice::from_ref(tiles), |_| vec![(experts - 1).into()]));
    Sorted { rows, pairs, experts: passed.cast(DType::I32).reduce_last(Combine::Sum, 1), is_used }
}

/// Whether the first layer's columns are in turn those of a gate and of what it lets through.
fn is_interleaved(n: &Onnx<'_, '_>, has_third: bool) -> Result<bool> {
    // Models from before the attribute existed interleave without saying so.
    let (kind, fusion) = (n.string("activation_type", "relu")?, n.int("swiglu_fusion", 0)?);
    Ok(!has_third && matches!((kind, fusion), ("swiglu" | "geglu", 0 | 1)))
}

/// The input of the second layer. `third` is the result of a third layer, or the first's odd columns.
fn activate<'b>(n: &Onnx<'_, 'b>, first: Tensor<'b>, third: Option<Tensor<'b>>) -> Result<Tensor<'b>> {
    let (kind, x) = (n.string("activation_type", "relu")?, first.widened());
    let (alpha, beta) = (n.float("activation_alpha", 1.0)?, n.float("activation_beta", 0.0)?);
    let (limit, limit_after) =
        (n.float("swiglu_limit", f64::INFINITY)?, n.flag("swiglu_limit_after_activation", false)?);
    let (half, fusion) = (x.dim(2).div_floor(2), n.int("swiglu_fusion", 0)?);
    let (gate, linear) = match (kind, third, fusion) {
        (_, Some(third), _) => (x, Some(third.widened())),
        ("swiglu" | "geglu", None, 2) => (x.slice(2, 0, &half), Some(x.slice(2, &half, &half))),
        (_, None, _) => (x, None),
    };
    let capped = |x: Tensor<'b>| x.binary(ScalarOp::Min, limit);
    let swish = |x: Tensor<'b>| x * (x * alpha).sigmoid();
    let activated = match (kind, linear) {
        ("swiglu", Some(linear)) => {
            let gate = if limit_after { capped(swish(gate)) } else { swish(capped(gate)) };
            return Ok((gate * (capped(linear).max(-limit) + beta)).narrowed(first.dtype()));
        }
        ("identity", _) => gate,
        ("relu", _) => gate.max(0),
        ("relu2", _) => gate.max(0) * gate.max(0),
        ("silu", _) => gate * gate.sigmoid(),
        ("gelu", _) | ("geglu", Some(_)) => tanh_gelu(gate),
        _ => decline!("activation '{kind}' with fusion {fusion} is not supported"),
    };
    Ok(linear.map_or(activated, |linear| activated * linear).narrowed(first.dtype()))
}

/// The whole operator. `layer` multiplies tiles by the matrices, for the given experts, whose first input is at
/// a position; each layer has `stride` inputs, its bias last. It deals the columns out to so many results.
fn mixture<'b>(
    n: &Onnx<'_, 'b>,
    stride: usize,
    layer: impl Fn(usize, Tensor<'b>, Tensor<'b>, usize) -> Lowered<'b>,
) -> Lowered<'b> {
    let x = n.input(0)?;
    let (Some(hidden), Some(experts @ 1..)) = (x.shape().pop(), n.input(2)?.dims::<3>()?[0].as_const()) else {
        decline!("it needs a fixed number of experts");
    };
    let tokens = Expr::product(&x.shape()[..x.rank() - 1]);
    let routing = route(n, x.reshape(&[tokens, hidden.clone()]), experts)?;
    let apply = |number: usize, tiles: Tensor<'b>, ways: usize| -> Lowered<'b> {
        let position = 2 + number * stride;
        ensure!(n.input(position)?.dims::<3>()?[0].is(experts), "its layers differ in their number of experts");
        let used = |product| routing.is_used.along(0, 3).select(product, 0);
        let products: Vec<_> = layer(position, tiles, routing.experts, ways)?.into_iter().map(used).collect();
        let Some(bias) = n.optional(position + stride - 1) else { return Ok(products) };
        let columns = products[0].dim(2);
        let bias = bias.expect_shape(&[experts.into(), &columns * ways as i64], "a bias");
        let bias = take(bias.reshape(&[experts.into(), columns, (ways as i64).into()]), 0, routing.experts);
        Ok((0..).zip(products).map(|(way, product): (i64, _)| product + bias.pick(2, way).unsqueeze(1)).collect())
    };

    let tiles = routing.inputs;
    let third = n.optional(2 + 2 * stride).map(|_| apply(2, tiles, 1)).transpose()?.map(|only| only[0]);
    let first = apply(0, tiles, 1 + usize::from(is_interleaved(n, third.is_some())?))?;
    let results = apply(1, activate(n, first[0], third.or(first.get(1).copied()))?, 1)?[0];
    let results = results.expect_shape(&[tiles.dim(0), tiles.dim(1), hidden.clone()], "an expert's result");
    let own = take(results.reshape(&[tiles.dim(0) * tiles.dim(1), hidden]), 0, routing.rows).widened();
    let weights = routing.weights.unsqueeze(2).broadcast_to(&own.shape());
    let mut sum = (own * weights).reduce(Combine::Sum, &[1]);
    if n.flag("normalize_routing_weights", false)? {
        sum = sum / weights.reduce(Combine::Sum, &[1]);
    }
    one(sum.reshape(&x.shape()).narrowed(x.dtype()))
}

fn dense<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    mixture(n, 2, |position, tiles, experts, ways| {
        let matrices = take(n.input(position)?, 0, experts);
        ensure!(
            tiles.dtype().is_float() && matrices.dtype() == tiles.dtype(),
            "it multiplies {} by {}",
            tiles.dtype(),
            matrices.dtype()
        );
        let matrices = matrices.expect_shape(&[tiles.dim(0), matrices.dim(1), tiles.dim(2)], "an expert's matrix");
        dealt_product(Op::Contract, &[tiles, matrices], ways)
    })
}

fn quantized<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    // It only permits less precision.
    n.ignore("accuracy_level");
    match n.string("quant_type", "int")? {
        "int" => of_integers(n),
        "fp4" => of_floats(n, DType::F8E8M0, 32),
        "nvfp4" => of_floats(n, DType::F8E4M3, 16),
        other => decline!("weights of the kind '{other}' are not supported"),
    }
}

/// MXFP4 or NVFP4. Weights are `[experts, k, n / 2]`, with a scale for each `block` and one for each expert.
fn of_floats<'b>(n: &Onnx<'_, 'b>, scale_type: DType, block: i64) -> Lowered<'b> {
    ensure!(n.int("expert_weight_bits", 4)? == 4, "its floats must have 4 bits");
    ensure!([0, block].contains(&n.int("block_size", 0)?), "its floats must be in blocks of {block}");
    ensure!(n.optional(8).is_none(), "a third layer of floats is not supported");
    // Packed NVFP4 keeps that shape, though it lies row after row.
    let is_by_row = n.int("weights_prepacked", -1)? == 1 && scale_type == DType::F8E4M3;
    mixture(n, 3, |position, tiles, experts, ways| {
        let (bytes, scales) = (n.input(position)?, n.input(position + 1)?);
        ensure!(
            bytes.dtype() == DType::U8 && scales.dtype() == scale_type,
            "its weights or scales have the wrong type"
        );
        let Some(&[count, rows, blocks]) =
            scales.ty().fixed_shape().as_deref().filter(|sizes| sizes.get(1).is_some_and(|rows| rows % 2 == 0))
        else {
            decline!("its scales are {}", scales.ty());
        };
        n.b.same(&tiles.dim(2), &(blocks * block).into(), "the given and the needed depth of its weights");
        let bytes = bytes.expect_shape(&[count, blocks * block, rows / 2].map(Expr::from), "the weights");
        let shared = n.input(15 + position / 3)?.expect_shape(&[count.into()], "the experts' scales");
        let scales = (scales.cast(DType::F32) * shared.along(0, 3)).cast(tiles.dtype());
        let bytes = if is_by_row { bytes } else { transposed_nibbles(bytes)? };
        Weights::of_floats(bytes, scales, [count, rows, blocks], block)?.of(experts).multiply(tiles, ways)
    })
}

fn of_integers<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (shared_bits, stated_block) = (n.int("expert_weight_bits", 4)?, n.int("block_size", 0)?);
    let widths = ["fc1_expert_weight_bits", "fc2_expert_weight_bits", "fc3_expert_weight_bits"]
        .map(|name| n.int(name, shared_bits));
    // The builder's default packing carries no mark but the shape, `[experts, k, n]`, which shows in one of two layers.
    let (hidden, [.., first_bytes], [_, second_rows, _]) =
        (n.input(0)?.shape().pop(), n.input(2)?.dims::<3>()?, n.input(5)?.dims()?);
    let first_bits = widths[0].clone()?;
    let is_plain = hidden.is_none_or(|hidden| first_bytes * 8 == &hidden * first_bits && second_rows == hidden);
    let packing = match n.int("weights_prepacked", -1)? {
        0 => None,
        -1 if is_plain => None,
        -1 | 1 => Some(Packing::Sm80),
        other => decline!("packing {other} of its weights is not supported"),
    };
    mixture(n, 3, |position, tiles, experts, ways| {
        let (bytes, scales, number) = (n.input(position)?, n.input(position + 1)?.cast(tiles.dtype()), position / 3);
        let (bits, zeros) = (widths[number].clone()?, n.optional(11 + number));
        let (Some(&[count, rows, row_bytes]), Some(depth)) =
            (bytes.ty().fixed_shape().as_deref(), tiles.dim(2).as_const())
        else {
            decline!("its weights have dynamic sizes");
        };
        let rows = match packing {
            None if row_bytes * 8 == depth * bits => rows,
            Some(_) if rows == depth && bits > 0 && zeros.is_none() => row_bytes * 8 / bits,
            _ => decline!("its weights {} do not fit a depth of {depth}, or a known packing", bytes.ty()),
        };
        let stored = Stored { bytes, packing };
        let weights = match scales.count().as_const().and_then(|all| all.checked_div(count * rows)) {
            Some(1) => Weights::by_row(stored, scales, zeros, [count, rows, depth], bits)?,
            Some(blocks @ 2..) if depth % blocks == 0 && [0, depth / blocks].contains(&stated_block) => {
                Weights::new(stored, scales, zeros, [count, rows, blocks], bits, depth / blocks)?
            }
            _ => decline!("its scales do not fit its weights"),
        };
        weights.of(experts).multiply(tiles, ways)
    })
}
