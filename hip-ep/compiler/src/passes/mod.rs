//! The passes, by name, and the order in which they run.

mod attention;
mod bytes;
mod canonicalize;
mod concat;
mod cse;
mod dce;
mod mask;
mod pack;
mod precision;
mod rewrite;
mod selection;
mod siblings;
mod split;
mod split_depth;

use hip_ep_ir::{Graph, Op};

pub use self::rewrite::{Rewriter, rewrite};
use crate::{Error, Options, Registry, fuse};

/// The one pass that a [`Registry`] runs itself, with its own operators.
pub(crate) const LOWERING: &str = "convert-onnx-to-hip";

#[derive(Clone, Copy)]
pub struct Pass {
    pub name: &'static str,
    pub summary: &'static str,
    pub run: fn(&mut Graph, &Options) -> Result<(), Error>,
}

pub const ALL: &[Pass] = &[
    Pass {
        name: LOWERING,
        summary: "Lower ONNX operators to primitives, keeping shape arithmetic on the host",
        run: |graph, options| Registry::built_in().run_pass(LOWERING, graph, options),
    },
    Pass {
        name: "canonicalize",
        summary: "Merge chains of views and drop those that change nothing",
        run: |graph, _| infallible(graph, canonicalize::run),
    },
    Pass { name: "cse", summary: "Compute equal values once", run: |graph, _| infallible(graph, cse::run) },
    Pass { name: "dce", summary: "Remove nodes whose results are unused", run: |graph, _| infallible(graph, dce::run) },
    Pass {
        name: "hip-form-attention",
        summary: "Replace a product, a softmax and a product with one attention primitive",
        run: |graph, _| infallible(graph, attention::run),
    },
    Pass {
        name: "hip-mask-selections",
        summary: "Compute y[mask] = f(x[mask]) for every element, so that the host need not wait for their number",
        run: |graph, _| infallible(graph, mask::run),
    },
    Pass {
        name: "hip-read-concats",
        summary: "Let convolutions read the parts of a concatenation of channels where they lie",
        run: |graph, _| infallible(graph, concat::run),
    },
    Pass {
        name: "hip-merge-siblings",
        summary: "Merge products of one matrix with several weights into one wider product",
        run: |graph, _| infallible(graph, siblings::run),
    },
    Pass {
        name: "hip-multiply-bytes",
        summary: "Multiply 8-bit integers as they are, and apply their zero points and scales to the sums",
        run: |graph, _| infallible(graph, bytes::run),
    },
    Pass {
        name: "hip-mix-precision",
        summary: "Round the float32 operands of products and attention to a half type, where the graph allows that",
        run: |graph, _| infallible(graph, precision::run),
    },
    Pass {
        name: "hip-split-reductions",
        summary: "Reduce or scan a few long rows in steps, to use the whole chip and read memory in order",
        run: |graph, _| infallible(graph, split::run),
    },
    Pass {
        name: "hip-pack-weights",
        summary: "Lay out the constant operands of contractions as their kernels read them",
        run: |graph, _| infallible(graph, pack::run),
    },
    Pass {
        name: "hip-split-depth",
        summary: "Compute a deep product with few tiles in parts, which the kernel after it adds",
        run: |graph, options| infallible(graph, |graph| split_depth::run(graph, options.planner())),
    },
    Pass {
        name: "hip-fuse",
        summary: "Gather primitives into kernels and choose each buffer's layout",
        run: |graph, _| on_primitives(graph, fuse::run),
    },
];

pub const PIPELINE: &[&str] = &[
    "convert-onnx-to-hip",
    "canonicalize",
    "hip-mask-selections",
    "hip-form-attention",
    "hip-read-concats",
    "cse",
    "dce",
    "hip-merge-siblings",
    "hip-multiply-bytes",
    "hip-mix-precision",
    "hip-split-reductions",
    "hip-pack-weights",
    "hip-split-depth",
    "dce",
    "hip-fuse",
];

pub fn find(name: &str) -> Option<&'static Pass> {
    ALL.iter().find(|pass| pass.name == name)
}

fn infallible(graph: &mut Graph, run: impl FnOnce(&mut Graph)) -> Result<(), Error> {
    run(graph);
    Ok(())
}

/// Runs a pass that needs lowered, unfused primitives. A graph that is already fused is left as it is.
fn on_primitives(graph: &mut Graph, run: fn(&mut Graph)) -> Result<(), Error> {
    let (mut onnx, mut fused) = (None, false);
    graph.body.walk_mut(&mut |node| match &node.op {
        Op::Onnx(op) => onnx = Some(op.name.clone()),
        Op::Kernel(_) => fused = true,
        _ => {}
    });
    match onnx {
        Some(name) => Err(Error::Unsupported(format!("onnx.{name} is not lowered: run convert-onnx-to-hip first"))),
        None if fused => Ok(()),
        None => infallible(graph, run),
    }
}
