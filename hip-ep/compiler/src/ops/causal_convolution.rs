//! The short depthwise convolution of hybrid models, which carries its last inputs from one step to the next.

use hip_ep_ir::{Combine, DType, Expr};

use super::indexing::take;
use super::ragged::Ragged;
use super::{Family, Lowered};
use crate::lower::{Onnx, Result, Tensor, ensure};

pub const OPERATORS: Family = &[
    ("CausalConvWithState", padded),
    ("com.microsoft::CausalConvWithState", padded),
    ("com.microsoft::VarlenCausalConvWithState", ragged),
];

/// Up to this many taps are written out, so that the convolution needs no kernel of its own.
const MOST_WRITTEN_TAPS: i64 = 4;

/// Declines unless each attribute is absent or has the value that changes nothing.
fn require_defaults(n: &Onnx<'_, '_>, defaults: &[(&str, i64)]) -> Result<()> {
    for &(name, default) in defaults {
        ensure!(n.int(name, default)? == default, "attribute '{name}' must be {default}");
    }
    Ok(())
}

/// The number of taps, the distance between them, and the length of the state.
fn extent(n: &Onnx<'_, '_>) -> Result<(Expr, i64, Expr)> {
    let ([.., taps], dilation) = (n.input(1)?.dims::<3>()?, n.int("dilation", 1)?);
    ensure!((1..1 << 30).contains(&dilation), "its dilation is {dilation}");
    let history = n.b.dimension((&taps - 1) * dilation);
    Ok((taps, dilation, history))
}

/// The weighted sums of `windows[…, taps, channels]`.
fn convolve<'b>(n: &Onnx<'_, 'b>, windows: Tensor<'b>) -> Result<Tensor<'b>> {
    let axis = windows.rank() - 2;
    let (taps, channels) = (windows.dim(axis), windows.dim(axis + 1));
    let weights = n.input(1)?.expect_shape(&[channels, 1.into(), taps.clone()], "the weights");
    let weights = weights.pick(1, 0).transpose(&[1, 0]);
    let weights = if n.is_graph_input(1) { weights } else { weights.materialize() };
    let term = |tap: i64| windows.pick(axis, tap).widened() * weights.pick(0, tap).widened();
    Ok(match taps.as_const() {
        Some(taps @ 1..=MOST_WRITTEN_TAPS) => (1..taps).fold(term(0), |sum, tap| sum + term(tap)),
        _ => (windows.widened() * weights.widened()).move_axis(axis, axis + 1).reduce_last(Combine::Sum, 1),
    })
}

/// The result, from those sums.
fn activate<'b>(n: &Onnx<'_, 'b>, sum: Tensor<'b>, bias: Option<Tensor<'b>>) -> Result<Tensor<'b>> {
    let sum = bias.map_or(sum, |bias| sum + bias.expect_shape(&[sum.dim(sum.rank() - 1)], "the bias").widened());
    let is_plain = n.choice("activation", &["none", "silu", "swish"])? == "none";
    Ok(if is_plain { sum } else { sum * sum.sigmoid() }.narrowed(n.input(0)?.dtype()))
}

fn padded<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    require_defaults(n, &[("ndim", 1), ("state_window", 0), ("state_update_capacity", 0), ("state_length", 0)])?;
    require_defaults(n, &[("state_channels_last", -1), ("input_channel_offset", 0), ("input_channels", 0)])?;
    let channels_last = n.flag("channels_last", false)?;
    // Both ways between the node's layout and `[batch, sequence, channels]`.
    let turned = |x: Tensor<'b>| x.dims::<3>().map(|_| if channels_last { x } else { x.transpose(&[0, 2, 1]) });
    let (x, (taps, dilation, history)) = (turned(n.input(0)?)?, extent(n)?);
    let [batch, length, channels] = x.dims()?;
    let shape = [batch.clone(), history.clone(), channels.clone()];
    let past = match n.optional(3) {
        Some(past) => turned(past)?.expect_shape(&shape, "the state"),
        None => x.like(0).broadcast_to(&shape),
    };
    // Only the first few windows reach into the state. No tap of either kind has a branch, so their loads overlap.
    let early = n.b.named(length.minimum(&history));
    let windows = |source: Tensor<'b>, count: &Expr, row: &dyn Fn(Expr) -> Expr| {
        let shape = [batch.clone(), count.clone(), taps.clone(), channels.clone()];
        source.view(&shape, |at| vec![at[0].clone(), row(&at[1] + &at[2] * dilation), at[3].clone()])
    };
    let is_old = n.b.iota(DType::Bool, &[early.clone(), taps.clone(), 1.into()], |at| {
        (&at[0] + &at[1] * dilation).less_than(&history)
    });
    let old = windows(past, &early, &|row| row.minimum(&history - 1));
    let first = is_old.select(old, windows(x, &early, &|row| (row - &history).maximum(0)));
    let rest = windows(x, &n.b.named(&length - &early), &|row| row);
    let sum = n.b.concat(&[convolve(n, first)?, convolve(n, rest)?], 1).refine(&x.shape());
    let present = n.b.concat(&[past, x], 1).slice(1, length, history);
    Ok(vec![turned(activate(n, sum, n.optional(2))?)?, turned(present)?])
}

fn ragged<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    require_defaults(n, &[("state_update_capacity", 0), ("delta_offset", 0), ("group_size", 1)])?;
    let (x, past, (taps, dilation, history)) = (n.input(0)?, n.input(4)?, extent(n)?);
    let ([tokens, channels], [batch, ..]) = (x.dims()?, past.dims::<3>()?);
    let past = past.expect_shape(&[batch.clone(), channels.clone(), history.clone()], "the state");
    let ragged = Ragged::new(n.input(2)?, &batch, &tokens)?;
    // All states, and then all tokens.
    let remembered = &batch * &history;
    let whole = n.b.concat(&[past.transpose(&[0, 2, 1]).reshape(&[remembered.clone(), channels]), x], 0);
    // The inputs at `offsets[rows, ·]` in the given sequences. Negative ones lie in the state.
    let inputs = |sequence: Tensor<'b>, offsets: Tensor<'b>| {
        let [early, late] = [(sequence + 1) * &history, take(ragged.starts, 0, sequence) + &remembered];
        take(whole, 0, (offsets.less(0).select(early.unsqueeze(1), late.unsqueeze(1)) + offsets).materialize())
    };
    let behind = |count: &Expr, step: i64| n.b.counting(DType::I32, count) * step - &history;
    let windows = inputs(ragged.sequence, ragged.offset.unsqueeze(1) + behind(&taps, dilation));
    let lengths = (ragged.ends - ragged.starts).unsqueeze(1);
    let present = inputs(n.b.counting(DType::I32, &batch), lengths + behind(&history, 1));
    Ok(vec![activate(n, convolve(n, windows)?, n.optional(3))?, present.transpose(&[0, 2, 1])])
}
