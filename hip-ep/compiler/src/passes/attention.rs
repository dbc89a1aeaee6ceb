//! Finds spelled-out attention, `softmax(scale · q·kᵀ + bias) · v`, and replaces it with the
//! primitive that never stores the scores. Matching follows indices, so views between the steps do not matter.

use hip_ep_ir::{Combine, DType, Expr, Graph, Node, Op, ScalarOp, TensorType, ValueId};

use super::rewrite::{Rewriter, rewrite};

/// An element of a value, at coordinates in the variables `g`, `m` and `n` of the attention's scores.
type Element = (ValueId, Vec<Expr>);

/// How many additions and scalings may stand between the first product and the softmax.
const MOST_STEPS: u32 = 6;

struct Logits {
    product: Element,
    scale: f64,
    /// Each with its own factor.
    biases: Vec<(Element, f64)>,
}

pub fn run(graph: &mut Graph) {
    rewrite(graph, |rewriter, node| {
        (node.op == Op::Contract && node.outputs.len() == 1).then(|| replace(rewriter, node))?
    });
}

fn replace(r: &mut Rewriter<'_>, node: &Node) -> Option<ValueId> {
    let (weights, values) = (r.graph.tensor(node.inputs[0]).clone(), r.graph.tensor(node.inputs[1]).clone());
    let widest = Op::widest_head(r.graph.mixing.precision.operand_type(weights.dtype));
    let is_head = |size: &Expr| size.as_const().is_some_and(|size| (8..=widest).contains(&size));
    if !is_head(&values.shape[1]) {
        return None;
    }
    let element = (node.inputs[0], Expr::coordinates(&weights.shape));
    let cleaned = without_nan(r, &element);
    let logits = logits(r, &softmax_input(r, cleaned.as_ref().unwrap_or(&element), &weights.shape[2])?, MOST_STEPS)?;

    let (product, at) = (r.definition(logits.product.0)?, &logits.product.1);
    let queries = r.graph.tensor(product.inputs[0]).clone();
    let separable = at[0].vars() <= 1 && !at[1].uses_var(2) && !at[2].uses_var(1);
    if !separable || queries.dtype != weights.dtype || !is_head(&queries.shape[2]) {
        return None;
    }

    let [g, m, n] = <[Expr; 3]>::try_from(weights.shape.clone()).ok()?;
    let mut scale = logits.scale;
    let mut operand = |side: usize, rows: &Expr| {
        let shape = [g.clone(), rows.clone(), queries.shape[2].clone()];
        let own = Expr::coordinates(&shape);
        let scores = [own[0].clone(), own[1].clone(), own[1].clone()];
        let index = vec![at[0].at(&scores), at[1 + side].at(&scores), own[2].clone()];
        let mut source = (product.inputs[side], index);
        // Exporters often scale both operands instead of their product.
        if let Some([scaled, factor]) = operands(r, &source, ScalarOp::Mul)
            && let Some(factor) = r.number(factor.0).filter(|_| r.graph.tensor(scaled.0).dtype == queries.dtype)
        {
            (source, scale) = (scaled, scale * factor);
        }
        r.insert(Op::View(source.1), &[source.0], TensorType::new(queries.dtype, shape))
    };
    let (q, k) = (operand(0, &m), operand(1, &n));
    let v_shape = [g.clone(), n.clone(), values.shape[1].clone()];
    let v = r.insert(Op::Transpose(vec![0, 2, 1]), &[node.inputs[1]], TensorType::new(values.dtype, v_shape));

    let wide = TensorType::new(DType::F32, weights.shape.clone());
    let mut bias = None;
    for ((value, at), factor) in logits.biases {
        let view = r.insert(Op::View(at), &[value], TensorType::new(r.graph.tensor(value).dtype, wide.shape.clone()));
        let mut term = r.insert(Op::Map(ScalarOp::Cast), &[view], wide.clone());
        if factor != 1.0 {
            let factor = r.filled(DType::F32, factor.into(), &wide.shape);
            term = r.insert(Op::Map(ScalarOp::Mul), &[term, factor], wide.clone());
        }
        bias = Some(bias.map_or(term, |sum| r.insert(Op::Map(ScalarOp::Add), &[sum, term], wide.clone())));
    }
    let bias = bias.unwrap_or_else(|| r.filled(DType::F32, 0.into(), &wide.shape));
    let per_query = [g, m];
    let first = r.filled(DType::I32, 0.into(), &per_query);
    let end = r.filled(DType::I32, i64::from(i32::MAX).into(), &per_query);
    let sink = r.filled(DType::F32, f64::NEG_INFINITY.into(), &per_query);
    let results = vec![r.graph.tensor(node.outputs[0]).clone(), TensorType::new(DType::F32, per_query)];
    let op = Op::Attention { scale: scale as f32, softcap: 0.0, zero_nan: cleaned.is_some(), seen: None };
    Some(r.insert_with_results(op, &[q, k, v, bias, first, end, sink], results)[0])
}

