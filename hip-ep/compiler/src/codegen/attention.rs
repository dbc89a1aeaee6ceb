//! Attention. The loops are the templates in `kernels/attention.hip` and `attention_fma.hip`; this writes what they take.

use hip_ep_ir::{DType, Node, Op};
use hip_ep_program::Dialect;
use serde_json::{Value, json};

use super::Fused;
use super::emitter::{Emitter, Local};
use super::scalar::{literal, storage_type};
use super::source::{Frame, Generated};
use super::tile::{fetcher, finisher, templates};
use crate::plan::attention::{Attention, AttentionConfig, padded};
use crate::plan::attention_fma::{FmaAttention, FmaAttentionConfig};

pub fn emit(fused: &Fused<'_>, node: &Node, problem: &Attention, c: &AttentionConfig) -> Generated {
    let layout = problem.layout(fused.hardware(), c);
    let steps = [problem.head_dim, problem.value_dim].map(padded);
    let e = call(fused, node, problem, (steps, problem.vector), [json!(c), json!(layout)]);
    e.finish(Frame {
        templates: templates(fused, [blocks(fused), include_str!("../kernels/attention.hip")]),
        occupancy: c.occupancy,
        lds_bytes: layout.lds.bytes,
        ..Frame::new(stem(problem), layout.threads, problem.workgroups(c))
    })
}

pub fn emit_fma(fused: &Fused<'_>, node: &Node, problem: &FmaAttention, c: &FmaAttentionConfig) -> Generated {
    let layout = problem.layout(c);
    let steps = [layout.k, layout.v].map(|tile| tile.row_bytes / 4);
    call(fused, node, &problem.0, (steps, layout.vector), [json!(c), json!(layout)]).finish(Frame {
        templates: templates(fused, [include_str!("../kernels/attention_fma.hip")]),
        lds_bytes: layout.lds_bytes,
        ..Frame::new(stem(&problem.0), c.threads, problem.workgroups(c))
    })
}

/// The template that says where a product's result lies, and makes it the operand of another.
pub fn blocks(fused: &Fused<'_>) -> &'static str {
    match fused.hardware().dialect {
        Dialect::Hip => include_str!("../kernels/attention_amd.hip"),
        Dialect::Cuda => include_str!("../kernels/attention_nvidia.hip"),
    }
}

fn stem(problem: &Attention) -> String {
    format!("attention_{}_{}", storage_type(problem.dtype), problem.head_dim)
}

/// A body that calls `attend`. It fetches so many columns of keys and of values at a step, and finishes a `vector`.
fn call<'k, 'g>(
    fused: &'k Fused<'g>,
    node: &Node,
    problem: &Attention,
    ([key_step, value_step], vector): ([i64; 2], i64),
    [config, layout]: [Value; 2],
) -> Emitter<'k, 'g> {
    let Op::Attention { scale, softcap, zero_nan, .. } = node.op else { unreachable!("only attention comes here") };
    let (space, &Attention { head_dim, value_dim, ranged, .. }) = (&fused.kernel.space, problem);

    let mut e = Emitter::new(fused);
    for (name, operand, step) in [("fetch_q", 0, key_step), ("fetch_k", 1, key_step), ("fetch_v", 2, value_step)] {
        fetcher(&mut e, name, node.inputs[operand], step);
    }
    e.accessor("bias", node.inputs[3], problem.bias_vector);
    for (name, operand) in [("first", 4), ("end", 5), ("sink", 6)] {
        e.accessor(name, node.inputs[operand], 1);
    }
    let number = |value: f32| literal(DType::F32, f64::from(value).into());
    let biased = e.literal(node.inputs[3]).is_none_or(|bias| bias.to_f64() != 0.0);
    // Without a bias, scores are compared as they are, and their scale joins the factor of the exponential.
    let is_bare = problem.dtype.is_half() && !biased && softcap == 0.0 && (1e-6..1e6).contains(&scale);
    let unit = match problem.dtype.is_half() {
        true => format!("{}, ", number(if is_bare { scale } else { 1.0 })),
        false => String::new(),
    };
    let logit = match softcap {
        _ if is_bare => "score".to_owned(),
        0.0 => format!("score * {}", number(scale)),
        _ => format!("op_tanh(score * {}) * {}", number(scale / softcap), number(softcap)),
    };
    e.line(format!("auto logit = [&](float score) LAMBDA {{ return {logit}; }};"));
    finisher(&mut e, node, vector);
    e.braces("auto finish_row = [&](Index g, Index row, float logarithm) LAMBDA", ";", |e| {
        let at = [e.variable("g", &space[0]), e.variable("row", &space[1]), 0.into()];
        e.bound.insert(node.outputs[1], Local { text: "logarithm".to_owned(), varies: false });
        e.store(fused.result(node.outputs[1]), &at, None);
    });

    let ty = storage_type(problem.dtype);
    let given =
        json!({ "element": ty, "head_dim": head_dim, "value_dim": value_dim, "ranged": ranged, "zero_nan": zero_nan });
    e.declare_config(
        "AttentionConfig",
        &[given, json!({ "biased": biased, "bias_vector": problem.bias_vector }), config, layout],
    );
    let sizes =
        [&problem.groups, &problem.splits, &problem.queries, &problem.keys].map(|size| e.index(size)).join(", ");
    e.line(format!("attend<AttentionConfig, Index>({sizes},"));
    e.line(format!("    fetch_q, fetch_k, fetch_v, {unit}logit, bias, first, end, sink, finish, finish_row);"));
    e
}
