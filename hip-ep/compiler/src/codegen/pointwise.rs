//! Kernels in which each thread computes a few neighbouring elements on its own.

use hip_ep_ir::Expr;

use super::emitter::Emitter;
use super::source::{Generated, Shape};
use super::{Fused, divisible};

pub const THREADS: i64 = 256;

pub fn generate(fused: &Fused<'_>) -> Vec<Generated> {
    let results = fused.node.outputs.len();
    vec![over(fused, "pointwise", &fused.kernel.space[0], |e, element| {
        e.store(0..results, std::slice::from_ref(element), None);
        // Lanes that gather from memory one by one are worth having as long as their stores go out together.
        e.accesses.iter().rev().take(results).any(|store| !store.scattered)
    })]
}

/// A kernel that runs `body` on each of `count` elements, with as many lanes as `body` says that it could use.
pub fn over(
    fused: &Fused<'_>,
    stem: &str,
    count: &Expr,
    body: impl Fn(&mut Emitter<'_, '_>, &Expr) -> bool,
) -> Generated {
    let mut width = fused.widest_vector();
    loop {
        if divisible(count, width) {
            let (mut e, element) = begin(fused, count, width);
            if body(&mut e, &element) || width == 1 {
                return e.finish(Shape::new(stem, THREADS, count.div_ceil(width * THREADS)));
            }
        }
        width /= 2;
    }
}

/// Starts a kernel over `count` elements, and returns the element that a lane computes.
pub fn begin<'k, 'g>(fused: &'k Fused<'g>, count: &Expr, width: i64) -> (Emitter<'k, 'g>, Expr) {
    let mut e = Emitter::new(fused);
    let items = count.div_floor(width);
    let bound = e.index(&items);
    e.magnitudes.insert(count.clone());
    e.line(format!("const i64 thread = (i64)workgroup_id() * {THREADS} + thread_id();"));
    e.line(format!("if (thread >= {bound}) return;"));
    e.line("const Index item = (Index)thread;");
    let element = e.variable("item", items) * width + e.lanes(width);
    (e, element)
}
