//! Seeded inputs that a model accepts: indices inside their tables, full masks, and lengths that fit the shapes.
//!
//! What an integer input means is read from the operators that use it where possible, and else from its name.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use fastrand::Rng;
use hip_ep_ir::{DType, Scalar};

use crate::model::{Node, Outline};
use crate::{Dim, Element, InputSpec, Tensor};

/// The vocabulary of a model that does not show its own.
const USUAL_VOCABULARY: i64 = 32000;

/// The sizes given to dynamic dimensions, by name.
#[derive(Clone, Debug, Default)]
pub struct Sizes(pub HashMap<String, i64>);

impl Sizes {
    /// A dimension that was given no size is 1, unless its name says that it is a sum of others.
    pub fn of(&self, name: &str) -> i64 {
        let name = name.trim();
        match self.0.get(name) {
            Some(&size) => size,
            None if name == "total_sequence_length" => self.of("past_sequence_length + sequence_length"),
            None if name.contains('+') => name.split('+').fold(0, |sum, part| sum.saturating_add(self.of(part))),
            None => name.parse().unwrap_or(1),
        }
    }

    pub fn shape(&self, spec: &InputSpec) -> Vec<i64> {
        let size = |dim: &Dim| match dim {
            Dim::Fixed(size) => *size,
            Dim::Dynamic(name) => self.of(name),
        };
        spec.dims.iter().map(size).collect()
    }
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub seed: u64,
    pub positive_only: bool,
    pub sizes: Sizes,
}

/// One tensor for each of `specs`. `outline` may be empty, at the cost of knowing less.
pub fn inputs(specs: &[InputSpec], outline: &Outline, settings: &Settings) -> Result<Vec<Tensor>> {
    let mut rng = Rng::with_seed(settings.seed);
    let mut users: HashMap<&str, Vec<(&Node, usize)>> = HashMap::new();
    for node in &outline.nodes {
        node.inputs.iter().enumerate().for_each(|(at, name)| users.entry(name).or_default().push((node, at)));
    }
    let planner = Planner { specs, outline, settings, users };
    let tensors = specs.iter().map(|spec| {
        let shape = settings.sizes.shape(spec);
        fill(spec.element, shape, planner.plan(spec), &mut rng).with_context(|| format!("input '{}'", spec.name))
    });
    tensors.collect()
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Plan {
    Floats(f64, f64),
    /// Uniform from the first up to, and without, the second.
    Integers(i64, i64),
    Constant(i64),
    /// Counts up along the last dimension from this number.
    Positions(i64),
}

fn fill(element: Element, shape: Vec<i64>, plan: Plan, rng: &mut Rng) -> Result<Tensor> {
    let size = element.bytes(&shape)?;
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(size).with_context(|| format!("the shape {shape:?} needs {size} bytes"))?;
    let row = shape.last().copied().unwrap_or(1);
    for index in 0..shape.iter().product() {
        let value = match plan {
            Plan::Floats(low, high) => Scalar::Float(low + (high - low) * rng.f64()),
            Plan::Integers(low, high) => Scalar::Int(rng.i64(low..high)),
            Plan::Constant(value) => Scalar::Int(value),
            Plan::Positions(first) => Scalar::Int(first + index % row),
        };
        match (element, bytes.last_mut()) {
            (Element::Plain(dtype), Some(last)) if dtype.bits() == 4 && index % 2 == 1 => {
                *last |= value.encode(dtype)[0] << 4;
            }
            (Element::Plain(dtype), _) => bytes.extend(value.encode(dtype)),
            (Element::Float8 { .. }, _) => bytes.push(nearest_byte(element, value.to_f64())),
        }
    }
    Ok(Tensor { element, shape, bytes })
}

fn nearest_byte(element: Element, value: f64) -> u8 {
    let error = |byte: &u8| element.decode(&[*byte], 0).map_or(f64::NAN, |it| it.to_f64() - value).abs();
    (0..=u8::MAX).min_by(|a, b| error(a).total_cmp(&error(b))).unwrap_or(0)
}

struct Planner<'a> {
    specs: &'a [InputSpec],
    outline: &'a Outline,
    settings: &'a Settings,
    /// For each value, the nodes that take it, and as which operand.
    users: HashMap<&'a str, Vec<(&'a Node, usize)>>,
}

