//! Products, a tile to a workgroup. The loop is the template in `kernels/gemm.hip`; this writes what it takes.
//!
//! Quantised weights are never expanded in memory: each chunk is expanded on its way into a tile.

use hip_ep_ir::Node;
use itertools::Itertools;
use serde_json::{Value, json};

use super::emitter::Emitter;
use super::scalar::{compute_type, storage_type};
use super::source::{Frame, Generated};
use super::tile::{fetcher, finisher, templates};
use super::{Fused, dot, gemv, patch, skinny};
use crate::plan::gemm::{Gemm, GemmConfig};
use crate::plan::tile::CHUNK_BYTES;

/// Writes `enter`, after the other functions, and returns the constants that every product's template takes.
pub fn given(e: &mut Emitter<'_, '_>, node: &Node, problem: &Gemm) -> Value {
    let looks_up = e.enter(node);
    json!({
        "element": storage_type(problem.dtype),
        "other": storage_type(problem.b_dtype),
        "sum": compute_type(e.fused.ty(node.outputs[0]).dtype),
        "b_constant": problem.b_constant && !looks_up,
        "groups_share_lines": !problem.window.is_empty(),
    })
}

/// The instruction by which four waves multiply 64 rows with so many columns. It names each accumulator.
fn warpgroup_product(ty: &str, columns: i64) -> String {
    let (a, b) = (columns / 2, columns / 2 + 1);
    let sums = (0..a).map(|number| format!("%{number}")).join(", ");
    let blocks = (0..columns / 16).map(|block| format!("ACCUMULATOR(acc[{block}])")).join(", ");
    let text =
        format!("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{ty}.{ty} {{{sums}}}, %{a}, %{b}, 1, 1, 1, 0, 0;");
    let body = format!("asm volatile({text:?} : {blocks} : \"l\"(a), \"l\"(b));");
    format!("\nDEVICE void multiply_tiles(u64 a, u64 b, Accumulator* acc) {{\n  {body}\n}}\n")
}

pub fn emit(fused: &Fused<'_>, node: &Node, problem: &Gemm, config: &GemmConfig) -> Generated {
    let (c, stem, engine, engine_template) = match config {
        GemmConfig::Gemv(config) => return gemv::emit(fused, node, problem, config),
        GemmConfig::Dot(config) => return dot::emit(fused, node, problem, config),
        GemmConfig::Skinny(config) => return skinny::emit(fused, node, problem, config),
        GemmConfig::Patch(config) => return patch::emit(fused, node, problem, config),
        GemmConfig::Fma(c) => (c, "gemm", "FmaEngine", None),
        GemmConfig::Mma(c) => (c, "mma", "MmaEngine", None),
        GemmConfig::Wgmma(c) => (c, "wgmma", "WgmmaEngine", Some(include_str!("../kernels/warpgroup_nvidia.hip"))),
    };
    let (layout, ty) = (problem.layout(fused.hardware(), c), storage_type(problem.dtype));
    let mut constants = json!(layout);
    let mut e = Emitter::for_product(fused);
    if matches!(config, GemmConfig::Wgmma(_)) {
        e.declarations += &warpgroup_product(ty, c.block_n);
    }
    fetcher(&mut e, "fetch_a", node.inputs[0], c.block_k);
    if let Some(q) = &problem.quantized {
        let span = problem.span(q, &layout.b);
        e.accessor("words", node.inputs[1], (span * CHUNK_BYTES / problem.element_bytes() * q.bits / 32).max(1));
        e.accessor("scale", node.inputs[2], 1);
        e.accessor("zero", node.inputs[3], 1);
        let length = e.index(&problem.k);
        e.line(format!("auto fetch_b = quantized_weights<Index>({length}, words, scale, zero);"));
        let packing = [
            ("element", json!(ty)),
            ("bits", json!(q.bits)),
            ("floats", json!(q.floats)),
            ("block_size", json!(q.block_size)),
            ("span", json!(span)),
        ];
        packing.into_iter().for_each(|(name, value)| constants["b"][name] = value);
    } else {
        fetcher(&mut e, "fetch_b", node.inputs[1], c.block_k);
    }
    finisher(&mut e, node, problem.vector);

    let given = given(&mut e, node, problem);
    e.declare_config("GemmConfig", &[given, json!(c), constants]);
    let sizes = [&problem.groups, &problem.m, &problem.n, &problem.k.div_ceil(c.block_k)].map(|size| e.index(size));
    e.line(format!(
        "gemm<GemmConfig, {engine}<GemmConfig>, Index>({}, enter, fetch_a, fetch_b, finish);",
        sizes.join(", ")
    ));

    let weights = problem.quantized.map(|_| include_str!("../kernels/gemm_quantized.hip"));
    let name = format!("{stem}_{ty}_{}x{}", c.block_m, c.block_n);
    e.finish(Frame {
        templates: templates(
            fused,
            weights.into_iter().chain([include_str!("../kernels/gemm.hip")]).chain(engine_template),
        ),
        occupancy: c.occupancy,
        lds_bytes: layout.lds.bytes,
        awaits: true,
        ..Frame::new(name, layout.threads, problem.workgroups(c.block_m, c.block_n))
    })
}
