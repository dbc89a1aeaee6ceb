//! Kernels in which each thread computes a few neighbouring elements on its own.

use super::emitter::Emitter;
use super::source::{Generated, Shape};
use super::{Fused, divisible};

const THREADS: i64 = 256;

pub fn generate(fused: &Fused<'_>) -> Vec<Generated> {
    let count = &fused.kernel.space[0];
    let widths = [8, 4, 2].into_iter().filter(|&width| width <= fused.widest_vector() && divisible(count, width));
    // Lanes that gather from memory one by one are worth having as long as their stores go out together.
    let results = fused.node.outputs.len();
    let stores_vectors = |e: &Emitter<'_, '_>| e.accesses.iter().rev().take(results).any(|store| !store.scattered);
    let emitter = widths.map(|width| emit(fused, width)).find(stores_vectors).unwrap_or_else(|| emit(fused, 1));
    let workgroups = count.div_ceil(emitter.width() * THREADS);
    vec![emitter.finish(Shape::new("pointwise", THREADS, workgroups))]
}

fn emit<'k, 'g>(fused: &'k Fused<'g>, width: i64) -> Emitter<'k, 'g> {
    let mut e = Emitter::new(fused);
    let items = fused.kernel.space[0].div_floor(width);
    let bound = e.index(&items);
    e.line(format!("const i64 thread = (i64)workgroup_id() * {THREADS} + thread_id();"));
    e.line(format!("if (thread >= {bound}) return;"));
    e.line("const Index item = (Index)thread;");
    let element = e.variable("item", items) * width + e.lanes(width);
    e.store(0..fused.node.outputs.len(), &[element], None);
    e
}
