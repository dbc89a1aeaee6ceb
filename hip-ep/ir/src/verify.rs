//! Checks that a graph is well formed. After [`verify`] finds nothing:
//!
//! - every value is defined once, before its uses and in scope of them;
//! - primitives have ranked tensors for operands and results, in the numbers and types that their meaning asks;
//! - index expressions have one entry per dimension of what they index;
//! - constants hold as many bytes as their types need.
//!
//! It does not show that indices stay in range, and leaves ONNX operators to lowering.

use std::fmt;

use rustc_hash::FxHashSet;

use crate::{Block, DType, Data, Formula, Graph, Node, Op, Phase, ScalarOp, TensorType, Term, Type, ValueId};

/// One fault in a graph.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// The operator's name and the node's label, or "graph".
    pub place: String,
    /// The node's first result, by which a parser can find its position.
    pub value: Option<ValueId>,
    pub message: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.place, self.message)
    }
}

/// Every fault found in `graph`.
pub fn verify(graph: &Graph) -> Vec<Violation> {
    let mut verifier =
        Verifier { graph, defined: FxHashSet::default(), in_scope: FxHashSet::default(), found: Vec::new() };
    if graph.output_names.len() != graph.body.results.len() {
        verifier.report(None, "needs one name for each output");
    }
    verifier.block(&graph.body, None);
    verifier.found
}

struct Verifier<'a> {
    graph: &'a Graph,
    defined: FxHashSet<ValueId>,
    in_scope: FxHashSet<ValueId>,
    found: Vec<Violation>,
}

impl Verifier<'_> {
    fn report(&mut self, node: Option<&Node>, message: &str) {
        let place = match node {
            Some(node) if node.label.is_empty() => node.op.name().to_owned(),
            Some(node) => format!("{} '{}'", node.op.name(), node.label),
            None => "graph".to_owned(),
        };
        let value = node.and_then(|node| node.outputs.first().copied());
        self.found.push(Violation { place, value, message: message.to_owned() });
    }

    fn define(&mut self, values: &[ValueId], node: Option<&Node>) {
        for &value in values {
            if !self.defined.insert(value) && self.graph[value].ty != Type::None {
                self.report(node, "defines a value a second time");
            }
            self.in_scope.insert(value);
        }
    }

    fn require_in_scope(&mut self, values: &[ValueId], node: Option<&Node>) {
        if values.iter().any(|value| !self.in_scope.contains(value) && self.graph[*value].ty != Type::None) {
            self.report(node, "uses a value that is not defined before it");
        }
    }

    fn block(&mut self, block: &Block, parent: Option<&Node>) {
        self.define(&block.arguments, parent);
        for node in &block.nodes {
            self.require_in_scope(&node.inputs, Some(node));
            for region in &node.regions {
                self.block(region, Some(node));
            }
            if let Err(message) = signature(self.graph, node) {
                self.report(Some(node), message);
            }
            self.define(&node.outputs, Some(node));
        }
        self.require_in_scope(&block.results, parent);
        for value in block.nodes.iter().flat_map(|node| &node.outputs).chain(&block.arguments) {
            self.in_scope.remove(value);
        }
    }
}

type Outcome = Result<(), &'static str>;

fn require(condition: bool, message: &'static str) -> Outcome {
    if condition { Ok(()) } else { Err(message) }
}

fn tensors<'a>(graph: &'a Graph, values: &[ValueId]) -> Result<Vec<&'a TensorType>, &'static str> {
    values.iter().map(|&value| graph[value].ty.as_tensor().ok_or("needs ranked tensors")).collect()
}

/// Whether two lists of tensors agree in length, element types and ranks.
fn alike(left: &[&TensorType], right: &[&TensorType]) -> bool {
    left.iter().map(|ty| (ty.dtype, ty.rank())).eq(right.iter().map(|ty| (ty.dtype, ty.rank())))
}

