//! The `Reduce` operators.

use hip_ep_ir::{Combine, Expr};

use super::axes::AxisSet;
use super::{Family, Lowered, one};
use crate::lower::{Onnx, Tensor, ensure};

pub const OPERATORS: Family = &[
    ("ReduceMax", |n| reduce(n, |x, axes| x.reduce(Combine::Max, axes))),
    ("ReduceMean", |n| reduce(n, |x, axes| x.mean(axes))),
    ("ReduceMin", |n| reduce(n, |x, axes| x.reduce(Combine::Min, axes))),
    ("ReduceProd", |n| reduce(n, |x, axes| x.reduce(Combine::Product, axes))),
    ("ReduceSum", |n| reduce(n, |x, axes| x.reduce(Combine::Sum, axes))),
    ("ReduceL1", |n| reduce(n, |x, axes| x.abs().reduce(Combine::Sum, axes))),
    ("ReduceLogSum", |n| reduce(n, |x, axes| x.reduce(Combine::Sum, axes).log())),
];

/// Applies `fold`, which keeps the axes that it is given with size 1, along the node's axes.
fn reduce<'b>(n: &Onnx<'_, 'b>, fold: impl FnOnce(Tensor<'b>, &[usize]) -> Tensor<'b>) -> Lowered<'b> {
    let x = n.input(0)?;
    let (rank, shape) = (x.rank(), x.shape());
    let mut axes = n.list("axes", 1)?.unwrap_or_default();
    if !n.flag("noop_with_empty_axes", false)? && axes.is_empty() {
        axes = (0..rank as i64).map(Expr::from).collect();
    }
    let set = AxisSet::new(n.b, &axes, rank);
    let (folded, count) = match set.fixed() {
        Some(axes) => (fold(x.widened(), &axes), axes.len()),
        None => {
            // Each axis splits into a kept and a folded one, and the data decides which of the two has size 1.
            let part = |folded: bool| {
                let size = |(member, size): (&Expr, &Expr)| {
                    if folded { member.select(size, 1) } else { member.select(1, size) }
                };
                set.0.iter().zip(&shape).map(size).map(|size| n.b.dimension(size)).collect::<Vec<_>>()
            };
            let both = [part(false), part(true)].concat();
            let split = x.view(&both, |at| (0..rank).map(|axis| &at[axis] + &at[rank + axis]).collect());
            (fold(split.widened(), &(rank..2 * rank).collect::<Vec<_>>()).reshape(&both[..rank]), axes.len())
        }
    };
    if n.flag("keepdims", true)? {
        return one(folded.narrowed(x.dtype()));
    }
    ensure!(count <= rank, "it lists more axes than its input has");
    n.b.check(Expr::sum(set.0.clone()).equals(count as i64), "an axis is listed twice", &[]);
    one(folded.narrowed(x.dtype()).reshape(&set.remove_from(n.b, &shape, rank - count)))
}
