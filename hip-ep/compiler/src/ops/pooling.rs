//! Pooling, as reductions over a view of the input's windows.

use hip_ep_ir::{Combine, DType, Expr};

use super::window::{self, Slide};
use super::{Family, Lowered, one};
use crate::lower::{Onnx, Result, Tensor, decline, ensure};

pub const OPERATORS: Family = &[
    ("AveragePool", average_pool),
    ("GlobalAveragePool", |n| global(n, |x, axes| x.mean(axes))),
    ("GlobalMaxPool", |n| global(n, |x, axes| x.reduce(Combine::Max, axes))),
    ("MaxPool", max_pool),
];

fn image<'b>(n: &Onnx<'_, 'b>) -> Result<Tensor<'b>> {
    let x = n.input(0)?;
    ensure!(x.rank() >= 3, "its input {} has no spatial axis", x.ty());
    Ok(x)
}

fn global<'b>(n: &Onnx<'_, 'b>, pool: impl FnOnce(Tensor<'b>, &[usize]) -> Tensor<'b>) -> Lowered<'b> {
    let x = image(n)?;
    one(pool(x.widened(), &(2..x.rank()).collect::<Vec<_>>()).narrowed(x.dtype()))
}

/// The input with its channels last, and how the node's windows slide over it.
fn pooled<'b>(n: &Onnx<'_, 'b>) -> Result<(Tensor<'b>, Vec<Slide>)> {
    let x = image(n)?;
    if n.attribute("kernel_shape").is_none() {
        decline!("attribute 'kernel_shape' is missing");
    }
    let kernel: Vec<Expr> = window::per_axis(n, "kernel_shape", x.rank() - 2, 1)?.into_iter().map(Expr::from).collect();
    let slides = window::slides(n, &x.shape()[2..], &kernel, n.flag("ceil_mode", false)?)?;
    Ok((x.move_axis(1, x.rank() - 1), slides))
}

fn max_pool<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (x, slides) = pooled(n)?;
    // It orders the indices, an output that is declined.
    n.ignore("storage_order");
    let lowest = x.like(Combine::Max.identity(x.dtype()));
    one(window::windows(x, &slides, lowest).reduce_last(Combine::Max, slides.len()).move_axis(x.rank() - 1, 1))
}

fn average_pool<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (x, slides) = pooled(n)?;
    let count_padding = n.flag("count_include_pad", false)?;
    let sums = window::windows(x, &slides, x.like(0)).widened().reduce_last(Combine::Sum, slides.len());
    let counts = n.b.iota(DType::I32, &sums.shape(), |at| {
        let taps_inside = |(axis, slide): (usize, &Slide)| {
            let (low, high) = match count_padding {
                true => (-&slide.before, x.dim(1 + axis) + &slide.after),
                false => (0.into(), x.dim(1 + axis)),
            };
            let first = slide.position(&at[1 + axis], &0.into());
            let taps_below = |bound: Expr| (bound - &first).div_ceil(slide.dilation).maximum(0).minimum(&slide.kernel);
            taps_below(high) - taps_below(low)
        };
        Expr::product(&slides.iter().enumerate().map(taps_inside).collect::<Vec<_>>())
    });
    one((sums / counts.cast(sums.dtype())).narrowed(x.dtype()).move_axis(x.rank() - 1, 1))
}