fn signature(graph: &Graph, node: &Node) -> Outcome {
    if matches!(node.op, Op::Onnx(_)) {
        return Ok(());
    }
    let (inputs, outputs) = (tensors(graph, &node.inputs)?, tensors(graph, &node.outputs)?);
    let regions = |count: usize, arguments: &[&TensorType]| {
        require(node.regions.len() == count, "has the wrong number of regions")?;
        node.regions.iter().try_for_each(|region| {
            require(alike(&tensors(graph, &region.arguments)?, arguments), "has a region with the wrong arguments")?;
            require(alike(&tensors(graph, &region.results)?, &outputs), "has a region with the wrong results")
        })
    };
    match (&node.op, &inputs[..], &outputs[..]) {
        (Op::If { .. }, [], _) => regions(2, &[]),
        (Op::While { .. }, _, _) => {
            require(alike(&inputs, &outputs), "needs results like its operands")?;
            regions(1, &inputs)
        }
        (Op::Kernel(kernel), _, _) => {
            regions(1, &inputs)?;
            require(node.regions[0].captures().is_empty(), "uses an outer value")?;
            require(kernel.layouts.len() == inputs.len(), "needs one layout for each operand")?;
            let homes = kernel.stores.iter().map(|store| store.home.len());
            require(homes.eq(outputs.iter().map(|ty| ty.rank())), "needs a home of the right rank for each result")
        }
        _ if !node.regions.is_empty() => Err("takes no region"),
        (Op::Check { .. } | Op::Define(..) | Op::Draw { .. }, [], []) => Ok(()),
        (Op::Read(symbols), [source], []) => require(
            !source.dtype.is_float() && source.count().as_const() == Some(symbols.len() as i64),
            "needs one integer for each symbol",
        ),
        (Op::Attention { .. }, _, _) => attention(&inputs, &outputs),
        (Op::Recurrence { .. }, [_, key, _, decay, rate, first, bounds @ ..], [readings, last]) if bounds.len() < 2 => {
            let floats = || inputs[..6].iter().chain([readings]);
            require(floats().all(|ty| ty.rank() == 3), "needs three dimensions")?;
            require(floats().all(|ty| ty.dtype == DType::F32 || ty.dtype.is_half()), "needs floats of up to 32 bits")?;
            require([decay, rate].iter().all(|ty| ty.dtype == DType::F32), "needs float32 gates")?;
            require(
                bounds.iter().all(|ty| ty.dtype == DType::I32 && ty.rank() == 1),
                "needs a vector of int32 bounds",
            )?;
            require(key.shape[2].as_const() > Some(0) && first.count() == last.count(), "needs a state of fixed depth")
        }
        (Op::Rnn { phases, .. }, _, _) => rnn(phases, &inputs, &outputs),
        (Op::Scatter { index, limits, .. }, _, [_, ..]) if inputs.len() == 2 * outputs.len() + limits.len() => {
            let (data, rest) = inputs.split_at(outputs.len());
            require(data == outputs && data.iter().all(|ty| ty.shape == data[0].shape), "needs results like its data")?;
            require(index.len() == data[0].rank(), INDEX)?;
            require(rest.iter().all(|ty| ty.shape == rest[0].shape), "needs updates and indices of one shape")?;
            require(data.iter().zip(rest).all(|(old, new)| old.dtype == new.dtype), "cannot change the element type")
        }
        (op, _, [result, other]) if op.is_contraction() && result.rank() == 3 => {
            require(result == other, "needs results of one type")?;
            let [g, m, n] = [0, 1, 2].map(|axis| result.shape[axis].clone());
            tensor_signature(op, &inputs, &TensorType::new(result.dtype, [g, m, n * 2]))
        }
        (op, _, [result]) => tensor_signature(op, &inputs, result),
        _ => Err(ARITY),
    }
}

const ARITY: &str = "has the wrong number of operands or results";
const INDEX: &str = "needs one index for each dimension of its source";

