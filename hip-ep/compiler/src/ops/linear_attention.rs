//! Linear attention, which carries a state of fixed size, and its gates.

use hip_ep_ir::{Combine, DType, Expr, Op, TensorType};

use super::activation::softplus;
use super::attend::{merge_heads, split_heads};
use super::indexing::replaced;
use super::normalization::root_mean_square;
use super::{Family, Lowered, one};
use crate::lower::{Onnx, Result, Tensor, decline, ensure};

pub const OPERATORS: Family = &[
    ("LinearAttention", linear_attention),
    ("com.microsoft::GatedAdd", gated_add),
    ("com.microsoft::GatedDeltaNet", gated_delta_net),
    ("com.microsoft::GatedRMSNorm", gated_norm),
    ("com.microsoft::LinearAttention", linear_attention),
    ("com.microsoft::LinearAttentionGate", gates),
];

/// What `GatedDeltaNet` adds to the square of a length.
const L2_EPSILON: f64 = 1e-12;

/// `x`, `[batch, its heads, …]`, with each head repeated to make `heads`.
fn repeated(x: Tensor<'_>, heads: i64) -> Result<Tensor<'_>> {
    let Some(own) = x.dim(1).as_const().filter(|&own| own > 0 && heads % own == 0) else {
        decline!("{} heads cannot serve {heads}", x.dim(1));
    };
    Ok(x.view(&replaced(&x.shape(), 1, &heads.into()), |at| replaced(at, 1, &at[1].div_floor(heads / own))))
}

/// Whether the node's rule has a decay, and whether it has a delta.
fn update_rule(n: &Onnx<'_, '_>) -> Result<(bool, bool)> {
    let rule = n.choice("update_rule", &["gated_delta", "linear", "gated", "delta"])?;
    Ok((rule.starts_with("gated"), rule.ends_with("delta")))
}

/// What [`Op::Recurrence`] takes, with every operand but the states as `[batch, its heads, tokens, …]`.
struct Recur<'b> {
    q: Tensor<'b>,
    k: Tensor<'b>,
    v: Tensor<'b>,
    decay: Option<Tensor<'b>>,
    /// Only a delta rule has one.
    rate: Option<Tensor<'b>>,
    /// `[sequences, heads, …]`.
    state: Tensor<'b>,
    transposed: bool,
    /// With these the batch is 1.
    bounds: Option<Tensor<'b>>,
}

impl<'b> Recur<'b> {
    /// The scaled readings, `[batch, heads, tokens, width]`, and the last states.
    fn results(self, n: &Onnx<'_, 'b>) -> Result<[Tensor<'b>; 2]> {
        let Self { q, k, v, decay, rate, state, transposed, bounds } = self;
        let ([batch, query_heads, length, depth], [_, heads, _, width]) = (q.dims()?, v.dims()?);
        let (Some(fixed_depth @ 1..=512), Some(query_heads), Some(heads @ 1..)) =
            (depth.as_const(), query_heads.as_const(), heads.as_const())
        else {
            decline!("it needs a fixed number of heads, and keys of a fixed size of up to 512");
        };
        ensure!(q.dtype() != DType::F64, "float64 is not supported");

        // Each state has one or more queries to a token.
        let (groups, sharing) = (&batch * heads, (query_heads / heads).max(1));
        let by_state = |x: Tensor<'b>, last: &Expr| {
            let shape = [batch.clone(), heads.into(), length.clone(), last.clone()];
            x.broadcast_to(&shape).reshape(&[groups.clone(), length.clone(), last.clone()])
        };
        let gate =
            |x: Option<Tensor<'b>>, default: i64| x.map_or(n.b.scalar(DType::F32, default), |x| x.cast(DType::F32));
        let split = [groups.clone(), sharing.into(), length.clone(), depth.clone()];
        let rows = [groups.clone(), &length * sharing, depth.clone()];
        let mut operands = vec![
            repeated(q, heads * sharing)?.reshape(&split).move_axis(1, 2).reshape(&rows),
            by_state(repeated(k, heads)?, &depth),
            by_state(v, &width),
            by_state(gate(decay, 0), &if decay.is_none_or(|decay| decay.dim(3).is(1)) { 1.into() } else { depth }),
            by_state(gate(rate, 1), &1.into()),
            state.reshape(&[state.dim(0) * heads, state.dim(2), state.dim(3)]),
        ];
        operands.extend(bounds);
        let types = vec![TensorType::new(DType::F32, replaced(&rows, 2, &width)), state.ty()];
        let results = n.b.push(Op::Recurrence { delta: rate.is_some(), transposed }, &operands, types, Vec::new());

        let scale =
            Some(n.float("scale", 0.0)?).filter(|&scale| scale != 0.0).unwrap_or((fixed_depth as f64).sqrt().recip());
        let y = (results[0] * scale).reshape(&[groups, length.clone(), sharing.into(), width.clone()]).move_axis(2, 1);
        Ok([y.reshape(&[batch, (heads * sharing).into(), length, width]), results[1]])
    }
}

