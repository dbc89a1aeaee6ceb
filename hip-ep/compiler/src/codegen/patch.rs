//! Convolutions over a patch in LDS. The loop is the template in `kernels/patch.hip`; this writes what it takes.

use hip_ep_ir::{Atom, Expr, Node, Op, ValueId};
use serde_json::json;

use super::Fused;
use super::emitter::Emitter;
use super::gemm::given;
use super::scalar::storage_type;
use super::source::{Frame, Generated};
use super::tile::{chunk_fetcher, finisher, is_whole, templates};
use crate::plan::gemm::Gemm;
use crate::plan::patch::{PatchConfig, Sliding};
use crate::plan::tile::CHUNK_BYTES;

const MOST_TAPS: i64 = 49;

/// The windows that `value` is a view of: their shape, and the size and stride of each axis whose index adds two
/// coordinates.
pub fn window<'g>(fused: &Fused<'g>, value: ValueId) -> (&'g [Expr], Vec<[i64; 2]>) {
    let slide = |index: &Expr| {
        let steps = index.terms().iter().filter_map(|term| match &term.factors[..] {
            [Atom::Var { extent, .. }] => Some((extent, term.coefficient)),
            _ => None,
        });
        let [(_, stride), (taps, _)] = steps.collect::<Vec<_>>()[..] else { return None };
        Some([taps.as_const()?, stride])
    };
    let shape = &fused.ty(value).shape[..];
    match fused.definitions.get(&value).map(|node| (&node.op, &node.inputs)) {
        Some((Op::Reshape | Op::Transpose(_) | Op::Refine, inputs)) => window(fused, inputs[0]),
        Some((Op::View(index), _)) if index.len() > 3 || shape.len() > 3 => {
            (shape, index.iter().filter_map(slide).collect())
        }
        Some((Op::Join(pieces), _)) => (shape, pieces[0].index.iter().filter_map(slide).collect()),
        _ => (shape, Vec::new()),
    }
}

/// The row and the depth of a channel of a tap of a window.
fn place(s: &Sliding, [image, y, x, tap_y, tap_x]: &[Expr; 5], channel: Expr) -> [Expr; 2] {
    [(image * &s.pixels[1] + y) * &s.pixels[2] + x, (tap_y * s.taps[1] + tap_x) * s.channels + channel]
}

/// How a product's first operand slides, if both lie in memory in whole chunks. The geometry is a guess, which is then
/// proved: the next window along each axis must read what this one does `stride` taps further.
pub fn sliding(fused: &Fused<'_>, node: &Node) -> Option<Sliding> {
    let (a, (shape, slides)) = (fused.ty(node.inputs[0]), window(fused, node.inputs[0]));
    let ([images, height, width, ..], &[[taps_y, stride], [taps_x, _]]) = (shape, &slides[..]) else { return None };
    let (taps, chunk) = (taps_y * taps_x, 8 * CHUNK_BYTES / i64::from(a.dtype.bits()));
    let channels = a.shape[2].as_const().filter(|depth| *depth > 0 && depth % (taps * chunk) == 0)? / taps;
    let s = Sliding {
        pixels: [images, height, width].map(Expr::clone),
        taps: [taps_y, taps_x],
        stride,
        channels,
        is_joined: false,
    };
    let suits = node.op == Op::Contract && fused.hardware().matrix.dtypes.contains(&a.dtype);
    if !suits
        || taps > MOST_TAPS
        || !(1..taps_y.min(taps_x)).contains(&stride)
        || Expr::product(&s.pixels) != a.shape[1]
    {
        return None;
    }
    let parts_along = |axis: usize| {
        let mut e = Emitter::for_product(fused);
        let mut extents = [images.clone(), height.clone(), width.clone(), taps_y.into(), taps_x.into()];
        (extents[1 + axis], extents[3 + axis]) = (&extents[1 + axis] - 1, &extents[3 + axis] - stride);
        let (g, at) = (e.variable("g", &a.shape[0]), extents.map(|extent| e.variable("", extent)));
        let channel = e.variable("", channels / chunk) * chunk;
        let [next, further] = [(1 + axis, 1), (3 + axis, stride)].map(|(position, distance)| {
            let mut at = at.clone();
            at[position] = &at[position] + distance;
            let [row, k] = place(&s, &at, channel.clone());
            [g.clone(), row, k]
        });
        let parts = e.locate_parts(node.inputs[0], &next)?;
        (is_whole(&mut e, node.inputs[0], &next) && parts == e.locate_parts(node.inputs[0], &further)?)
            .then_some(parts.len())
    };
    let mut e = Emitter::for_product(fused);
    let b = &fused.ty(node.inputs[1]).shape;
    let first = [e.variable("g", &b[0]), e.variable("", &b[1]), e.variable("", taps * channels / chunk) * chunk];
    let is_joined = parts_along(0)?.max(parts_along(1)?) > 1;
    is_whole(&mut e, node.inputs[1], &first).then_some(Sliding { is_joined, ..s })
}

pub fn emit(fused: &Fused<'_>, node: &Node, problem: &Gemm, c: &PatchConfig) -> Generated {
    let (layout, s) = (problem.patch_layout(fused.hardware(), c), problem.sliding.as_ref().expect("it slides"));
    let (width, steps) = (CHUNK_BYTES / problem.element_bytes(), problem.patch_steps(c));
    let (chunks, [images, height, across]) = (c.block_k / width, s.pixels.clone());
    let mut e = Emitter::for_product(fused);
    let (g, step, chunk) = (("g", problem.groups.clone()), ("step", steps.into()), ("chunk", chunks.into()));
    let window =
        [("image", images), ("y", height), ("x", across), ("tap_y", s.taps[0].into()), ("tap_x", s.taps[1].into())];
    let parameters = [std::slice::from_ref(&g), &window[..], &[step.clone(), chunk.clone()]].concat();
    chunk_fetcher(&mut e, "fetch_a", node.inputs[0], &parameters, |at| {
        let [row, k] = place(s, at[1..6].try_into().expect("there are five"), &at[6] * c.block_k + &at[7] * width);
        [at[0].clone(), row, k]
    });
    // An odd number of chunks is filled up from a tap past the last.
    let taps = s.taps[0] * s.taps[1];
    let parameters = [g, ("row", problem.n.clone()), step, ("tap", (taps + taps * chunks % 2).into()), chunk];
    chunk_fetcher(&mut e, "fetch_b", node.inputs[1], &parameters, |at| {
        [at[0].clone(), at[1].clone(), &at[3] * s.channels + &at[2] * c.block_k + &at[4] * width]
    });
    finisher(&mut e, node, problem.vector);

    let given = given(&mut e, node, problem);
    e.declare_config("PatchConfig", &[given, json!(c), json!(layout)]);
    let sizes = [&problem.groups].into_iter().chain(&s.pixels).chain([&problem.n]).map(|size| e.index(size));
    let sizes = sizes.collect::<Vec<_>>().join(", ");
    e.line(format!("convolve<PatchConfig, Index>({sizes}, {steps}, enter, fetch_a, fetch_b, finish);"));
    let name = format!("patch_{}_{}x{}", storage_type(problem.dtype), c.block_m, c.block_n);
    e.finish(Frame {
        templates: templates(fused, [include_str!("../kernels/gemm.hip"), include_str!("../kernels/patch.hip")]),
        occupancy: c.occupancy,
        lds_bytes: layout.lds.bytes,
        awaits: true,
        ..Frame::new(name, layout.threads, problem.patch_workgroups(fused.hardware(), c))
    })
}