fn tensor_signature(op: &Op, inputs: &[&TensorType], result: &TensorType) -> Outcome {
    let keeps_type = |source: &TensorType| require(source.dtype == result.dtype, "cannot change the element type");
    match (op, inputs) {
        (Op::Constant(data), []) => constant(data, result),
        (Op::Iota(_), []) => require(!result.dtype.is_float(), "yields integers or booleans"),
        (Op::Map(op), _) => map(*op, inputs, result),
        (Op::Reshape, [source]) => {
            keeps_type(source)?;
            let counts = source.count().as_const().zip(result.count().as_const());
            require(counts.is_none_or(|(before, after)| before == after), "cannot change the number of elements")
        }
        (Op::Transpose(permutation), [source]) => {
            keeps_type(source)?;
            let mut sorted = permutation.clone();
            sorted.sort_unstable();
            require(sorted.into_iter().eq(0..source.rank()), "needs a permutation of its operand's axes")?;
            require(permutation.iter().map(|&axis| &source.shape[axis]).eq(&result.shape), "has the wrong result shape")
        }
        (Op::Refine, [source]) => require(alike(&[source], &[result]), "cannot change the rank or the element type"),
        (Op::Materialize, [source]) => require(*source == result, "cannot change the type"),
        (Op::View(index), [source]) => keeps_type(source).and(require(index.len() == source.rank(), INDEX)),
        (Op::Join(pieces), [_, ..]) if pieces.len() == inputs.len() => pieces
            .iter()
            .zip(inputs)
            .try_for_each(|(piece, source)| keeps_type(source).and(require(piece.index.len() == source.rank(), INDEX))),
        (Op::Gather { index, limits }, [source, indices @ ..]) if limits.len() == indices.len() => {
            keeps_type(source).and(require(index.len() == source.rank(), INDEX))?;
            let fits = |ty: &&TensorType| ty.dtype.is_integer() && ty.shape == result.shape;
            require(indices.iter().all(fits), "needs integer indices in the result's shape")
        }
        (Op::Reduce { axes, .. }, [source]) => {
            keeps_type(source)?;
            let kept = source.rank().checked_sub(*axes).map(|rank| &source.shape[..rank]);
            require(kept == Some(&result.shape), "must drop exactly the reduced axes")
        }
        (Op::Scan(_), [source]) => {
            require(*source == result && result.rank() == 2, "needs a matrix, and yields its type")
        }
        (Op::Sort { .. } | Op::Merge { .. }, [source]) => {
            let fits = source.shape == result.shape && result.rank() == 2 && result.dtype == DType::I32;
            require(fits, "needs a matrix, and yields int32 in its shape")
        }
        (Op::Suppress, [candidates, conflicts]) => {
            let [g, n] = &candidates.shape[..] else { return Err("needs a matrix of candidates") };
            require(n.never_exceeds(&Op::MOST_CANDIDATES.into()), "has too many candidates")?;
            let pairs = TensorType::new(DType::Bool, [g.clone(), n.clone(), n.clone()]);
            require(
                *candidates == result && result.dtype == DType::Bool && **conflicts == pairs,
                "needs matching bools",
            )
        }
        (Op::Contract, [a, b]) => match (&a.shape[..], &b.shape[..], &result.shape[..]) {
            ([g, m, k], [g2, n, k2], [g3, m2, n2]) if g == g2 && g == g3 && k == k2 && m == m2 && n == n2 => {
                match a.dtype.is_byte() && b.dtype.is_byte() {
                    true => require(result.dtype == DType::I32, "sums bytes in int32"),
                    false => require(a.dtype == b.dtype, "needs operands of one element type"),
                }
            }
            _ => Err("needs shapes [g, m, k] and [g, n, k], and yields [g, m, n]"),
        },
        (Op::Depthwise(windows), [image, weights]) => {
            let ([n, _, _, c], [n2, _, _, c2], Some(&[(1..), (1..), (1..)])) =
                (&image.shape[..], &result.shape[..], weights.fixed_shape().as_deref())
            else {
                return Err("needs four dimensions, and weights of three fixed ones");
            };
            require(n == n2 && c == c2 && *c == weights.shape[2], "needs one batch and one number of channels")?;
            let mut steps = windows.iter().flat_map(|window| [window.stride, window.dilation]);
            require(steps.all(|step| (1..1 << 31).contains(&step)), "has a stride or a dilation out of range")?;
            require(Op::is_depthwise_type(result.dtype), "is not defined on this element type")?;
            keeps_type(image).and(keeps_type(weights))
        }
        (Op::QuantizedContract { bits, block, floats, .. }, [a, words, scales, zeros]) => {
            require(!floats || *bits == 4, "has floats of other than 4 bits")?;
            require([2, 4, 8].contains(bits) && *block >= 16 && block.is_power_of_two(), "has an unknown packing")?;
            require([a, words, scales, zeros, &result].iter().all(|ty| ty.rank() == 3), "needs three dimensions")?;
            require(scales.shape == zeros.shape, "needs a zero point for each scale")?;
            require(
                words.dtype == DType::U32 && scales.dtype == a.dtype && [a.dtype, DType::U8].contains(&zeros.dtype),
                "has the wrong element types",
            )
        }
        _ => Err(ARITY),
    }
}

fn attention(inputs: &[&TensorType], outputs: &[&TensorType]) -> Outcome {
    let ([q, k, v, ..], [result, _]) = (inputs, outputs) else { return Err(ARITY) };
    let ranks = inputs.iter().chain(outputs).map(|ty| ty.rank());
    require(ranks.eq([3, 3, 3, 3, 2, 2, 2, 3, 2]), "has operands or results of the wrong number or rank")?;
    require(k.dtype == q.dtype && v.dtype == q.dtype, "needs operands of one type")?;
    let head = |size: &crate::Expr| size.as_const().is_some_and(|size| (1..=Op::widest_head(q.dtype)).contains(&size));
    let fits = head(&q.shape[2]) && head(&v.shape[2]) && v.shape[2] == result.shape[2];
    require(fits, "needs fixed head sizes, up to 256 in a half type or 512 in float32")
}

