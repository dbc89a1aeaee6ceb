//! What every attention operator comes down to.

use hip_ep_ir::{Combine, DType, Expr, Op, ScalarOp, TensorType};

use crate::lower::{Onnx, Result, Tensor, decline};
use crate::plan::structure::KeySplit;

pub struct Attend<'b> {
    /// `[batch, heads, queries, depth]`.
    q: Tensor<'b>,
    /// `[batch, key heads, keys, depth]`; consecutive query heads share a key head.
    k: Tensor<'b>,
    /// `[batch, key heads, keys, width]`.
    v: Tensor<'b>,
    scale: f64,
    pub softcap: f64,
    /// Added to the scores. It broadcasts to `[batch, heads, queries, keys]`.
    bias: Option<Tensor<'b>>,
    /// The first key that a query sees, and the end of them: `int32` that broadcasts to `[batch, queries]`.
    first: Option<Tensor<'b>>,
    end: Option<Tensor<'b>>,
    /// For each head, a logit that takes part in the softmax without a value.
    pub sink: Option<Tensor<'b>>,
    /// Whether a query whose keys the bias all hides yields zeros.
    pub zero_hidden: bool,
    /// Whether the keys are a cache: few queries may meet many keys, and what no query sees may be NaN.
    pub cached: bool,
    /// The most keys that a sequence's queries see between them, if the host knows.
    pub seen: Option<Expr>,
}

/// The scores after each step, all `[batch, heads, queries, keys]`.
pub struct Steps<'b> {
    pub scaled: Tensor<'b>,
    pub capped: Tensor<'b>,
    pub masked: Tensor<'b>,
    pub weights: Tensor<'b>,
}

