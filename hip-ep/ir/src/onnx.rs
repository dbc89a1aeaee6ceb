//! ONNX operators as a model states them, before lowering gives them a meaning.

use std::collections::BTreeMap;

use crate::{Data, TensorType};

#[derive(Clone, Debug, PartialEq)]
pub enum Attribute {
    /// An integer; also an element type, by its ONNX number.
    Int(i64),
    Float(f32),
    String(String),
    /// A list of integers, or an empty list of anything.
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Strings(Vec<String>),
    Tensor(TensorType, Data),
    /// A kind of attribute that has no form here, described for messages.
    Foreign(String),
}

/// An ONNX node. Graph attributes are the node's regions: `then_branch` before `else_branch`, or `body`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OnnxOp {
    pub name: String,
    /// Empty for `ai.onnx`.
    pub domain: String,
    /// The opset in which this version of the operator appeared. MLIR text may not say; the node's form then tells.
    pub version: Option<u32>,
    pub attributes: BTreeMap<String, Attribute>,
}
