//! Operators that write into a copy of a tensor at places that data names.

use hip_ep_ir::{Combine, Expr};

use super::indexing::{check_elements, replaced};
use super::{Family, Lowered};
use crate::lower::{Onnx, Result, Tensor, decline, ensure};

pub const OPERATORS: Family =
    &[("Scatter", scatter_elements), ("ScatterElements", scatter_elements), ("ScatterND", scatter_nd)];

fn reduction(n: &Onnx<'_, '_>) -> Result<Option<Combine>> {
    Ok(match n.string("reduction", "none")? {
        "none" => None,
        "add" => Some(Combine::Sum),
        "mul" => Some(Combine::Product),
        "max" => Some(Combine::Max),
        "min" => Some(Combine::Min),
        other => decline!("reduction '{other}' is not supported"),
    })
}

fn scatter_elements<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (data, indices) = (n.input(0)?, n.input(1)?);
    let axis = n.axis(0, data.rank())?;
    check_elements(data, axis, indices)?;
    let updates = n.input(2)?.expect_shape(&indices.shape(), "the updates");
    let index = |at: &[Expr], values: &[Expr]| replaced(at, axis, &values[0]);
    Ok(Tensor::scatter(&[data], &[updates], reduction(n)?, &[(indices, data.dim(axis))], index))
}

fn scatter_nd<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let (data, indices) = (n.input(0)?, n.input(1)?);
    let Some((depth, outer)) = indices.shape().split_last().map(|(last, outer)| (last.as_const(), outer.to_vec()))
    else {
        decline!("its indices are a scalar");
    };
    let Some(depth) = depth.map(|depth| depth as usize) else { decline!("the length of its indices is dynamic") };
    ensure!(depth <= data.rank(), "its indices are longer than its data's rank");
    let shape = [&outer, &data.shape()[depth..]].concat();
    let updates = n.input(2)?.expect_shape(&shape, "the updates");
    let component = |axis: usize| {
        (indices.view(&shape, |at| [&at[..outer.len()], &[(axis as i64).into()]].concat()), data.dim(axis))
    };
    let components: Vec<_> = (0..depth).map(component).collect();
    let index = |at: &[Expr], values: &[Expr]| [values, &at[outer.len()..]].concat();
    Ok(Tensor::scatter(&[data], &[updates], reduction(n)?, &components, index))
}
