//! States each fused kernel as a problem for the planner.
//!
//! How a kernel meets memory shows only once its indices are composed. So parts of it are walked by an emitter whose
//! text is thrown away, and whose record of loads and stores is kept.

use hip_ep_ir::{Expr, KernelKind, Node, Op};

use super::emitter::{Access, Emitter};
use super::tile::{accumulated, fetcher, finisher};
use super::{Fused, divisible, patch, pointwise, rows};
use crate::plan::Work;
use crate::plan::attention::Attention;
use crate::plan::gemm::{Gemm, Operand, Quantized};
use crate::plan::gemv::MOST_STAGED_BYTES;
use crate::plan::ordered::Ordered;
use crate::plan::pointwise::{Pointwise, PointwiseConfig};
use crate::plan::recurrence::Recurrence;
use crate::plan::rows::{Held, Rows, RowsConfig, RowsLayout};
use crate::plan::structure::Absorb;

/// The shortest step of any tile.
const PROBED_ROW_BYTES: i64 = 64;
const MOST_GATHERED_ROWS: i64 = 16;

pub fn work(e: &Emitter<'_, '_>) -> Work {
    let stores = e.accesses.iter().filter(|access| access.stores).count();
    Work { loads: e.accesses.len() - stores, stores, values: e.values }
}

/// The vectors that divide `count`, from the widest that is no wider than `widest` down to 1.
pub fn vectors(count: &Expr, widest: i64) -> impl Iterator<Item = i64> {
    [8, 4, 2].into_iter().filter(move |&vector| vector <= widest && divisible(count, vector)).chain([1])
}

pub fn pointwise(fused: &Fused<'_>) -> Pointwise {
    elements(fused, &fused.kernel.space[0], pointwise::store_all)
}

/// A kernel that runs `body` on each of `count` elements.
pub fn elements(fused: &Fused<'_>, count: &Expr, body: impl Fn(&mut Emitter<'_, '_>, &Expr)) -> Pointwise {
    let probe = |vector: i64| {
        let (mut e, element) = pointwise::begin(fused, count, &PointwiseConfig::usual(vector));
        body(&mut e, &element);
        // A vector that is gathered element by element is worth having as long as it is stored whole.
        let is_worth = vector == 1 || e.accesses.iter().any(|access| access.stores && !access.scattered);
        let gathers = e.accesses.iter().any(|access| access.scattered);
        is_worth.then(|| Pointwise { elements: count.clone(), vector, gathers, work: work(&e) })
    };
    vectors(count, fused.widest_vector()).find_map(probe).expect("single elements always do")
}

/// Walks a kernel's rows with a thread for each, and nothing kept in registers.
fn probe_rows<'k, 'g>(fused: &'k Fused<'g>, problem: &Rows) -> Emitter<'k, 'g> {
    let config = RowsConfig { vector: problem.vector, team: 1, threads: fused.hardware().wave_size };
    let layout = RowsLayout { held: Held::Nothing, ..problem.layout(fused.hardware(), &config) };
    rows::body(fused, &config, &layout, false)
}

pub fn rows(fused: &Fused<'_>) -> Rows {
    let reductions = fused.nodes().iter().filter(|node| matches!(node.op, Op::Reduce { .. }));
    let is_exact = reductions.clone().all(|node| !fused.ty(node.outputs[0]).dtype.is_float());
    let totals = reductions.map(|node| i64::from(fused.ty(node.outputs[0]).dtype.bits().max(32) / 8)).collect();
    let [rows, columns] = [0, 1].map(|axis| fused.kernel.space[axis].clone());
    let plain = Rows {
        rows,
        columns,
        across: false,
        vector: 1,
        totals,
        is_exact,
        runs_once: fused.runs_once(),
        work: Work::default(),
    };

    let probe = probe_rows(fused, &plain);
    // Its variables are the row, the unused place in a vector, and the column.
    let per_element = |access: &&Access| access.address.uses_var(0) && access.address.uses_var(2);
    let following = |variable: usize| {
        probe
            .accesses
            .iter()
            .filter(per_element)
            .filter(|access| access.follows(&Expr::var(variable, &2.into())))
            .count()
    };
    // Whole rows that are gathered and summed outweigh their indices and their weights.
    let is_gathered = |access: &&Access| access.address.vars() >> 3 != 0;
    let gathers_across =
        probe.accesses.iter().filter(is_gathered).any(|access| access.follows(&Expr::var(0, &2.into())));
    let is_short = plain.columns.as_const().is_some_and(|columns| columns <= MOST_GATHERED_ROWS);
    let plain =
        Rows { across: following(0) > following(2) || (gathers_across && is_short), work: work(&probe), ..plain };
    let vectorises = |problem: &Rows| {
        let accesses = probe_rows(fused, problem).accesses;
        accesses.iter().filter(|access| access.scattered).count() * 2 <= accesses.len()
    };
    let wider =
        vectors(&fused.kernel.space[usize::from(!plain.across)], fused.widest_vector()).filter(|&vector| vector > 1);
    wider.map(|vector| Rows { vector, ..plain.clone() }).find(vectorises).unwrap_or_else(|| plain.clone())
}

/// The most neighbouring columns, up to `widest`, that an anchor's epilogue can take at once, and its work on them.
fn epilogue(fused: &Fused<'_>, node: &Node, widest: i64) -> (i64, Work) {
    let ways = accumulated(node).len() as i64;
    let vector = ways * vectors(&fused.kernel.space[2], widest / ways).next().unwrap_or(1);
    let mut e = Emitter::new(fused);
    finisher(&mut e, node, vector);
    (vector, work(&e))
}