/// Input `position`, which the node must have if its rule `needs` it.
fn gate<'b>(n: &Onnx<'_, 'b>, position: usize, needs: bool, what: &str) -> Result<Option<Tensor<'b>>> {
    let given = n.optional(position).filter(|_| needs);
    ensure!(given.is_some() || !needs, "its update rule needs {what}");
    Ok(given)
}

fn linear_attention<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    ensure!(n.int("state_window", 0)? == 0, "attribute 'state_window' must be 0");
    // It is only a hint.
    n.ignore("chunk_size");
    let (query, key, (gated, delta)) = (n.input(0)?, n.input(1)?, update_rule(n)?);
    let (query_heads, stated) = (n.required_int("q_num_heads")?, n.required_int("kv_num_heads")?);
    let heads = Some(n.int("v_num_heads", 0)?).filter(|&heads| heads != 0).unwrap_or(stated);
    let (q, v) = (split_heads(query, query_heads)?, split_heads(n.input(2)?, heads)?);
    let Some(key_heads) = key.dims::<3>()?[2].div_floor(q.dim(3)).as_const() else {
        decline!("its keys need a fixed size");
    };
    let decay = gate(n, 4, gated, "a decay")?.map(|decay| split_heads(decay, heads)).transpose()?;
    let by_head = |rate: Tensor<'b>| rate.dims::<3>().map(|_| rate.transpose(&[0, 2, 1]).unsqueeze(3));
    let rate = gate(n, 5, delta, "beta")?.map(by_head).transpose()?;
    let shape = [q.dim(0), heads.into(), q.dim(3), v.dim(3)];
    let state =
        n.optional(3).map_or_else(|| q.like(0).broadcast_to(&shape), |past| past.expect_shape(&shape, "the state"));
    let k = split_heads(key, key_heads)?;
    let [y, present] = Recur { q, k, v, decay, rate, state, transposed: false, bounds: None }.results(n)?;
    Ok(vec![merge_heads(y).narrowed(query.dtype()), present])
}

/// The queries, keys and values of a `GatedDeltaNet`, each `[tokens…, heads, size]`.
fn delta_projections<'b>(n: &Onnx<'_, 'b>) -> Result<[Tensor<'b>; 3]> {
    let all = n.input(0)?;
    if let Some(k) = n.optional(1) {
        return Ok([all, k.expect_shape(&all.shape(), "the keys"), n.input(2)?]);
    }
    ensure!(all.rank() > 1, "its packed input is {}", all.ty());
    let ([_, heads, width, depth], last) = (n.input(6)?.dims()?, all.rank() - 1);
    let key_heads = n.b.dimension((all.dim(last) - &heads * &width).div_floor(&depth * 2));
    n.b.same(&all.dim(last), &(&key_heads * &depth * 2 + &heads * &width), "the given and the needed packed size");
    let part = |number: i64, heads: &Expr, size: &Expr| {
        let shape = [&all.shape()[..last], &[heads.clone(), size.clone()]].concat();
        all.slice(last, &key_heads * &depth * number, heads * size).reshape(&shape)
    };
    Ok([part(0, &key_heads, &depth), part(1, &key_heads, &depth), part(2, &heads, &width)])
}

/// The logarithm of the decay, from the node's `given` one, `[batch, heads, tokens, 1 or keys]`.
fn activated_decay<'b>(n: &Onnx<'_, 'b>, given: Option<Tensor<'b>>) -> Result<Option<Tensor<'b>>> {
    let activation = n.choice("gate_activation", &["none", "softplus", "qwen", "sigmoid", "kda"])?;
    let (bound, [speed, bias]) = (n.float("gate_lower_bound", -5.0)?, [7, 8].map(|position| n.optional(position)));
    let Some(decay) = given.filter(|_| activation != "none").map(Tensor::widened) else { return Ok(given) };
    let (Some(speed), Some(bias), heads) = (speed, bias, decay.dim(1)) else {
        decline!("its gate needs a_log and dt_bias");
    };
    let speed = speed.expect_shape(std::slice::from_ref(&heads), "a_log").exp().along(0, 3);
    let each = bias.count().div_floor(&heads);
    n.b.same(&bias.count(), &(&heads * &each), "the given and the needed size of dt_bias");
    let step = decay + bias.reshape(&[heads, 1.into(), each]);
    Ok(Some(if ["softplus", "qwen"].contains(&activation) {
        softplus(step) * -speed
    } else {
        (step * speed).sigmoid() * bound
    }))
}

