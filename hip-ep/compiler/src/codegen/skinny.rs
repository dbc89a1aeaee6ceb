//! A few rows times quantised weights, on matrix cores. The loop is the template in `kernels/skinny.hip`.

use hip_ep_ir::{Expr, Node};
use serde_json::json;

use super::Fused;
use super::emitter::Emitter;
use super::gemm::given;
use super::scalar::storage_type;
use super::source::{Frame, Generated};
use super::tile::{finisher, templates};
use crate::plan::div_ceil;
use crate::plan::gemm::Gemm;
use crate::plan::gemv::{TILE_COLUMNS, TURN_UNITS};
use crate::plan::skinny::SkinnyConfig;
use crate::plan::tile::CHUNK_BYTES;

pub fn emit(fused: &Fused<'_>, node: &Node, problem: &Gemm, c: &SkinnyConfig) -> Generated {
    let (layout, q) = (problem.skinny_layout(fused.hardware(), c), problem.quantized.expect("they are quantised"));
    let mut e = Emitter::for_product(fused);
    e.accessor("activations", node.inputs[0], CHUNK_BYTES / problem.element_bytes());
    // By group, tile, column in it, turn, unit in that and run, each address is a plain sum.
    let mut extents = vec![problem.groups.clone(), problem.n.div_ceil(TILE_COLUMNS)];
    extents.extend([TILE_COLUMNS, div_ceil(layout.units, TURN_UNITS), TURN_UNITS, layout.runs].map(Expr::from));
    let place = |at: &[Expr], last: Expr| vec![at[0].clone(), &at[1] * TILE_COLUMNS + &at[2], last];
    let unit = |at: &[Expr]| &at[3] * TURN_UNITS + &at[4];
    e.accessor_by("words", node.inputs[1], 4, &extents[..5], |at| place(at, unit(at) * 4));
    for (name, operand) in [("scale", node.inputs[2]), ("zero", node.inputs[3])] {
        let block = |at: &[Expr]| (unit(at) * (8 * CHUNK_BYTES / q.bits)).div_floor(q.block_size) + &at[5];
        e.accessor_by(name, operand, 1, &extents, |at| place(at, block(at)));
    }
    finisher(&mut e, node, problem.ways);

    let given = given(&mut e, node, problem);
    e.declare_config("SkinnyConfig", &[given, json!({ "bits": q.bits, "floats": q.floats }), json!(c), json!(layout)]);
    let sizes = [&problem.groups, &problem.m].map(|size| e.index(size)).join(", ");
    e.line(format!("skinny<SkinnyConfig, Index>({sizes}, enter, activations, words, scale, zero, finish);"));
    let name = format!("skinny_{}_{}x{}", storage_type(problem.dtype), c.block_m, c.block_n);
    e.finish(Frame {
        templates: templates(
            fused,
            [include_str!("../kernels/gemm_quantized.hip"), include_str!("../kernels/skinny.hip")],
        ),
        occupancy: c.occupancy,
        lds_bytes: layout.lds_bytes,
        awaits: true,
        ..Frame::new(name, layout.threads, problem.workgroups(c.block_m, c.block_n))
    })
}
