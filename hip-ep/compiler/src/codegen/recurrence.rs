//! Linear attention. The loops are the templates in `kernels/recurrence_fma.hip` and `recurrence_mma.hip`; this writes
//! what they take.

use hip_ep_ir::{Expr, Node, Op, ValueId};
use hip_ep_program::Buffer;
use serde_json::json;

use super::emitter::{Emitter, Local};
use super::scalar::storage_type;
use super::source::{Frame, Generated};
use super::tile::{finisher, templates};
use super::{Fused, attention};
use crate::plan::recurrence::{Recurrence, RecurrenceConfig};

pub fn emit(fused: &Fused<'_>, node: &Node, problem: &Recurrence, c: &RecurrenceConfig) -> Generated {
    let Op::Recurrence { transposed, .. } = node.op else { unreachable!("only a recurrence comes here") };
    let Recurrence { groups, heads, tokens, value_dim, head_dim, sharing, delta, per_key, .. } = problem;
    let layout = problem.layout(fused.hardware(), c);
    let (vector, columns, shared) = (layout.vector, layout.columns, include_str!("../kernels/recurrence.hip"));
    // The elements of the state that a thread moves at once.
    let (run, stem, templates) = match c {
        RecurrenceConfig::Fma { .. } => {
            let run = if transposed { vector.min(4) } else { columns };
            (run, "recurrence", vec![shared, include_str!("../kernels/recurrence_fma.hip")])
        }
        RecurrenceConfig::Mma { .. } => {
            let own = [attention::blocks(fused), shared, include_str!("../kernels/recurrence_mma.hip")];
            (1, "recurrence_mma", templates(fused, own))
        }
    };
    let mut e = Emitter::new(fused);
    let decays = if *per_key { vector } else { 1 };
    let accessors = [
        ("query", vector),
        ("key", vector),
        ("value", columns),
        ("decay", decays),
        ("rate", 1),
        ("past", run),
        ("bound", 1),
    ];
    accessors.into_iter().zip(&node.inputs).for_each(|((name, width), &operand)| e.accessor(name, operand, width));
    let length = e.index(tokens);
    if node.inputs.len() < accessors.len() {
        e.line(format!("auto bound = [&](Index at) LAMBDA {{ return Pack<Index, 1>{{{{at * ({length})}}}}; }};"));
    }
    finisher(&mut e, node, columns);
    e.braces("auto present = [&](Index g, Index row, Index item, const float* run) LAMBDA", ";", |e| {
        let Some(result) = fused.result(node.outputs[1]) else { return };
        let shape = &fused.ty(node.inputs[5]).shape;
        let (g, row) = (e.variable("g", &shape[0]), e.variable("row", &shape[1]));
        let at = [g, row, e.variable("item", shape[2].div_floor(run)) * run + e.vector(run)];
        let element = Local { text: if run > 1 { "run[e]" } else { "run[0]" }.to_owned(), varies: run > 1 };
        let at = Expr::reshape(&at, shape, &fused.ty(node.outputs[1]).shape);
        e.write(result, &fused.kernel.stores[result].layout.at(&at), &element);
    });

    let element = storage_type(fused.ty(node.inputs[1]).dtype);
    let given = json!({
        "element": element, "head_dim": head_dim, "sharing": sharing, "delta": delta, "per_key": per_key,
        "transposed": transposed,
    });
    e.declare_config("RecurrenceConfig", &[given, json!(layout)]);
    let sizes = [groups, heads, tokens, value_dim].map(|size| e.index(size)).join(", ");
    e.line(format!("recur<RecurrenceConfig, Index>({sizes},"));
    e.line("    bound, query, key, value, decay, rate, past, finish, present);");
    let frame = Frame::new(stem, layout.threads, groups * value_dim.div_ceil(layout.block_n));
    e.finish(Frame { templates, lds_bytes: layout.lds_bytes, ..frame })
}

/// The buffers of the first state and of the last, if they can be one: each thread writes just what it has read.
pub fn in_place(fused: &Fused<'_>) -> Option<[Buffer; 2]> {
    let node = fused.nodes().iter().find(|node| matches!(node.op, Op::Recurrence { .. }))?;
    let (first, result) = (fused.ty(node.inputs[5]), fused.result(node.outputs[1])?);
    let (at, last) = (Expr::coordinates(&first.shape), fused.ty(node.outputs[1]));
    let source = Emitter::new(fused).locate(node.inputs[5], &at)?;
    let written = fused.kernel.stores[result].layout.at(&Expr::reshape(&at, &first.shape, &last.shape));
    let uses =
        |value: &ValueId| fused.nodes().iter().flat_map(|node| &node.inputs).filter(|&used| used == value).count();
    let mut views = std::iter::successors(Some(node.inputs[5]), |value| Some(fused.definitions.get(value)?.inputs[0]));
    let is_same = first.dtype == last.dtype && source.present.is(1) && source.address == written;
    (is_same && views.all(|value| uses(&value) == 1))
        .then(|| [source.operand, fused.node.inputs.len() + result].map(|position| fused.buffers[position]))
}