impl<'a> Planner<'a> {
    fn plan(&self, spec: &'a InputSpec) -> Plan {
        let name = spec.name.to_lowercase();
        let dtype = match spec.element {
            _ if name.contains("mask") => return Plan::Constant(1),
            Element::Plain(dtype) if !dtype.is_float() => dtype,
            _ if self.settings.positive_only => return Plan::Floats(0.1, 256.0),
            _ => return Plan::Floats(-1.0, 1.0),
        };
        let uses = self.uses(&spec.name);
        let feeds = |operator: &str, operand| uses.iter().any(|(node, at)| node.operator == operator && *at == operand);
        let rows = uses.iter().filter_map(|&(node, at)| self.indexed_rows(node, at)).min();
        let largest = 1_i64 << (dtype.bits() - u32::from(dtype.is_signed_integer())).min(62);
        let below = |limit: i64| Plan::Integers(0, limit.clamp(1, largest));
        let (past, total) = self.lengths();
        match rows {
            _ if dtype == DType::Bool => below(2),
            _ if feeds("GroupQueryAttention", 5) || name.contains("seqlens_k") => Plan::Constant(total - 1),
            _ if feeds("GroupQueryAttention", 6) || name.contains("total_seq") => Plan::Constant(total),
            _ if name.contains("past_seq") => Plan::Constant(past),
            _ if name.contains("position") => Plan::Positions(past),
            Some(Some(rows)) => below(rows),
            _ if name.ends_with("input_ids") => below(self.vocabulary()),
            Some(None) => Plan::Constant(0),
            _ if name.contains("token_type") || name.contains("segment") => Plan::Constant(0),
            _ if name.contains("length") => Plan::Constant(total - past),
            _ if uses.iter().any(|&(node, at)| is_size(node, at)) => Plan::Constant(1),
            // Quantised data fills its type. Any other integer is small, and safe to divide by.
            _ if dtype.bits() <= 8 => Plan::Integers(if dtype.is_signed_integer() { -largest } else { 0 }, largest),
            _ => Plan::Integers(1, 100),
        }
    }

    /// The nodes that take an input's elements, looking through those that only move them.
    fn uses(&self, input: &'a str) -> Vec<(&'a Node, usize)> {
        const MOVES: [&str; 11] = [
            "Cast",
            "Expand",
            "Flatten",
            "Gather",
            "Identity",
            "Reshape",
            "Slice",
            "Squeeze",
            "Tile",
            "Transpose",
            "Unsqueeze",
        ];
        let (mut pending, mut seen, mut uses) = (vec![input], HashSet::new(), Vec::new());
        while let Some(value) = pending.pop() {
            for &(node, at) in self.users.get(value).into_iter().flatten() {
                if node.operator == "Concat" || (at == 0 && MOVES.contains(&node.operator.as_str())) {
                    pending.extend(node.outputs.iter().map(String::as_str).filter(|output| seen.insert(*output)));
                } else {
                    uses.push((node, at));
                }
            }
        }
        uses
    }

    /// If the operand is an index: the size of what it indexes, when that is known.
    fn indexed_rows(&self, node: &Node, operand: usize) -> Option<Option<i64>> {
        let attribute = |name: &str| node.integers.get(name).copied().unwrap_or(0);
        let (table, axis) = match (node.operator.as_str(), operand) {
            ("Gather" | "GatherElements" | "ScatterElements", 1) => (0, attribute("axis")),
            ("GatherBlockQuantized", 1) => (0, attribute("gather_axis")),
            ("EmbedLayerNormalization", 0) => (2, 0),
            ("GatherND" | "ScatterND", 1) | ("OneHot", 0) | ("RoiAlign", 2) => return Some(None),
            _ => return None,
        };
        let shape = node.inputs.get(table).and_then(|table| self.shape_of(table)).unwrap_or_default();
        let axis = if axis < 0 { axis + shape.len() as i64 } else { axis };
        Some(usize::try_from(axis).ok().and_then(|axis| shape.get(axis).copied()))
    }

    /// The shape of a weight or an input, or of one that was only converted.
    fn shape_of(&self, value: &str) -> Option<Vec<i64>> {
        let converts = |node: &&Node| {
            ["Cast", "DequantizeLinear", "Identity"].contains(&node.operator.as_str()) && node.outputs == [value]
        };
        let source = self.outline.nodes.iter().find(converts).and_then(|node| node.inputs.first());
        let source = source.map_or(value, String::as_str);
        let input = || self.specs.iter().find(|spec| spec.name == source).map(|spec| self.settings.sizes.shape(spec));
        self.outline.weights.get(source).map(|weight| weight.shape.clone()).or_else(input)
    }

    fn vocabulary(&self) -> i64 {
        let tables = self.outline.weights.iter().filter(|(name, _)| name.ends_with("embed_tokens.weight"));
        tables.filter_map(|(_, table)| table.shape.first().copied()).min().unwrap_or(USUAL_VOCABULARY)
    }

    /// How many tokens the cache holds before this run, and after it.
    fn lengths(&self) -> (i64, i64) {
        let shape = |wanted: fn(&str) -> bool, rank: usize| {
            let spec = self.specs.iter().find(|spec| spec.dims.len() >= rank && wanted(&spec.name.to_lowercase()));
            spec.map(|spec| self.settings.sizes.shape(spec))
        };
        let tokens = shape(|name| name.ends_with("input_ids") || name.contains("embeds") || name == "query", 2);
        let new = tokens.map_or_else(|| self.settings.sizes.of("sequence_length"), |shape| shape[1]);
        // The mask comes first, since a cache may be larger than its filled part.
        let masked = shape(|name| name == "attention_mask", 2).map(|shape| shape[shape.len() - 1] - new);
        let cached = || shape(|name| name.starts_with("past"), 4).map(|shape| shape[shape.len() - 2]);
        let past = masked.or_else(cached).unwrap_or(0).max(0);
        (past, past.saturating_add(new))
    }
}

/// Whether an operand is a size or a count, for which 1 is the likeliest to be valid.
fn is_size(node: &Node, operand: usize) -> bool {
    match node.operator.as_str() {
        "Expand" | "Reshape" | "Tile" | "TopK" => operand == 1,
        "ConstantOfShape" | "Loop" => operand == 0,
        _ => false,
    }
}