fn origin(r: &Rewriter<'_>, element: &Element) -> Element {
    r.origin(element.0, &element.1)
}

/// The operands of the map that computes an element, if it applies `op`.
fn operands<const N: usize>(r: &Rewriter<'_>, element: &Element, op: ScalarOp) -> Option<[Element; N]> {
    let (value, at) = origin(r, element);
    let node = r.definition(value).filter(|node| node.op == Op::Map(op))?;
    node.inputs.iter().map(|&input| (input, at.clone())).collect::<Vec<_>>().try_into().ok()
}

/// From `isnan(p) ? 0 : p`, `p`.
fn without_nan(r: &Rewriter<'_>, element: &Element) -> Option<Element> {
    let [condition, zero, kept] = operands(r, element, ScalarOp::Select)?;
    let [ordered] = operands(r, &condition, ScalarOp::Not)?;
    let compared: [Element; 2] = operands(r, &ordered, ScalarOp::Equal)?;
    (r.number(zero.0) == Some(0.0) && compared.iter().all(|side| origin(r, side) == origin(r, &kept))).then_some(kept)
}

/// From `exp(x - max x) / Σ exp(x - max x)` along all `keys`, `x`.
fn softmax_input(r: &Rewriter<'_>, element: &Element, keys: &Expr) -> Option<Element> {
    let [power, inverse] = operands(r, element, ScalarOp::Mul)?;
    let [one, sum] = operands(r, &inverse, ScalarOp::Div)?;
    let [shifted] = operands(r, &power, ScalarOp::Exp)?;
    let [x, largest] = operands(r, &shifted, ScalarOp::Sub)?;
    let folds = |folded: &Element, combine: Combine, each: &Element| {
        let (value, row) = origin(r, folded);
        r.definition(value).is_some_and(|node| {
            let whole = r
                .graph
                .tensor(node.inputs[0])
                .shape
                .last()
                .is_some_and(|length| is_same_size(r, length, keys, element.0));
            node.op == Op::Reduce { combine, axes: 1 }
                && whole
                && row.iter().all(|coordinate| !coordinate.uses_var(2))
                && r.origin(node.inputs[0], &[row, vec![Expr::var(2, keys)]].concat()) == origin(r, each)
        })
    };
    (r.number(one.0) == Some(1.0) && folds(&sum, Combine::Sum, &power) && folds(&largest, Combine::Max, &x))
        .then_some(x)
}

/// Whether two sizes are equal as written, or `weights` restates the one as the other.
fn is_same_size(r: &Rewriter<'_>, length: &Expr, keys: &Expr, weights: ValueId) -> bool {
    let restated =
        |node: std::rc::Rc<Node>| node.op == Op::Refine && r.graph.tensor(node.inputs[0]).shape.last() == Some(length);
    length == keys || r.definition(weights).is_some_and(restated)
}

/// Splits an element into a multiple of a contraction's and the rest.
fn logits(r: &Rewriter<'_>, element: &Element, steps: u32) -> Option<Logits> {
    let (value, at) = origin(r, element);
    let node = r.definition(value)?;
    let (op, [left, right]) = match (&node.op, &node.inputs[..]) {
        (Op::Contract, _) if node.outputs.len() == 1 => {
            return Some(Logits { product: (value, at), scale: 1.0, biases: Vec::new() });
        }
        (Op::Map(op), &[left, right]) if steps > 0 => (*op, [left, right]),
        _ => return None,
    };
    let side = |(main, other, first): (ValueId, ValueId, bool)| {
        let mut logits = logits(r, &(main, at.clone()), steps - 1)?;
        let factor = match op {
            ScalarOp::Mul => r.number(other)?,
            ScalarOp::Div if first => r.number(other)?.recip(),
            ScalarOp::Add => {
                logits.biases.push(((other, at.clone()), 1.0));
                1.0
            }
            _ => return None,
        };
        logits.scale *= factor;
        logits.biases.iter_mut().for_each(|(_, own)| *own *= factor);
        Some(logits)
    };
    [(left, right, true), (right, left, false)].into_iter().find_map(side)
}
