//! Linear attention. The loop is the template in `kernels/recurrence.hip`; this writes the functions that it takes.

use hip_ep_ir::Node;

use super::Fused;
use super::contract::finisher;
use super::emitter::{Emitter, Local};
use super::source::{Generated, Shape};

const THREADS: i64 = 64;
/// The threads that share a column of the state.
const TEAM: i64 = 4;

pub fn generate(fused: &Fused<'_>, node: &Node, delta: bool) -> Vec<Generated> {
    let (keys, state) = (fused.ty(node.inputs[1]), fused.ty(node.inputs[5]));
    let depth = keys.shape[2].eval(&[]);
    let width = [8, 4, 2].into_iter().find(|width| depth % (width * TEAM) == 0).unwrap_or(1);
    let mut e = Emitter::new(fused);
    let accessors = [("query", width), ("key", width), ("value", 1), ("decay", width), ("rate", 1), ("past", 1)];
    accessors.into_iter().zip(&node.inputs).for_each(|((name, width), &operand)| e.accessor(name, operand, width));
    finisher(&mut e, node, 1);
    e.braces("auto present = [&](Index g, Index row, Index column, float element) LAMBDA", ";", |e| {
        let at: Vec<_> =
            ["g", "row", "column"].into_iter().zip(&state.shape).map(|(name, size)| e.variable(name, size)).collect();
        if let Some(result) = fused.result(node.outputs[1]) {
            let element = Local { text: "element".to_owned(), varies: false };
            e.write(result, &fused.kernel.stores[result].layout.at(&at), &element);
        }
    });
    let (groups, columns) = (&state.shape[0], &state.shape[2]);
    let sharing = fused.kernel.space[1].div_floor(&keys.shape[1]);
    let sizes = [groups, &keys.shape[1], &sharing, columns].map(|size| e.index(size)).join(", ");
    e.line(format!("recur<{depth}, {width}, {TEAM}, {THREADS}, {delta}, Index>("));
    e.line(format!("    {sizes}, query, key, value, decay, rate, past, finish, present);"));
    let shape = Shape::new("recurrence", THREADS, groups * columns.div_ceil(THREADS / TEAM));
    vec![e.finish(Shape { templates: vec![include_str!("../kernels/recurrence.hip")], ..shape })]
}
