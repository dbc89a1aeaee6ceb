//! Scans, sorts, merges and suppression along rows. Their loops are the templates in `kernels/ordered.hip`.

use hip_ep_ir::{Combine, Expr, Node};
use serde::Serialize;
use serde_json::json;

use super::Fused;
use super::emitter::{Emitter, Local};
use super::scalar::{apply, compute_type, literal};
use super::source::{Frame, Generated};
use crate::plan::ordered::{ItemsConfig, OrderedConfig};

/// Finishes a kernel by calling the template that its frame is named for, with `arguments` last.
fn call(mut e: Emitter<'_, '_>, frame: Frame, config: &impl Serialize, arguments: &str) -> Generated {
    let space = &e.fused.kernel.space;
    let (rows, columns) = (e.index(&space[0]), e.index(&space[1]));
    e.declare_config("OrderedConfig", &[json!(config)]);
    e.line(format!("{}_rows<OrderedConfig, Index>({rows}, {columns}, {arguments});", frame.stem));
    e.finish(Frame { templates: vec![include_str!("../kernels/ordered.hip")], ..frame })
}

fn in_teams(fused: &Fused<'_>, stem: &str, config: &OrderedConfig) -> Frame {
    Frame::new(stem, config.threads, fused.kernel.space[0].div_ceil(config.threads / config.team))
}

pub fn scan(fused: &Fused<'_>, node: &Node, combine: Combine, config: &OrderedConfig) -> Generated {
    let (space, dtype) = (&fused.kernel.space, fused.ty(node.outputs[0]).dtype);
    let (mut e, ty) = (Emitter::new(fused), compute_type(dtype));
    e.accessor("element", node.inputs[0], 1);
    e.line(format!(
        "auto fold = [&]({ty} a, {ty} b) {{ return {}; }};",
        apply(combine.op(), &["a", "b"], dtype, dtype)
    ));
    e.braces(&format!("auto finish = [&](Index row, Index column, {ty} sum) LAMBDA"), ";", |e| {
        let at = [e.variable("row", &space[0]), e.variable("column", &space[1])];
        e.bound.insert(node.outputs[0], Local { text: "sum".to_owned(), varies: false });
        e.store(0..fused.node.outputs.len(), &at, None);
    });
    call(
        e,
        in_teams(fused, "scan", config),
        config,
        &format!("{}, element, fold, finish", literal(dtype, combine.identity(dtype))),
    )
}

pub fn sort(fused: &Fused<'_>, node: &Node, descending: bool, config: &OrderedConfig) -> Generated {
    let mut e = Emitter::new(fused);
    e.accessor("key", node.inputs[0], 1);
    call(e, in_teams(fused, "sort", config), config, &format!("{descending}, key, out0"))
}

pub fn merge(fused: &Fused<'_>, node: &Node, descending: bool, run: &Expr, config: &ItemsConfig) -> Generated {
    let (space, mut e) = (&fused.kernel.space, Emitter::new(fused));
    e.accessor("key", node.inputs[0], 1);
    let run = e.index(&run.minimum(&space[1]).maximum(1));
    let workgroups = (&space[0] * space[1].div_ceil(config.items)).div_ceil(config.threads);
    let arguments = format!("{run}, {descending}, key, out0");
    call(e, Frame::new("merge", config.threads, workgroups), config, &arguments)
}

pub fn suppress(fused: &Fused<'_>, node: &Node, config: &ItemsConfig) -> Generated {
    let mut e = Emitter::new(fused);
    e.accessor("candidate", node.inputs[0], 1);
    e.accessor("conflict", node.inputs[1], 1);
    call(e, Frame::new("suppress", config.threads, fused.kernel.space[0].clone()), config, "candidate, conflict, out0")
}
