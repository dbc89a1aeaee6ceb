//! Contractions. The loop is the template in `kernels/contract.hip`; this writes the three functions that it
//! takes: how to fetch 16 bytes of each operand, and what to do with a few finished sums.

use hip_ep_ir::{DType, Expr, Node, ValueId};
use hip_ep_program::Vendor;

use super::emitter::{Access, Emitter, Local};
use super::scalar::{compute_type, storage_type};
use super::source::{Generated, Shape};
use super::tiles::{self, Tile};
use super::values::Arm;
use super::{Fused, divisible};

const AMD: &[&str] = &[TILES, include_str!("../kernels/matrix_amd.hip"), CONTRACT];
const NVIDIA: &[&str] = &[TILES, include_str!("../kernels/matrix_nvidia.hip"), CONTRACT];
const TILES: &str = include_str!("../kernels/tiles.hip");
const CONTRACT: &str = include_str!("../kernels/contract.hip");

pub fn generate(fused: &Fused<'_>, node: &Node) -> Vec<Generated> {
    let dtype = fused.ty(node.inputs[0]).dtype;
    let tiles = tiles::choose(fused.target, dtype, &fused.kernel.space);
    tiles.into_iter().map(|(condition, tile)| variant(fused, node, dtype, tile, condition)).collect()
}

fn variant(fused: &Fused<'_>, node: &Node, dtype: DType, tile: Tile, condition: Expr) -> Generated {
    let space = &fused.kernel.space;
    let depth = tile.depth_bytes * 8 / i64::from(dtype.bits());
    let steps = fused.ty(node.inputs[0]).shape[2].div_ceil(depth);
    let mut e = Emitter::new(fused);
    let a_across = fetcher(&mut e, "fetch_a", node.inputs[0], depth);
    let b_across = fetcher(&mut e, "fetch_b", node.inputs[1], depth);

    let width =
        [8, 4, 2].into_iter().find(|&width| width <= fused.widest_vector() && divisible(&space[2], width)).unwrap_or(1);
    let head = format!("auto finish = [&](Index g, Index row, Index item, const {}* sums) LAMBDA", compute_type(dtype));
    e.braces(&head, ";", |e| {
        let (g, row, item) =
            (e.variable("g", &space[0]), e.variable("row", &space[1]), e.variable("item", space[2].div_floor(width)));
        let column = item * width + e.lanes(width);
        let text = if width > 1 { "sums[l]" } else { "sums[0]" }.to_owned();
        e.bound.insert(node.outputs[0], Local { text, varies: width > 1 });
        e.store(0..fused.node.outputs.len(), &[g, row, column], None);
    });

    let Tile { rows, columns, depth_bytes, waves: [down, right, deep], stages, .. } = tile;
    let ty = storage_type(dtype);
    let (engine, spilled_rows, stem) = match dtype.is_half() {
        true => (
            format!("MatrixEngine<{ty}, {rows}, {columns}, {depth_bytes}, {down}, {right}, {deep}>"),
            16 * down * deep,
            "mma",
        ),
        false => (format!("RegisterEngine<{ty}, {rows}, {columns}, {depth_bytes}>"), rows.min(32), "gemm"),
    };
    let spilled_bytes = spilled_rows * (columns + 8) * i64::from(dtype.bits().max(32) / 8);
    let shared_bytes = (stages * (rows + columns) * depth_bytes).max(spilled_bytes);
    let sizes: Vec<String> = space.iter().chain([&steps]).map(|size| e.index(size)).collect();
    e.line(format!(
        "contract<{engine}, {stages}, {width}, {a_across}, {b_across}, {shared_bytes}, Index>({}, fetch_a, fetch_b, finish);",
        sizes.join(", ")
    ));

    let (templates, shared_bytes) = match fused.target.vendor() {
        Vendor::Amd => (AMD, 0),
        Vendor::Nvidia => (NVIDIA, shared_bytes),
    };
    let shape = Shape::new(format!("{stem}_{ty}_{rows}x{columns}"), tile.threads(), tile.count(space));
    e.finish(Shape { templates, shared_bytes, condition, ..shape })
}

/// Writes the function that gives chunk `chunk` of step `step` of an operand's row: its address if it lies in
/// memory as it is, else its elements. Returns whether neighbouring threads should take neighbouring rows.
fn fetcher(e: &mut Emitter<'_, '_>, name: &str, operand: ValueId, depth: i64) -> bool {
    let ty = e.fused.ty(operand);
    let width = i64::from(128 / ty.dtype.bits());
    e.braces(&format!("auto {name} = [&](Index g, Index row, Index step, Index chunk) LAMBDA"), ";", |e| {
        let (g, row) = (e.variable("g", &ty.shape[0]), e.variable("row", &ty.shape[1]));
        let (step, chunk) = (e.variable("step", ty.shape[2].div_ceil(depth)), e.variable("chunk", depth / width));
        let lane = e.lanes(width);
        let k = step * depth + chunk * width + &lane;
        let inside = k.less_than(&ty.shape[2]);
        let at = vec![g, row.clone(), k];

        if let Some(location) = e.locate(operand, &at)
            && let Some(start) = e.vector_start(&location.address, ty.dtype)
            && let present = location.present.and(&inside)
            && !e.varies(&present)
        {
            let (start, present) = (e.index(&start), e.index(&present));
            e.line(format!("return chunk_at(in{}, (Index)({start}), {present});", location.operand));
            return false;
        }
        let earlier = e.accesses.len();
        let arms =
            vec![Arm { condition: inside, source: Some((operand, at)) }, Arm { condition: 1.into(), source: None }];
        let value = e.choose(ty.dtype, arms);
        let pack = e.pack(ty.dtype, &value);
        e.line(format!("return {pack};"));
        let follow = |variable: &Expr| e.accesses[earlier..].iter().any(|access: &Access| access.follows(variable));
        follow(&row) && !follow(&lane)
    })
}