/// From `[batch, sequence, heads · size]`, `[batch, heads, sequence, size]`.
pub fn split_heads(x: Tensor<'_>, heads: i64) -> Result<Tensor<'_>> {
    let [batch, sequence, hidden] = x.dims()?;
    if heads < 1 {
        decline!("it has {heads} heads");
    }
    x.b.check(hidden.modulo(heads).equals(0), "a hidden size of {} does not divide into its heads", &[&hidden]);
    Ok(x.reshape(&[batch, sequence, heads.into(), hidden.div_floor(heads)]).transpose(&[0, 2, 1, 3]))
}

pub fn merge_heads(x: Tensor<'_>) -> Tensor<'_> {
    x.transpose(&[0, 2, 1, 3]).reshape(&[x.dim(0), x.dim(2), x.dim(1) * x.dim(3)])
}

impl<'b> Attend<'b> {
    /// Reads the node's `scale`, which if absent or zero is the inverse root of the depth.
    pub fn new(n: &Onnx<'_, 'b>, q: Tensor<'b>, k: Tensor<'b>, v: Tensor<'b>) -> Result<Self> {
        let ([batch, heads, _, depth], [_, key_heads, keys, _], [.., width]) = (q.dims()?, k.dims()?, v.dims::<4>()?);
        let k = k.expect_shape(&[batch.clone(), key_heads.clone(), keys.clone(), depth.clone()], "the keys");
        let v = v.expect_shape(&[batch, key_heads.clone(), keys, width], "the values").narrowed(q.dtype());
        n.b.check(heads.modulo(&key_heads).equals(0), "{} heads cannot share {} key heads", &[&heads, &key_heads]);
        let (q, scale) = match (n.float("scale", 0.0)?, depth.as_const()) {
            (0.0, Some(depth)) => (q, (depth as f64).sqrt().recip()),
            (0.0, None) => ((q.widened() / n.b.size(q.widened().dtype(), &depth).sqrt()).narrowed(q.dtype()), 1.0),
            (scale, _) => (q, scale),
        };
        let (bias, first, end, sink, zero_hidden, cached) = Default::default();
        Ok(Self { q, k, v, scale, softcap: 0.0, bias, first, end, sink, zero_hidden, cached, seen: None })
    }

    /// `[batch, heads, queries, keys]`.
    pub fn shape(&self) -> [Expr; 4] {
        [self.q.dim(0), self.q.dim(1), self.q.dim(2), self.k.dim(2)]
    }

    /// Each query's number within its sequence, as `int32`.
    pub fn query_numbers(&self) -> Tensor<'b> {
        self.q.b.iota(DType::I32, &[self.q.dim(2)], |at| at[0].clone())
    }

    pub fn add_bias(&mut self, bias: Tensor<'b>) {
        let bias = bias.cast(self.q.widened().dtype());
        self.bias = Some(self.bias.map_or(bias, |earlier| earlier + bias));
    }

    pub fn hide_before(&mut self, first: Tensor<'b>) {
        self.first = Some(self.first.map_or(first, |earlier| earlier.max(first)));
    }

    pub fn hide_from(&mut self, end: Tensor<'b>) {
        self.end = Some(self.end.map_or(end, |earlier| earlier.binary(ScalarOp::Min, end)));
    }

    /// From `[batch, heads, queries, …]`, `[batch · key heads, queries · sharing heads, …]`. The heads that share
    /// keys become rows of one matrix, so that the keys are read once for them all.
    fn grouped(&self, x: Tensor<'b>) -> Tensor<'b> {
        let ([batch, heads, queries, _], key_heads, rest) = (self.shape(), self.k.dim(1), &x.shape()[3..]);
        let sharing = heads.div_floor(&key_heads);
        let flat = [&[&batch * &key_heads, &queries * &sharing], rest].concat();
        x.reshape(&[&[batch, key_heads, sharing, queries], rest].concat()).move_axis(2, 3).reshape(&flat)
    }

    fn ungrouped(&self, x: Tensor<'b>) -> Tensor<'b> {
        let ([batch, heads, queries, _], key_heads, last) = (self.shape(), self.k.dim(1), x.dim(2));
        let split = [batch.clone(), key_heads.clone(), queries.clone(), heads.div_floor(key_heads), last.clone()];
        x.reshape(&split).move_axis(3, 2).reshape(&[batch, heads, queries, last])
    }

    fn by_key_head(x: Tensor<'b>) -> Tensor<'b> {
        x.reshape(&[x.dim(0) * x.dim(1), x.dim(2), x.dim(3)])
    }

    /// A bound on keys, as `[batch, 1, queries]`.
    fn per_query(&self, bound: Tensor<'b>) -> Tensor<'b> {
        bound.broadcast_to(&[self.q.dim(0), self.q.dim(2)]).unsqueeze(1)
    }

    /// The result, `[batch, heads, queries, width]`.
    pub fn output(&self) -> Result<Tensor<'b>> {
        let takes = |&dtype: &DType| {
            let is_head = |size: Expr| size.as_const().is_some_and(|size| (1..=Op::widest_head(dtype)).contains(&size));
            is_head(self.q.dim(3)) && is_head(self.v.dim(3)) && !Expr::product(&self.shape()).is(0)
        };
        if let Some(dtype) = [self.q.dtype(), self.q.widened().dtype()].into_iter().find(takes) {
            return Ok(self.ungrouped(self.fused(dtype)).narrowed(self.q.dtype()));
        }
        let mut v = self.v.widened();
        if let Some(end) = self.end.filter(|_| self.cached) {
            let filled = self.per_query(end).reduce(Combine::Max, &[2]).unsqueeze(3);
            v = v.b.iota(DType::I32, &[v.dim(2), 1.into()], |at| at[0].clone()).less(filled).select(v, 0);
        }
        let product = self.grouped(self.steps()?.weights).contract(Self::by_key_head(v).transpose(&[0, 2, 1]))?;
        Ok(self.ungrouped(product).narrowed(self.q.dtype()))
    }

    /// The steps spelled out, for `float64`, for wide heads and for outputs that show them.
    pub fn steps(&self) -> Result<Steps<'b>> {
        let product = self.grouped(self.q.widened()).contract(Self::by_key_head(self.k.widened()))?;
        let scaled = self.ungrouped(product) * self.scale;
        let capped =
            if self.softcap == 0.0 { scaled } else { (scaled / self.softcap).unary(ScalarOp::Tanh) * self.softcap };
        let mut masked = self.bias.map_or(capped, |bias| capped + bias.broadcast_to(&self.shape()));
        let key = self.q.b.iota(DType::I32, &[self.k.dim(2)], |at| at[0].clone());
        if let Some(first) = self.first {
            masked = key.less(self.per_query(first).unsqueeze(3)).select(masked.like(f64::NEG_INFINITY), masked);
        }
        if let Some(end) = self.end {
            masked = key.less(self.per_query(end).unsqueeze(3)).select(masked, f64::NEG_INFINITY);
        }

        let sink = self.sink.map(|sink| sink.cast(masked.dtype()).unsqueeze(1).unsqueeze(2));
        let largest = masked.reduce(Combine::Max, &[3]);
        let hidden = largest.equal(f64::NEG_INFINITY);
        let largest = sink.map_or(largest, |sink| largest.max(sink));
        let powers = (masked - largest).exp();
        let total = powers.reduce(Combine::Sum, &[3]);
        let weights = powers * sink.map_or(total, |sink| total + (sink - largest).exp()).recip();
        let weights = if self.zero_hidden { hidden.select(weights.like(0), weights) } else { weights };
        Ok(Steps { scaled, capped, masked, weights })
    }

    /// The parts that the keys are dealt out to, and a bound on them.
    fn splits(&self, groups: &Expr, rows: &Expr) -> (Expr, i64) {
        let (groups, queries, b) = (groups.clone(), rows.clone(), self.q.b);
        let problem = KeySplit { groups, queries, keys: self.k.dim(2), head_dim: self.q.dim(3).eval(&[]) };
        let plan = b.planner().plan(&problem);
        let most = plan.variants().iter().map(|(_, config)| config.max_splits).max();
        (b.named(plan.select(|config| problem.splits(config))), most.unwrap_or(1))
    }

    fn fused(&self, dtype: DType) -> Tensor<'b> {
        let (b, shape) = (self.q.b, self.shape());
        let per_row =
            |x: Option<Tensor<'b>>, default: Tensor<'b>| self.grouped(x.unwrap_or(default).broadcast_to(&shape[..3]));
        let operands = [
            self.grouped(self.q.narrowed(dtype)),
            Self::by_key_head(self.k.narrowed(dtype)),
            Self::by_key_head(self.v.narrowed(dtype)),
            self.grouped(self.bias.unwrap_or_else(|| b.scalar(DType::F32, 0)).broadcast_to(&shape)),
            per_row(self.first.map(|first| self.per_query(first)), b.scalar(DType::I32, 0)),
            per_row(self.end.map(|end| self.per_query(end)), b.scalar(DType::I32, i64::from(i32::MAX))),
            per_row(self.sink.map(|sink| sink.cast(DType::F32).unsqueeze(1)), b.scalar(DType::F32, f64::NEG_INFINITY)),
        ];
        let (groups, rows, width) = (operands[0].dim(0), operands[0].dim(1), self.v.dim(3));
        let (parts, most) = if self.cached { self.splits(&groups, &rows) } else { (1.into(), 1) };
        let types = vec![
            TensorType::new(dtype, [&groups * &parts, rows.clone(), width.clone()]),
            TensorType::new(DType::F32, [&groups * &parts, rows.clone()]),
        ];
        let op = Op::Attention {
            scale: self.scale as f32,
            softcap: self.softcap as f32,
            zero_nan: self.zero_hidden,
            seen: self.seen.clone(),
        };
        let results = b.push(op, &operands, types, Vec::new());
        if parts.is(1) {
            return results[0];
        }

        // Each part counts by its share of the softmax's denominator.
        // Stating their bound lets each have a thread.
        let shape = [groups, rows, width, parts.minimum(most)];
        let part = |at: &[Expr]| &at[0] * &shape[3] + &at[3];
        let outputs = results[0].view(&shape, |at| vec![part(at), at[1].clone(), at[2].clone()]).widened();
        let logarithms = results[1].view(&shape, |at| vec![part(at), at[1].clone()]);
        let shares = (logarithms - logarithms.reduce(Combine::Max, &[3]).max(f64::from(f32::MIN))).exp();
        let total = shares.reduce_last(Combine::Sum, 1).max(f64::from(f32::MIN_POSITIVE));
        ((shares * outputs).reduce_last(Combine::Sum, 1) / total).narrowed(dtype)
    }
}
