//! A few rows times quantised weights. The loop is the template in `kernels/gemv.hip`; this writes what it takes.

use hip_ep_ir::{Expr, Node};
use serde_json::json;

use super::emitter::Emitter;
use super::gemm::given;
use super::scalar::storage_type;
use super::source::{Frame, Generated};
use super::tile::finisher;
use super::{Fused, describe, rows};
use crate::plan::gemm::Gemm;
use crate::plan::gemv::{GemvConfig, TILE_COLUMNS, TURN_UNITS};
use crate::plan::rows::RowsConfig;
use crate::plan::tile::CHUNK_BYTES;

pub fn emit(fused: &Fused<'_>, node: &Node, problem: &Gemm, c: &GemvConfig) -> Generated {
    let (layout, q) = (problem.gemv_layout(fused.hardware(), c), problem.quantized.expect("the weights are quantised"));
    let (ty, width) = (storage_type(problem.dtype), CHUNK_BYTES / problem.element_bytes());
    let mut e = Emitter::for_product(fused);
    match (fused.absorbed.filter(|_| c.block_m == 1), layout.staged_chunks) {
        (Some(producer), _) => {
            let row = describe::rows(producer);
            let team = RowsConfig { vector: row.vector, team: layout.threads, threads: layout.threads };
            let call =
                e.absorb(rows::body(producer, &team, &row.layout(fused.hardware(), &team), true), layout.threads);
            e.line(format!("auto prepare = [&](Index, auto) LAMBDA {{ {call}; barrier(); }};"));
            e.accessor("activations", node.inputs[0], width);
        }
        (None, 0) => {
            e.line("auto prepare = [&](Index, auto) LAMBDA {};");
            e.accessor("activations", node.inputs[0], width);
        }
        (None, chunks) => {
            e.accessor("row", node.inputs[0], width);
            e.line(format!("SHARED Pack<{ty}, {width}> staged[{}][{chunks}];", c.block_m));
            e.line(
                "auto prepare = [&](Index g, auto row_of) LAMBDA { stage_rows<GemvConfig>(staged, g, row_of, row); };",
            );
            e.line(format!(
                "auto activations = [&](Index, Index row, Index at) LAMBDA {{ return load_pack<{width}>(staged[row][at].at); }};"
            ));
        }
    }
    // By group, tile, column in it, slice, turn in it, unit in that and run, each address is a plain sum.
    let mut extents = vec![problem.groups.clone(), problem.n.div_ceil(TILE_COLUMNS)];
    extents.extend([TILE_COLUMNS, layout.slices, c.unroll_k, TURN_UNITS, layout.runs].map(Expr::from));
    let place = |at: &[Expr], last: Expr| vec![at[0].clone(), &at[1] * TILE_COLUMNS + &at[2], last];
    let unit = |at: &[Expr]| (&at[3] * c.unroll_k + &at[4]) * TURN_UNITS + &at[5];
    e.accessor_by("words", node.inputs[1], 4, &extents[..6], |at| place(at, unit(at) * 4));
    for (name, operand) in [("scale", node.inputs[2]), ("zero", node.inputs[3])] {
        let block = |at: &[Expr]| (unit(at) * (8 * CHUNK_BYTES / q.bits)).div_floor(q.block_size) + &at[6];
        e.accessor_by(name, operand, 1, &extents, |at| place(at, block(at)));
    }
    finisher(&mut e, node, problem.ways);

    let given = given(&mut e, node, problem);
    e.declare_config(
        "GemvConfig",
        &[given, json!({ "bits": q.bits, "floats": q.floats, "ways": problem.ways }), json!(c), json!(layout)],
    );
    let sizes = [&problem.groups, &problem.m].map(|size| e.index(size)).join(", ");
    e.line(format!("gemv<GemvConfig, Index>({sizes}, enter, prepare, activations, words, scale, zero, finish);"));
    let frame =
        Frame::new(format!("gemv_{ty}_{}", c.block_m), layout.threads, problem.workgroups(c.block_m, c.block_n));
    e.finish(Frame {
        templates: vec![include_str!("../kernels/gemv.hip")],
        occupancy: c.occupancy,
        awaits: true,
        ..frame
    })
}
