//! Depthwise convolution. The loop is the template in `kernels/depthwise.hip`; this writes what it takes.

use hip_ep_ir::{Expr, Node, Op, Window};
use serde_json::json;

use super::emitter::{Emitter, Local};
use super::scalar::compute_type;
use super::source::{Frame, Generated};
use super::{Fused, describe};
use crate::plan::depthwise::{Axis, Depthwise, DepthwiseConfig};

fn windows(node: &Node) -> &[Window; 2] {
    let Op::Depthwise(windows) = &node.op else { unreachable!("only depthwise convolutions come here") };
    windows
}

pub fn describe(fused: &Fused<'_>, node: &Node) -> Depthwise {
    let (space, weights) = (&fused.kernel.space, fused.ty(node.inputs[1]));
    let axis = |axis: usize| {
        let Window { stride, dilation, .. } = windows(node)[axis];
        Axis { outputs: space[1 + axis].clone(), taps: weights.shape[axis].eval(&[]), stride, dilation }
    };
    let widest = fused.widest_vector().min(i64::from(128 / weights.dtype.bits()));
    let vector = describe::vectors(&space[3], widest).next().unwrap_or(1);
    let (mut prologue, mut epilogue) = (Emitter::new(fused), Emitter::new(fused));
    prologue.accessor("input", node.inputs[0], vector);
    finisher(&mut epilogue, node, vector);
    Depthwise {
        dtype: weights.dtype,
        batch: space[0].clone(),
        axes: [0, 1].map(axis),
        channels: space[3].eval(&[]),
        vector,
        prologue: describe::work(&prologue),
        epilogue: describe::work(&epilogue),
    }
}

pub fn emit(fused: &Fused<'_>, node: &Node, problem: &Depthwise, config: &DepthwiseConfig) -> Generated {
    let (layout, mut e) = (problem.layout(config), Emitter::new(fused));
    e.accessor("input", node.inputs[0], config.vector);
    e.accessor("weight", node.inputs[1], config.vector);
    finisher(&mut e, node, config.vector);
    e.declare_config("DepthwiseConfig", &[json!({ "channels": problem.channels }), json!(config), json!(layout)]);

    let image = &fused.ty(node.inputs[0]).shape;
    let [rows, columns] = [0, 1].map(|axis| {
        let (Axis { outputs, taps, stride, dilation }, before) = (&problem.axes[axis], &windows(node)[axis].before);
        // A last block overhangs the result, and its last taps the window.
        let overhang = dilation.saturating_mul(stride * config.block_h.max(config.block_w) + 2 * taps);
        e.magnitudes.insert(outputs * *stride + before + overhang);
        [outputs, &image[1 + axis], before].map(|size| format!("(Index)({})", e.index(size))).join(", ")
    });
    e.magnitudes.insert(layout.items.clone());
    let batch = e.index(&problem.batch);
    e.line(format!("const Index axes[2][3] = {{{{{rows}}}, {{{columns}}}}};"));
    e.line(format!("depthwise<DepthwiseConfig, Index>({batch}, axes, input, weight, finish);"));
    let frame = Frame::new("depthwise", config.threads, layout.items.div_ceil(config.threads));
    let occupancy = problem.occupancy(fused.hardware(), config);
    e.finish(Frame { occupancy, templates: vec![include_str!("../kernels/depthwise.hip")], ..frame })
}

/// Writes `finish`, the epilogue on `vector` channels of a pixel. Between its loads and its stores it asks `keep`
/// whether to store.
fn finisher(e: &mut Emitter<'_, '_>, node: &Node, vector: i64) {
    let fused = e.fused;
    let (space, ty) = (&fused.kernel.space, compute_type(fused.ty(node.outputs[0]).dtype));
    let head =
        format!("auto finish = [&](Index image, Index y, Index x, Index item, const {ty}* acc, auto keep) LAMBDA");
    e.braces(&head, ";", |e| {
        let mut at: Vec<Expr> =
            ["image", "y", "x"].into_iter().zip(space).map(|(name, size)| e.variable(name, size)).collect();
        at.push(e.variable("item", space[3].div_floor(vector)) * vector + e.vector(vector));
        let text = if vector > 1 { "acc[e]" } else { "acc[0]" }.to_owned();
        e.bound.insert(node.outputs[0], Local { text, varies: vector > 1 });
        e.store(0..fused.node.outputs.len(), &at, Some("keep()"));
    });
}
