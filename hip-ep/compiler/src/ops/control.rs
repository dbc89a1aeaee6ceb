//! `If`, `Loop` and `Scan`.

use hip_ep_ir::{DType, Expr};

use super::{Family, Lowered};
use crate::lower::{Onnx, Result, Tensor, Turn, decline, ensure};

pub const OPERATORS: Family =
    &[("If", |n| n.b.branch(n.input(0)?.int()?, |side| n.run_body(side, &[]))), ("Loop", repeat), ("Scan", scan)];

fn repeat<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let limit = n.optional(0).map(Tensor::int).transpose()?;
    let start = n.optional(1).map(Tensor::int).transpose()?.unwrap_or_else(|| 1.into());
    let initial: Vec<Tensor<'b>> = (2..n.input_count()).map(|position| n.input(position)).collect::<Result<_>>()?;
    n.b.repeat(limit, start, &initial, |number, carried| {
        let scalars = [n.b.size(DType::I64, number), n.b.scalar(DType::Bool, 1)];
        let as_declared = (0..2).map(|at| scalars[at].reshape(&vec![1.into(); n.body_input_rank(at)]));
        let results = n.run_body(0, &as_declared.chain(carried.iter().copied()).collect::<Vec<_>>())?;
        ensure!(results.len() > carried.len(), "its body has too few outputs");
        let (carried, stacked) = results[1..].split_at(carried.len());
        Ok(Turn { carried: carried.to_vec(), stacked: stacked.to_vec(), again: results[0].int()? })
    })
}

fn reversed_if(x: Tensor<'_>, backward: i64) -> Tensor<'_> {
    x.view(&x.shape(), |at| [&[if backward != 0 { x.dim(0) - 1 - &at[0] } else { at[0].clone() }], &at[1..]].concat())
}

fn scan<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    ensure!(n.since(9), "the batched form of opset 8 is not supported");
    let inputs = n.inputs()?;
    let Some(states) =
        inputs.len().checked_sub(n.required_int("num_scan_inputs")? as usize).filter(|&s| s < inputs.len())
    else {
        decline!("num_scan_inputs does not fit its inputs");
    };
    let setting =
        |name: &str, position: usize| Ok(n.ints(name)?.and_then(|list| list.get(position).copied()).unwrap_or(0));
    let in_order = |(position, &x): (usize, &Tensor<'b>)| {
        let axis = Onnx::wrap_axis(setting("scan_input_axes", position)?, x.rank())?;
        Ok(reversed_if(x.move_axis(axis, 0), setting("scan_input_directions", position)?))
    };
    let sequences: Vec<Tensor<'b>> = inputs[states..].iter().enumerate().map(in_order).collect::<Result<_>>()?;
    let length = sequences
        .iter()
        .fold(sequences[0].dim(0), |length, x| n.b.same(&length, &x.dim(0), "the lengths of its inputs"));

    let mut results = n.b.repeat(Some(length), 1.into(), &inputs[..states], |number, carried| {
        let element =
            |x: &Tensor<'b>| x.view(&x.shape()[1..], |at: &[Expr]| [std::slice::from_ref(number), at].concat());
        let results =
            n.run_body(0, &carried.iter().copied().chain(sequences.iter().map(element)).collect::<Vec<_>>())?;
        ensure!(results.len() >= states, "its body has too few outputs");
        Ok(Turn { carried: results[..states].to_vec(), stacked: results[states..].to_vec(), again: 1.into() })
    })?;
    n.ignore("scan_output_axes");
    n.ignore("scan_output_directions");
    for (position, result) in results[states..].iter_mut().enumerate() {
        let axis = Onnx::wrap_axis(setting("scan_output_axes", position)?, result.rank())?;
        *result = reversed_if(*result, setting("scan_output_directions", position)?).move_axis(0, axis);
    }
    Ok(results)
}
