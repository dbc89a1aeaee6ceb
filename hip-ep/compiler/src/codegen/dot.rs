//! A few rows times a few long columns. The kernel is the template in `kernels/dot.hip`.

use hip_ep_ir::Node;
use serde_json::json;

use super::Fused;
use super::emitter::Emitter;
use super::gemm::given;
use super::scalar::storage_type;
use super::source::{Frame, Generated};
use super::tile::finisher;
use crate::plan::dot::DotConfig;
use crate::plan::gemm::Gemm;
use crate::plan::tile::CHUNK_BYTES;

pub fn emit(fused: &Fused<'_>, node: &Node, problem: &Gemm, c: &DotConfig) -> Generated {
    let mut e = Emitter::for_product(fused);
    for (name, &operand) in ["a", "b"].into_iter().zip(&node.inputs) {
        e.accessor(name, operand, CHUNK_BYTES / problem.element_bytes());
    }
    finisher(&mut e, node, problem.ways);

    let given = given(&mut e, node, problem);
    e.declare_config("DotConfig", &[given, json!({ "ways": problem.ways, "chunks": problem.dot_chunks() }), json!(c)]);
    let items = &fused.kernel.space[2];
    let sizes = [&problem.m, items].map(|size| e.index(size)).join(", ");
    e.line(format!("dot<DotConfig, Index>({sizes}, enter, a, b, finish);"));
    let frame = Frame::new(format!("dot_{}", storage_type(problem.dtype)), c.threads, &problem.m * items);
    e.finish(Frame { templates: vec![include_str!("../kernels/dot.hip")], awaits: true, ..frame })
}
