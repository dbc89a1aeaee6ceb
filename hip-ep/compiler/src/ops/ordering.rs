//! Operators that run along an axis in order: cumulative folds and `TopK`.

use hip_ep_ir::{Combine, DType, Expr};

use super::indexing::replaced;
use super::{Family, Lowered, axes, one};
use crate::lower::{Onnx, Tensor, decline, ensure};

pub const OPERATORS: Family =
    &[("CumProd", |n| cumulative(n, Combine::Product)), ("CumSum", |n| cumulative(n, Combine::Sum)), ("TopK", top_k)];

fn cumulative<'b>(n: &Onnx<'_, 'b>, combine: Combine) -> Lowered<'b> {
    let x = n.input(0)?;
    ensure!(x.rank() > 0, "its input is a scalar");
    // Seen as three axes, around one that the data may choose.
    let axis = axes::wrap(n.b, &n.input(1)?.int()?, x.rank());
    let span = |within: &dyn Fn(Expr) -> Expr| {
        let sizes = (0..).zip(x.shape()).map(|(at, size): (i64, _)| within(&axis - at).select(size, 1));
        n.b.dimension(Expr::product(&sizes.map(|size| n.b.dimension(size)).collect::<Vec<_>>()))
    };
    let shape = [span(&|ahead| ahead.at_least(1)), span(&|ahead| ahead.equals(0)), span(&|ahead| ahead.less_than(0))];
    let (reverse, exclusive) = (n.flag("reverse", false)?, n.flag("exclusive", false)?);
    let directed = |x: Tensor<'b>| {
        x.view(&x.shape(), |at| if reverse { replaced(at, 2, &(x.dim(2) - 1 - &at[2])) } else { at.to_vec() })
    };
    let rows = directed(x.widened().reshape(&shape).move_axis(1, 2));
    let identity = rows.like(combine.identity(rows.dtype()));
    let shifted = rows.view_padded(&rows.shape(), identity, |at| replaced(at, 2, &(&at[2] - i64::from(exclusive))));
    one(directed(shifted.scan_last(combine)).move_axis(2, 1).reshape(&x.shape()).narrowed(x.dtype()))
}

fn top_k<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let x = n.input(0)?;
    let (axis, last) = (n.axis(-1, x.rank())?, x.rank() - 1);
    let count = match (n.optional_int("k")?, n.optional(1)) {
        (Some(count), _) => count.into(),
        (None, Some(count)) => count.int()?,
        (None, None) => decline!("it has no k"),
    };
    // Sorted results also serve a model that does not need them so.
    n.ignore("sorted");
    let (rows, count) = (x.move_axis(axis, last), n.b.dimension(count));
    n.b.check(x.dim(axis).at_least(&count), "it asks for {} of {} elements", &[&count, &x.dim(axis)]);
    let order = rows.sort_last(n.flag("largest", true)?).slice(last, 0, count);
    let values = rows.gather(&order.shape(), &[(order, x.dim(axis))], |at, values| replaced(at, last, &values[0]));
    Ok(vec![values.move_axis(last, axis), order.cast(DType::I64).move_axis(last, axis)])
}
