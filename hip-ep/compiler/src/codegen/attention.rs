//! Attention. The loop is the template in `kernels/attention.hip`; this writes the functions that it takes.

use hip_ep_ir::{DType, Node, Op};
use hip_ep_program::Vendor;

use super::Fused;
use super::contract::{fetcher, finisher, with_tiles};
use super::emitter::{Emitter, Local};
use super::scalar::{literal, storage_type};
use super::source::{Generated, Shape};

/// A workgroup's queries: sixteen to each of four waves.
const QUERIES: i64 = 64;

pub fn generate(fused: &Fused<'_>, node: &Node) -> Vec<Generated> {
    let Op::Attention { scale, softcap, zero_nan } = node.op else { unreachable!("only attention comes here") };
    let (space, q, v) = (&fused.kernel.space, fused.ty(node.inputs[0]), fused.ty(node.inputs[2]));
    let [depth, width] = [q, v].map(|ty| ty.shape[2].eval(&[]));
    let [padded_depth, padded_width] = [depth, width].map(|size| (size.max(32) as u64).next_power_of_two() as i64);

    let mut e = Emitter::new(fused);
    for (name, operand, padded) in
        [("fetch_q", 0, padded_depth), ("fetch_k", 1, padded_depth), ("fetch_v", 2, padded_width)]
    {
        fetcher(&mut e, name, node.inputs[operand], padded);
    }
    for (name, operand) in [("bias", 3), ("first", 4), ("end", 5), ("sink", 6)] {
        e.accessor(name, node.inputs[operand], 1);
    }
    let number = |value: f32| literal(DType::F32, f64::from(value).into());
    let logit = match softcap {
        0.0 => format!("score * {}", number(scale)),
        _ => format!("op_tanh(score * {}) * {}", number(scale / softcap), number(softcap)),
    };
    e.line(format!("auto logit = [&](float score) LAMBDA {{ return {logit}; }};"));
    let lanes = finisher(&mut e, node, 8);
    e.braces("auto finish_row = [&](Index g, Index row, float logarithm) LAMBDA", ";", |e| {
        let at = [e.variable("g", &space[0]), e.variable("row", &space[1]), 0.into()];
        e.bound.insert(node.outputs[1], Local { text: "logarithm".to_owned(), varies: false });
        e.store(fused.result(node.outputs[1]), &at, None);
    });

    let (template, room) = match fused.target.vendor() {
        Vendor::Amd => (include_str!("../kernels/attention_amd.hip"), 64 << 10),
        Vendor::Nvidia => (include_str!("../kernels/attention_nvidia.hip"), 96 << 10),
    };
    let bytes = |keys: i64, stages: i64| (QUERIES * padded_depth + stages * keys * (padded_depth + padded_width)) * 2;
    let fitting = [(64, 2), (32, 2)].into_iter().find(|&(keys, stages)| bytes(keys, stages) < room);
    let (keys, stages) = fitting.unwrap_or((32, 1));
    let spilled_rows = if padded_width > 128 { QUERIES / 2 } else { QUERIES };
    let bytes = bytes(keys, stages).max(spilled_rows * (padded_width + 8) * 4);
    let ranged = e.literal(node.inputs[4]).is_none() || e.literal(node.inputs[5]).is_none();
    let ty = storage_type(q.dtype);
    let engine = format!("AttentionEngine<{ty}, {depth}, {padded_depth}, {width}, {padded_width}, {keys}>");
    let parts = space[0].div_floor(&q.shape[0]);
    let sizes = [&q.shape[0], &parts, &space[1], &v.shape[1]].map(|size| e.index(size)).join(", ");
    e.line(format!("attend<{engine}, {stages}, {lanes}, {ranged}, {zero_nan}, {bytes}, Index>("));
    e.line(format!("    {sizes}, fetch_q, fetch_k, fetch_v, logit, bias, first, end, sink, finish, finish_row);"));

    let shape = Shape::new(format!("attention_{ty}_{depth}"), 2 * QUERIES, &space[0] * space[1].div_ceil(QUERIES));
    // Narrow heads leave room in shared memory for a third workgroup.
    let shape = Shape { resident: if padded_depth.max(padded_width) <= 64 { 3 } else { 1 }, ..shape };
    vec![e.finish(with_tiles(fused, shape, bytes, [template, include_str!("../kernels/attention.hip")]))]
}
