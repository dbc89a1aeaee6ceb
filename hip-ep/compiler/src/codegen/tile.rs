//! The functions that tiled templates take: how to fetch 16 bytes of an operand, and what to do with a few results.

use hip_ep_ir::expr::Term;
use hip_ep_ir::{Expr, Node, ValueId};
use hip_ep_program::Dialect;

use super::Fused;
use super::emitter::{Access, Emitter, Local};
use super::scalar::compute_type;
use super::values::{Arm, Location};
use crate::plan::gemm::{Fetch, Operand};
use crate::plan::tile::CHUNK_BYTES;

/// The templates of a kernel that keeps tiles in LDS, with its `own` last.
pub fn templates(fused: &Fused<'_>, own: impl IntoIterator<Item = &'static str>) -> Vec<&'static str> {
    let matrix = match fused.hardware().dialect {
        Dialect::Hip => include_str!("../kernels/matrix_amd.hip"),
        Dialect::Cuda => include_str!("../kernels/matrix_nvidia.hip"),
    };
    let (feed, epilogue) = (include_str!("../kernels/feed.hip"), include_str!("../kernels/epilogue.hip"));
    [include_str!("../kernels/tiles.hip"), matrix, feed, epilogue].into_iter().chain(own).collect()
}

/// The results of an anchor that go through its epilogue. Its columns are dealt out to them in turn.
pub fn accumulated(node: &Node) -> &[ValueId] {
    &node.outputs[..if node.op.is_contraction() { node.outputs.len() } else { 1 }]
}

/// Writes `finish`, the epilogue on `vector` neighbouring accumulators. Between its loads and its stores it asks `keep`
/// whether to store.
pub fn finisher(e: &mut Emitter<'_, '_>, node: &Node, vector: i64) {
    let fused = e.fused;
    let space = &fused.kernel.space;
    let (accumulated, sealed) = node.outputs.split_at(accumulated(node).len());
    let ways = accumulated.len() as i64;
    let (width, ty) = (vector / ways, compute_type(fused.ty(node.outputs[0]).dtype));
    let head = format!("auto finish = [&](Index g, Index row, Index item, const {ty}* acc, auto keep) LAMBDA");
    e.braces(&head, ";", |e| {
        let (g, row) = (e.variable("g", &space[0]), e.variable("row", &space[1]));
        let column = e.variable("item", space[2].div_floor(width)) * width + e.vector(width);
        for (way, &output) in accumulated.iter().enumerate() {
            let text = match (width, ways) {
                (1, _) => format!("acc[{way}]"),
                (_, 1) => "acc[e]".to_owned(),
                _ => format!("acc[{ways} * e + {way}]"),
            };
            e.bound.insert(output, Local { text, varies: width > 1 });
        }
        let others: Vec<usize> = sealed.iter().filter_map(|&other| fused.result(other)).collect();
        let results = (0..fused.node.outputs.len()).filter(|result| !others.contains(result));
        e.store(results, &[g, row, column], Some("keep()"));
    });
}

/// Writes the function that gives chunk `chunk` of step `step` of an operand's row: its address if it lies in
/// memory as it is, else its elements. Returns what it found of the operand.
pub fn fetcher(e: &mut Emitter<'_, '_>, name: &str, operand: ValueId, block_k: i64) -> Operand {
    let ty = e.fused.ty(operand);
    let width = 8 * CHUNK_BYTES / i64::from(ty.dtype.bits());
    e.braces(&format!("auto {name} = [&](Index g, Index row, Index step, Index chunk) LAMBDA"), ";", |e| {
        let (g, row) = (e.variable("g", &ty.shape[0]), e.variable("row", &ty.shape[1]));
        let (step, chunk) = (e.variable("step", ty.shape[2].div_ceil(block_k)), e.variable("chunk", block_k / width));
        let shared = shared_variables(e);
        let first = [g, row.clone(), step * block_k + chunk * width];
        let has_runs = |e: &mut Emitter<'_, '_>, parts: i64| {
            e.scope(|e| runs(e, operand, &first, parts).is_some_and(|runs| parts == 1 || runs.len() == 1))
        };
        match [1, 2, 4].into_iter().find(|&parts| parts < width && has_runs(e, parts)) {
            Some(1) => return Operand { fetch: whole(e, operand, &first, shared), across: false },
            Some(parts) => {
                in_parts(e, operand, &first, parts);
                return Operand { fetch: Fetch::Computed, across: false };
            }
            None => {}
        }
        let (earlier, element) = (e.accesses.len(), e.vector(width));
        let at = vec![first[0].clone(), row.clone(), &first[2] + &element];
        let inside = at[2].less_than(&ty.shape[2]);
        let arms =
            vec![Arm { condition: inside, source: Some((operand, at)) }, Arm { condition: 1.into(), source: None }];
        let value = e.choose(ty.dtype, arms);
        let pack = e.pack(ty.dtype, &value);
        e.line(format!("return {pack};"));
        let follow = |variable: &Expr| e.accesses[earlier..].iter().any(|access: &Access| access.follows(variable));
        Operand { fetch: Fetch::Computed, across: follow(&row) && !follow(&element) }
    })
}

