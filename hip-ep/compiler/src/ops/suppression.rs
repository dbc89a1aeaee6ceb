//! `NonMaxSuppression`: each turn of a loop picks the best remaining box of every image and class at once.

use hip_ep_ir::{Combine, DType};

use super::compact::{coordinates, offsets_of};
use super::indexing::take;
use super::ordering::first_extreme;
use super::{Family, Lowered, one};
use crate::lower::{Onnx, Tensor, Turn};

pub const OPERATORS: Family = &[("NonMaxSuppression", non_max_suppression)];

/// The low and the high edge of boxes on each of two axes.
type Edges<'b> = [[Tensor<'b>; 2]; 2];

/// The intersection over the union; zero for boxes without area.
fn overlap<'b>(a: Edges<'b>, b: Edges<'b>) -> Tensor<'b> {
    let area = |[rows, columns]: Edges<'b>| (rows[1] - rows[0]).max(0) * (columns[1] - columns[0]).max(0);
    let shared = area([0, 1].map(|axis| [a[axis][0].max(b[axis][0]), a[axis][1].min(b[axis][1])]));
    shared.greater(0).select(shared / (area(a) + area(b) - shared), 0)
}

fn non_max_suppression<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (scores, centered) = (n.input(1)?, n.flag("center_point_box", false)?);
    let [images, classes, count] = scores.dims()?;
    let boxes = n.input(0)?.expect_shape(&[images.clone(), count.clone(), 4.into()], "the boxes");
    let most = n.scalar(2).map_or(Ok(0.into()), Tensor::int)?.minimum(&count).maximum(0);
    let threshold = n.scalar(3).unwrap_or_else(|| boxes.like(0));
    let eligible = n.scalar(4).map_or(scores.equal(scores), |least| scores.greater(least));
    let edges: Edges<'b> = [0, 1].map(|axis| {
        let [p, q] = [axis, axis + 2].map(|column| boxes.pick(2, column).unsqueeze(1));
        if centered { [p - q / 2, p + q / 2] } else { [p.min(q), p.max(q)] }
    });

    let picks = n.b.repeat(Some(most), 1.into(), &[eligible], |_, remaining| {
        let remaining = remaining[0];
        let best = first_extreme(scores, true, Some(remaining)).unsqueeze(2);
        let of_best = |edge: Tensor<'b>| {
            edge.gather(&best.shape(), &[(best, count.clone())], |at, best| {
                vec![at[0].clone(), 0.into(), best[0].clone()]
            })
        };
        let suppressed = overlap(edges, edges.map(|pair| pair.map(of_best))).greater(threshold);
        let left = remaining.and(!suppressed.or(best.equal(n.b.counting(DType::I32, &count))));
        let pick = remaining.reduce(Combine::Max, &[2]).select(best, -1).pick(2, 0);
        Ok(Turn { carried: vec![left], stacked: vec![pick], again: left.reduce_last(Combine::Max, 3).int()? })
    })?[1]
        .move_axis(0, 2);
    let offsets = offsets_of(picks.at_least(0))?;
    let rows = coordinates(offsets, &[images, classes, picks.dim(2)]).slice(0, 0, 2);
    let chosen = take(picks.reshape(&[picks.count()]), 0, offsets).cast(DType::I64).unsqueeze(0);
    one(n.b.concat(&[rows, chosen], 0).transpose(&[1, 0]))
}