fn rnn(phases: &[Phase], inputs: &[&TensorType], outputs: &[&TensorType]) -> Outcome {
    let ([weights, rest @ ..], [output, last @ ..]) = (inputs, outputs) else { return Err(ARITY) };
    let (first, givens) = rest.split_at_checked(last.len()).filter(|_| !last.is_empty()).ok_or(ARITY)?;
    let [_, directions, _, units] = &output.shape[..] else { return Err("yields four dimensions") };
    require(units.as_const() > Some(0), "needs a fixed number of units")?;
    require(
        !phases.is_empty() && phases.iter().all(|phase| (1..=16).contains(&phase.gates)),
        "needs 1 to 16 gates in a phase",
    )?;
    let gates = phases.iter().map(|phase| phase.gates as i64).sum::<i64>().into();
    let fits = weights.shape.iter().eq([directions, &gates, units, units])
        && (weights.dtype.is_half() || weights.dtype == DType::F32)
        && first.iter().chain(last).all(|state| state.dtype == DType::F32 && state.shape == output.shape[1..])
        && givens.iter().all(|given| given.shape == output.shape)
        && output.dtype == DType::F32;
    require(fits, "has operands or results of the wrong type")?;
    let mut states = last.len();
    for Phase { gates, update } in phases {
        let expected = givens.iter().map(|given| given.dtype).chain(std::iter::repeat_n(DType::F32, gates + states));
        require(update.arguments().eq(expected), "has a formula with the wrong arguments")?;
        require(formula(update)?.iter().all(|&dtype| dtype == DType::F32), "needs float32 states")?;
        states = update.results.len();
        require(states > 0, "needs a state in every phase")?;
    }
    require(states == outputs.len(), "needs the states and the output from its last phase")
}

/// The types of its results.
fn formula(Formula { terms, results }: &Formula) -> Result<Vec<DType>, &'static str> {
    let types = |positions: &[usize], end: usize| -> Result<Vec<DType>, _> {
        positions
            .iter()
            .map(|&at| terms[..end].get(at).map(|term| term.0).ok_or("uses a term before it is defined"))
            .collect()
    };
    let scalar = |dtype: DType| TensorType::new(dtype, []);
    for (position, (dtype, term)) in terms.iter().enumerate() {
        if let Term::Map(op, operands) = term {
            let operands: Vec<TensorType> = types(operands, position)?.into_iter().map(scalar).collect();
            map(*op, &operands.iter().collect::<Vec<_>>(), &scalar(*dtype))?;
        }
    }
    types(results, terms.len())
}

fn constant(data: &Data, result: &TensorType) -> Outcome {
    let held = match data {
        Data::Splat(element) => return require(element.len() as u64 == result.dtype.bytes(1), "has a malformed splat"),
        Data::Bytes(blob) => blob.len() as u64,
        Data::File { length, .. } | Data::Withheld { length, .. } => *length,
    };
    let needed = result.fixed_shape().map(|shape| shape.iter().fold(1, |n: u64, &size| n.saturating_mul(size as u64)));
    require(needed.map(|count| result.dtype.bytes(count)) == Some(held), "holds the wrong number of bytes for its type")
}

fn map(op: ScalarOp, inputs: &[&TensorType], result: &TensorType) -> Outcome {
    require(inputs.len() == op.arity(), ARITY)?;
    require(inputs.iter().all(|ty| ty.shape == result.shape), "needs operands in the result's shape")?;
    let (first, to) = (inputs[0].dtype, result.dtype);
    let all_are = |inputs: &[&TensorType], dtype| inputs.iter().all(|ty| ty.dtype == dtype);
    let typed = match op {
        ScalarOp::Bitcast => first.bits() == to.bits() || (first.is_minifloat() && to == DType::U8),
        _ if inputs.iter().chain([&result]).any(|ty| ty.dtype.is_minifloat()) => false,
        ScalarOp::Cast => true,
        ScalarOp::Narrow | ScalarOp::Demote => first == DType::F32 && to.is_half(),
        ScalarOp::Select | ScalarOp::SelectOrKeep => first == DType::Bool && all_are(&inputs[1..], to),
        ScalarOp::Quantize => all_are(&inputs[..2], DType::F32) && to.is_byte() && inputs[2].dtype == to,
        ScalarOp::Not | ScalarOp::And | ScalarOp::Or | ScalarOp::Xor => !to.is_float() && all_are(inputs, to),
        ScalarOp::ShiftLeft | ScalarOp::ShiftRight => to.is_integer() && all_are(inputs, to),
        _ if op.is_comparison() => to == DType::Bool && all_are(inputs, first),
        _ => all_are(inputs, to) && (to.is_float() || !op.is_float_function()),
    };
    require(typed, "is not defined on these element types")
}