/// Whether the chunk at `first` lies in memory as it is.
pub fn is_whole(e: &mut Emitter<'_, '_>, operand: ValueId, first: &[Expr; 3]) -> bool {
    e.scope(|e| runs(e, operand, first, 1).is_some())
}

/// Writes a function of these parameters, with their extents, that gives the address of the chunk at `first` of them.
pub fn chunk_fetcher(
    e: &mut Emitter<'_, '_>,
    name: &str,
    operand: ValueId,
    parameters: &[(&str, Expr)],
    first: impl FnOnce(&[Expr]) -> [Expr; 3],
) {
    let list: Vec<String> = parameters.iter().map(|(name, _)| format!("Index {name}")).collect();
    e.braces(&format!("auto {name} = [&]({}) LAMBDA", list.join(", ")), ";", |e| {
        let at: Vec<Expr> = parameters.iter().map(|(name, extent)| e.variable(*name, extent)).collect();
        whole(e, operand, &first(&at), shared_variables(e));
    });
}

/// Those that are the same for all threads.
fn shared_variables(e: &Emitter<'_, '_>) -> u64 {
    let is_shared = |name: &str| ["g", "image", "step"].contains(&name) || name.starts_with("looked_up");
    e.variables.iter().enumerate().map(|(id, name)| u64::from(is_shared(name)) << id).sum()
}

/// Neighbouring elements of a chunk that one load brings, where `condition` is the first that holds.
struct Run {
    condition: Expr,
    location: Location,
    start: Expr,
    present: Expr,
    /// The byte that stands in for them where they are not present, unless that is zero.
    fill: Option<String>,
}

/// Part number `part` of the chunk at `first`, if each of so many equal parts is a run. Its elements become the vector.
fn runs(e: &mut Emitter<'_, '_>, operand: ValueId, first: &[Expr; 3], parts: i64) -> Option<Vec<Run>> {
    let ty = e.fused.ty(operand);
    let width = 8 * CHUNK_BYTES / i64::from(ty.dtype.bits()) / parts;
    let k = &first[2] + e.variable("part", parts) * width + e.vector(width);
    let inside = k.less_than(&ty.shape[2]);
    let mut runs = Vec::new();
    for (condition, location) in e.locate_parts(operand, &[first[0].clone(), first[1].clone(), k])? {
        let (start, present) = (e.vector_start(&location.address, ty.dtype)?, location.present.and(&inside));
        (!e.varies(&present) && !e.varies(&condition)).then_some(())?;
        runs.push(Run { condition, location, start, present, fill: None });
    }
    for Run { location, fill, .. } in &mut runs {
        // Past the depth both operands are zero.
        *fill = location
            .fill
            .as_ref()
            .map(|(fill, at)| format!("(u8)({} ? {} : 0)", e.index(&inside), e.value(*fill, at).text));
    }
    Some(runs)
}

/// Returns the address of a chunk that lies in memory as it is. The `shared` variables are the same for all threads.
fn whole(e: &mut Emitter<'_, '_>, operand: ValueId, first: &[Expr; 3], shared: u64) -> Fetch {
    let runs = runs(e, operand, first, 1).expect("it has been probed");
    let is_filled = runs.iter().any(|run| run.fill.is_some());
    for Run { condition, location, start, present, fill } in &runs {
        // Apart from what all threads share, each has an offset that never changes.
        let is_own = |term: &&Term| term.factors.iter().any(|atom| atom.vars() & !shared != 0);
        let own = Expr::from_terms(start.terms().iter().filter(is_own).cloned());
        let (common, own, present) = (e.address(&(start - &own)), e.index(&own), e.index(present));
        let stored = format!("chunk_at<Index>(in{}, {common}, {own}, {present})", location.operand);
        let chunk =
            if is_filled { format!("FilledChunk{{{stored}, {}}}", fill.as_deref().unwrap_or("0")) } else { stored };
        let test = if condition.is(1) { String::new() } else { format!("if ({}) ", e.index(condition)) };
        e.line(format!("{test}return {chunk};"));
    }
    if matches!(&runs[..], [only] if only.location.present.is(1)) { Fetch::Direct } else { Fetch::Padded }
}

/// Returns a chunk whose elements lie in memory in runs of 8 or 4 bytes, as a few channels of several pixels do.
fn in_parts(e: &mut Emitter<'_, '_>, operand: ValueId, first: &[Expr; 3], parts: i64) {
    let word = if parts == 2 { "u64" } else { "u32" };
    e.line(format!("Pack<{word}, {parts}> runs;"));
    e.braces(&format!("UNROLL for (Index part = 0; part < {parts}; ++part)"), "", |e| {
        let Run { location, start, present, fill, .. } =
            runs(e, operand, first, parts).expect("it has been probed").remove(0);
        let (offset, present) = (e.address(&start), e.index(&present));
        e.line(format!("runs.at[part] = {} * (({word})-1 / 255);", fill.as_deref().unwrap_or("0")));
        let address = format!("element(in{}, (Index)({offset}))", location.operand);
        e.line(format!("if ({present}) runs.at[part] = *(const {word}*){address};"));
    });
    e.line("return runs;");
}