fn gated_delta_net<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    ensure!(n.int("state_update_capacity", 0)? == 0, "capturing the updates of its state is not supported");
    // It is only a hint.
    n.ignore("chunk_size");
    let ([q, k, v], bounds, past, (gated, delta)) =
        (delta_projections(n)?, n.optional(3), n.optional(6), update_rule(n)?);
    ensure!([3, 4].contains(&q.rank()) && v.rank() == q.rank(), "its queries are {} and its values {}", q.ty(), v.ty());
    let tokens = q.shape()[..q.rank() - 2].to_vec();
    let (depth, [heads, width]) = (q.dim(tokens.len() + 1), [0, 1].map(|axis| v.dim(tokens.len() + axis)));
    let (sequences, [batch, length]) = match (&tokens[..], bounds, past) {
        ([batch, length], None, _) => (batch.clone(), [batch.clone(), length.clone()]),
        ([all], Some(bounds), _) => (n.b.dimension(&bounds.dims::<1>()?[0] - 1), [1.into(), all.clone()]),
        ([all], None, Some(past)) => {
            let [batch, ..] = past.dims::<4>()?;
            let length = n.b.named(all.div_floor(&batch));
            n.b.check(all.equals(&batch * &length), "{} tokens do not divide into {} sequences", &[all, &batch]);
            (batch.clone(), [batch, length])
        }
        _ => decline!("it needs either a batch or the bounds of its sequences"),
    };
    // From `[tokens…, heads, …]`.
    let by_head = |x: Tensor<'b>, heads: &Expr, last: &[Expr]| {
        let x = x.expect_shape(&[&tokens[..], std::slice::from_ref(heads), last].concat(), "an operand");
        x.reshape(&[batch.clone(), length.clone(), heads.clone(), Expr::product(last)]).transpose(&[0, 2, 1, 3])
    };
    let is_normalized = n.flag("qk_l2_norm", false)?;
    let [q, k] = [q, k].map(|x| {
        let wide = x.widened();
        let unit = || wide * ((wide * wide).reduce(Combine::Sum, &[x.rank() - 1]) + L2_EPSILON).sqrt().recip();
        by_head(
            if is_normalized { unit().narrowed(x.dtype()) } else { x },
            &x.dim(tokens.len()),
            std::slice::from_ref(&depth),
        )
    });
    let decay = gate(n, 4, gated, "a decay")?
        .map(|decay| by_head(decay, &heads, &std::slice::from_ref(&depth)[..usize::from(decay.rank() == v.rank())]));
    let is_squashed = n.choice("beta_activation", &["none", "sigmoid"])? == "sigmoid";
    let rate = gate(n, 5, delta, "beta")?.map(|rate| by_head(rate, &heads, &[]).widened());
    let rate = rate.map(|rate| if is_squashed { rate.sigmoid() } else { rate });
    let shape = [sequences, heads.clone(), width.clone(), depth];
    let zeros = || n.b.scalar(DType::F32, 0).broadcast_to(&shape);
    let state = past.map_or_else(zeros, |past| past.expect_shape(&shape, "the state"));

    let (values, decay) = (by_head(v, &heads, &[width]), activated_decay(n, decay)?);
    let [y, present] = Recur { q, k, v: values, decay, rate, state, transposed: true, bounds }.results(n)?;
    ensure!(y.dim(1) == heads, "it has more heads of queries than of values");
    let y = y.transpose(&[0, 2, 1, 3]).reshape(&v.shape()).narrowed(v.dtype());
    Ok(vec![y, present, n.b.nothing(TensorType::new(DType::F32, [state.dim(0), 0.into()]))])
}

/// The decay and the rate of a gated delta rule, from their projections.
fn gates<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (a, [.., heads]) = (n.input(0)?, n.input(0)?.dims::<3>()?);
    let per_head = |x: Tensor<'b>| x.expect_shape(std::slice::from_ref(&heads), "a gate's parameter").cast(DType::F32);
    let decay = softplus(a.cast(DType::F32) + per_head(n.input(1)?)) * per_head(n.input(2)?);
    let rate = n.optional(3).map(|b| b.expect_shape(&a.shape(), "the rate's projection").widened().sigmoid());
    Ok([decay].into_iter().chain(rate).map(|gate| gate.narrowed(a.dtype())).collect())
}

fn gated_norm<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (x, scale, [size]) = (n.input(0)?, n.input(1)?, n.input(1)?.dims()?);
    let mut grouped = x.shape();
    let Some(last) = grouped.pop() else { decline!("its input is a scalar") };
    n.b.check(last.modulo(&size).equals(0), "rows of {} do not divide into groups of {}", &[&last, &size]);
    grouped.extend([last.div_floor(&size), size]);
    let [normal, _] = root_mean_square(x.widened().reshape(&grouped), &[x.rank()], n.float("epsilon", 1e-5)?);
    let gate = n.input(2)?.expect_shape(&x.shape(), "the gate").widened();
    let gate = match n.choice("activation", &["silu", "swish", "sigmoid"])? {
        "sigmoid" => gate.sigmoid(),
        _ => gate * gate.sigmoid(),
    };
    one(((normal * scale.widened()).reshape(&x.shape()) * gate).narrowed(x.dtype()))
}

fn gated_add<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let x = n.input(0)?;
    ensure!(x.rank() > 0, "its input is a scalar");
    let gate = n.input(2)?.expect_shape(&replaced(&x.shape(), x.rank() - 1, &1.into()), "the gate");
    one(x + n.input(1)?.expect_shape(&x.shape(), "the gated input") * gate)
}
