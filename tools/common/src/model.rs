//! The outline of an `.onnx` file: its inputs, nodes and the shapes of its weights.
//!
//! It serves to make inputs and to name nodes. Anything that is computed or compiled is read by ONNX Runtime.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::protobuf::{self, Message};
use crate::{Dim, Element, InputSpec, Tensor};

/// Field numbers in onnx.proto.
mod field {
    pub const MODEL_GRAPH: u64 = 7;
    pub const GRAPH_NODE: u64 = 1;
    pub const GRAPH_INITIALIZER: u64 = 5;
    pub const GRAPH_INPUT: u64 = 11;
    pub const GRAPH_OUTPUT: u64 = 12;
    pub const NODE_INPUT: u64 = 1;
    pub const NODE_OUTPUT: u64 = 2;
    pub const NODE_NAME: u64 = 3;
    pub const NODE_OP_TYPE: u64 = 4;
    pub const NODE_ATTRIBUTE: u64 = 5;
    pub const ATTRIBUTE_NAME: u64 = 1;
    pub const ATTRIBUTE_INT: u64 = 3;
    pub const VALUE_NAME: u64 = 1;
    pub const VALUE_TYPE: u64 = 2;
    pub const TYPE_TENSOR: u64 = 1;
    pub const TYPE_ELEMENT: u64 = 1;
    pub const TYPE_SHAPE: u64 = 2;
    pub const SHAPE_DIM: u64 = 1;
    pub const DIM_VALUE: u64 = 1;
    pub const DIM_NAME: u64 = 2;
    pub const TENSOR_DIMS: u64 = 1;
    pub const TENSOR_TYPE: u64 = 2;
    pub const TENSOR_NAME: u64 = 8;
    /// `raw_data`, `float_data` and `double_data`.
    pub const TENSOR_BYTES: [u64; 3] = [9, 4, 10];
    /// `int32_data`, `int64_data` and `uint64_data`.
    pub const TENSOR_INTEGERS: [u64; 3] = [5, 7, 11];
}

pub struct Node {
    pub name: String,
    pub operator: String,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    /// The attributes that are one integer.
    pub integers: HashMap<String, i64>,
}

pub struct Weight {
    pub element: Option<Element>,
    pub shape: Vec<i64>,
}

#[derive(Default)]
pub struct Outline {
    /// Without those that are weights too. An error says why an input cannot be made.
    pub inputs: Vec<Result<InputSpec, String>>,
    pub outputs: Vec<String>,
    /// The main graph's, in an order in which they can run.
    pub nodes: Vec<Node>,
    pub weights: HashMap<String, Weight>,
}

impl Outline {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        Self::parse(&bytes).with_context(|| format!("{} is damaged, or is not an ONNX model", path.display()))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let graph = Message::parse(bytes)?.message(field::MODEL_GRAPH)?;
        let mut outline = Self::default();
        for tensor in graph.messages(field::GRAPH_INITIALIZER)? {
            let element = tensor.integer(field::TENSOR_TYPE).and_then(Element::from_onnx);
            let weight = Weight { element, shape: tensor.integers(field::TENSOR_DIMS)? };
            outline.weights.insert(tensor.string(field::TENSOR_NAME), weight);
        }
        for input in graph.messages(field::GRAPH_INPUT)? {
            if !outline.weights.contains_key(&input.string(field::VALUE_NAME)) {
                outline.inputs.push(input_spec(&input)?);
            }
        }
        for node in graph.messages(field::GRAPH_NODE)? {
            let integer = |it: &Message| Some((it.string(field::ATTRIBUTE_NAME), it.integer(field::ATTRIBUTE_INT)?));
            outline.nodes.push(Node {
                name: node.string(field::NODE_NAME),
                operator: node.string(field::NODE_OP_TYPE),
                inputs: node.strings(field::NODE_INPUT).collect(),
                outputs: node.strings(field::NODE_OUTPUT).collect(),
                integers: node.messages(field::NODE_ATTRIBUTE)?.iter().filter_map(integer).collect(),
            });
        }
        outline.outputs = graph.messages(field::GRAPH_OUTPUT)?.iter().map(|it| it.string(field::VALUE_NAME)).collect();
        ensure!(!outline.outputs.is_empty(), "it has no graph with outputs");
        Ok(outline)
    }
}

fn input_spec(input: &Message<'_>) -> Result<Result<InputSpec, String>> {
    let name = input.string(field::VALUE_NAME);
    let tensor = input.message(field::VALUE_TYPE)?.message(field::TYPE_TENSOR)?;
    let Some(element) = tensor.integer(field::TYPE_ELEMENT).and_then(Element::from_onnx) else {
        return Ok(Err(format!("input '{name}' is not a tensor of numbers or booleans")));
    };
    let dim = |dim: &Message| match dim.integer(field::DIM_VALUE) {
        Some(size @ 0..) => Dim::Fixed(size),
        _ => Dim::Dynamic(dim.string(field::DIM_NAME)),
    };
    let dims = tensor.message(field::TYPE_SHAPE)?.messages(field::SHAPE_DIM)?.iter().map(dim).collect();
    Ok(Ok(InputSpec { name, element, dims }))
}

/// Bytes that, appended to a model's, make outputs of these values too.
pub fn extra_outputs<'a>(names: impl IntoIterator<Item = &'a String>) -> Vec<u8> {
    let output =
        |name: &String| protobuf::encode(field::GRAPH_OUTPUT, &protobuf::encode(field::VALUE_NAME, name.as_bytes()));
    protobuf::encode(field::MODEL_GRAPH, &names.into_iter().flat_map(output).collect::<Vec<_>>())
}

/// Reads a `TensorProto`, as the `.pb` files of ONNX's test data hold.
pub(crate) fn parse_tensor(bytes: &[u8]) -> Result<Tensor> {
    let message = Message::parse(bytes)?;
    let Some(element) = message.integer(field::TENSOR_TYPE).and_then(Element::from_onnx) else {
        bail!("it is not an ONNX tensor of numbers or booleans");
    };
    let mut bytes: Vec<u8> = field::TENSOR_BYTES.iter().flat_map(|&it| message.chunks(it)).flatten().copied().collect();
    for number in field::TENSOR_INTEGERS {
        let width = element.bits().div_ceil(8);
        bytes.extend(message.integers(number)?.iter().flat_map(|value| value.to_le_bytes().into_iter().take(width)));
    }
    Ok(Tensor { element, shape: message.integers(field::TENSOR_DIMS)?, bytes })
}