pub fn gemm(fused: &Fused<'_>, node: &Node) -> Gemm {
    let (space, a, ways) = (&fused.kernel.space, fused.ty(node.inputs[0]), node.outputs.len() as i64);
    let block_k = PROBED_ROW_BYTES * 8 / i64::from(a.dtype.bits());
    let operand = |position: usize| fetcher(&mut Emitter::for_product(fused), "", node.inputs[position], block_k);
    let (quantized, (vector, epilogue)) = (quantized(fused, node), epilogue(fused, node, fused.widest_vector()));
    Gemm {
        dtype: a.dtype,
        b_dtype: if quantized.is_some() { a.dtype } else { fused.ty(node.inputs[1]).dtype },
        groups: space[0].clone(),
        m: space[1].clone(),
        n: &space[2] * ways,
        k: a.shape[2].clone(),
        a: operand(0),
        b: if quantized.is_some() { Operand::default() } else { operand(1) },
        b_constant: fused.is_constant(&node.inputs[1..]),
        window: patch::window(fused, node.inputs[0]).1,
        sliding: patch::sliding(fused, node),
        quantized,
        ways,
        vector,
        epilogue,
    }
}

fn quantized(fused: &Fused<'_>, node: &Node) -> Option<Quantized> {
    let Op::QuantizedContract { bits, block, floats, .. } = node.op else { return None };
    let words = &fused.ty(node.inputs[1]).shape;
    Some(Quantized {
        bits: bits.into(),
        floats,
        block_size: block.into(),
        units: words[1].as_const().and(words[2].as_const()).map(|words| words / 4),
        fixed_zero: Emitter::new(fused).literal(node.inputs[3]).is_some(),
        absorbed_bytes: fused.absorbed.and_then(row_bytes),
    })
}

/// Of one row of a `rows` kernel's first result, if that is fixed.
fn row_bytes(producer: &Fused<'_>) -> Option<i64> {
    let length = producer.kernel.space[1].as_const()?;
    i64::try_from(producer.ty(producer.node.outputs[0]).dtype.bytes(length as u64)).ok()
}

/// The choice, if a product's kernel could compute for itself, when it has one row, the only result of `producer`.
pub fn absorb(fused: &Fused<'_>, producer: &Fused<'_>) -> Option<Absorb> {
    let product = fused.nodes().iter().find(|node| matches!(node.op, Op::QuantizedContract { .. }))?;
    let (&[row], [m, k], space) = (&producer.node.outputs[..], &producer.kernel.space[..], &fused.kernel.space) else {
        return None;
    };
    let can = quantized(fused, product)?.can_stream()
        && producer.kernel.kind == KernelKind::Rows
        && space[0].is(1)
        && space[1] == *m
        && !m.less_than(2).is(0)
        && producer.ty(row).count() == m * k
        && row_bytes(producer).is_some_and(|bytes| bytes <= MOST_STAGED_BYTES)
        && !fused.reads(&product.inputs[1..], |operand| fused.node.inputs[operand] == row)
        && !rows(producer).across;
    can.then(|| Absorb { m: m.clone(), n: &space[2] * product.outputs.len() as i64, k: k.clone() })
}

pub fn attention(fused: &Fused<'_>, node: &Node) -> Attention {
    let (space, q, v) = (&fused.kernel.space, fused.ty(node.inputs[0]), fused.ty(node.inputs[2]));
    let varies = |position: usize| Emitter::new(fused).literal(node.inputs[position]).is_none();
    let starts_at_zero = Emitter::new(fused).literal(node.inputs[4]).is_some_and(|first| first.to_i64() <= 0);
    let (vector, epilogue) = epilogue(fused, node, 8);
    Attention {
        dtype: q.dtype,
        groups: q.shape[0].clone(),
        splits: space[0].div_floor(&q.shape[0]),
        queries: space[1].clone(),
        keys: v.shape[1].clone(),
        head_dim: q.shape[2].eval(&[]),
        value_dim: v.shape[2].eval(&[]),
        ranged: varies(4) || varies(5),
        biased: varies(3),
        bias_vector: if q.dtype.is_half() && starts_at_zero && divisible(&v.shape[1], 4) { 4 } else { 1 },
        vector,
        epilogue,
    }
}

pub fn recurrence(fused: &Fused<'_>, node: &Node) -> Recurrence {
    let Op::Recurrence { delta, .. } = node.op else { unreachable!("only a recurrence comes here") };
    let [queries, keys, values, decays, state] = [0, 1, 2, 3, 5].map(|position| fused.ty(node.inputs[position]));
    let sharing = queries.shape[1].divide_exactly(&keys.shape[1]).and_then(|sharing| sharing.as_const());
    Recurrence {
        groups: state.shape[0].clone(),
        heads: keys.shape[0].clone(),
        tokens: keys.shape[1].clone(),
        value_dim: values.shape[2].clone(),
        head_dim: keys.shape[2].eval(&[]),
        sharing: sharing.unwrap_or(1).max(1),
        dtype: Some(keys.dtype).filter(|&dtype| queries.dtype == dtype && values.dtype == dtype),
        delta,
        per_key: !decays.shape[2].is(1),
        most_columns: vectors(&values.shape[2], 8).next().unwrap_or(1),
    }
}

pub fn ordered<const SORTS: bool>(fused: &Fused<'_>, node: &Node) -> Ordered<SORTS> {
    let [rows, columns] = [0, 1].map(|axis| fused.kernel.space[axis].clone());
    Ordered { dtype: fused.ty(node.inputs[0]).dtype, rows, columns }
}
