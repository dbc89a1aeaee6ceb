//! ONNX operators, by family. Each is a function from a node to the primitives that compute it.

mod activation;
mod attend;
mod attention;
mod axes;
mod block_quantized;
mod compact;
mod control;
mod convolution;
mod determinant;
mod einsum;
mod elementwise;
mod experts;
mod group_query;
mod indexing;
mod layout;
mod linear_attention;
mod loss;
mod matmul;
mod normalization;
mod ordering;
mod pooling;
mod quantize;
mod random;
mod recurrent;
mod reduction;
mod region;
mod resize;
mod rotary;
mod sample;
mod scatter;
mod shape;
mod signal;
mod suppression;
mod transposed;
mod window;

use std::collections::HashMap;
use std::sync::LazyLock;

use hip_ep_ir::OnnxOp;

use crate::lower::{Onnx, Result, Tensor, decline, ensure};

/// The newest `ai.onnx` opset whose changes have been read, and the newest that ONNX Runtime loads.
pub const NEWEST_OPSET: u32 = 28;
/// Before this, operators broadcast by other rules.
const OLDEST_BROADCAST: u32 = 7;

/// A node's outputs, in order. Trailing ones that the model does not ask for may be left off.
type Lowered<'b> = Result<Vec<Tensor<'b>>>;
type Lower = for<'l, 'b> fn(&Onnx<'l, 'b>) -> Lowered<'b>;
/// Operators by name. Those outside `ai.onnx` are written `domain::Name`.
type Family = &'static [(&'static str, Lower)];

const FAMILIES: &[Family] = &[
    activation::OPERATORS,
    attention::OPERATORS,
    block_quantized::OPERATORS,
    compact::OPERATORS,
    control::OPERATORS,
    convolution::OPERATORS,
    determinant::OPERATORS,
    einsum::OPERATORS,
    elementwise::OPERATORS,
    experts::OPERATORS,
    group_query::OPERATORS,
    indexing::OPERATORS,
    layout::OPERATORS,
    linear_attention::OPERATORS,
    loss::OPERATORS,
    matmul::OPERATORS,
    normalization::OPERATORS,
    ordering::OPERATORS,
    pooling::OPERATORS,
    quantize::OPERATORS,
    random::OPERATORS,
    recurrent::OPERATORS,
    reduction::OPERATORS,
    region::OPERATORS,
    resize::OPERATORS,
    rotary::OPERATORS,
    sample::OPERATORS,
    scatter::OPERATORS,
    shape::OPERATORS,
    signal::OPERATORS,
    suppression::OPERATORS,
    transposed::OPERATORS,
];

static BY_NAME: LazyLock<HashMap<&str, Lower>> =
    LazyLock::new(|| FAMILIES.iter().copied().flatten().copied().collect());

/// Every operator that has a lowering, as its domain and its name, in order.
pub fn operators() -> Vec<(&'static str, &'static str)> {
    let mut all: Vec<_> = BY_NAME.keys().map(|name| name.split_once("::").unwrap_or(("ai.onnx", name))).collect();
    all.sort_unstable();
    all
}

pub(crate) fn find(op: &OnnxOp) -> Result<Lower> {
    let name = match &op.domain[..] {
        "" | "ai.onnx" => op.name.clone(),
        domain => format!("{domain}::{}", op.name),
    };
    let Some(&lower) = BY_NAME.get(&name[..]) else { decline!("operator {name} is not supported") };
    let version = op.version.unwrap_or(NEWEST_OPSET);
    ensure!(version <= NEWEST_OPSET, "opset {version} is newer than the newest supported, {NEWEST_OPSET}");
    ensure!(!op.attributes.contains_key("broadcast"), "it broadcasts as opsets before {OLDEST_BROADCAST} did");
    Ok(lower)
}

fn one(tensor: Tensor<'_>) -> Lowered<'_> {
    Ok(vec![tensor])
}
