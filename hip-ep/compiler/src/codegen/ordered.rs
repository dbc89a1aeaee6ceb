//! Scans and sorts along rows. Their loops are the templates in `kernels/ordered.hip`.

use hip_ep_ir::{Combine, Expr, Node};

use super::emitter::{Emitter, Local};
use super::scalar::{apply, compute_type, literal};
use super::source::{Generated, Shape};
use super::{Fused, reachable};

/// Finishes a kernel in which `team` threads share each row, by calling `function` with `arguments` last.
fn call(mut e: Emitter<'_, '_>, function: &str, (condition, team): (Expr, i64), arguments: &str) -> Generated {
    let (space, threads) = (&e.fused.kernel.space, team.max(64));
    let (rows, columns) = (e.index(&space[0]), e.index(&space[1]));
    e.line(format!("{function}_rows<{team}, {threads}, Index>({rows}, {columns}, {arguments});"));
    let shape = Shape::new(function, threads, space[0].div_ceil(threads / team));
    e.finish(Shape { templates: vec![include_str!("../kernels/ordered.hip")], condition, ..shape })
}

pub fn scan(fused: &Fused<'_>, node: &Node, combine: Combine) -> Vec<Generated> {
    let (space, dtype) = (&fused.kernel.space, fused.ty(node.outputs[0]).dtype);
    let variant = |team: (Expr, i64)| {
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
        call(e, "scan", team, &format!("{}, element, fold, finish", literal(dtype, combine.identity(dtype))))
    };
    reachable([(space[1].less_than(256), 1), (1.into(), 256)]).into_iter().map(variant).collect()
}

pub fn sort(fused: &Fused<'_>, node: &Node, descending: bool) -> Vec<Generated> {
    let variant = |team: (Expr, i64)| {
        let mut e = Emitter::new(fused);
        e.accessor("key", node.inputs[0], 1);
        call(e, "sort", team, &format!("{descending}, key, out0"))
    };
    reachable([(fused.kernel.space[1].less_than(1024), 64), (1.into(), 1024)]).into_iter().map(variant).collect()
}
