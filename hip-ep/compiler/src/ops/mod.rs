//! ONNX operators, by family. Each is a function from a node to the primitives that compute it.

mod activation;
mod attend;
mod attention;
mod axes;
mod block_quantized;
mod causal_convolution;
mod compact;
mod control;
mod convolution;
mod determinant;
mod einsum;
mod elementwise;
mod embedding;
mod experts;
mod float_weights;
mod foreign;
mod fourier;
mod group_query;
mod indexing;
mod layout;
mod linear_attention;
mod loss;
mod matmul;
mod normalization;
mod objections;
mod ordering;
mod packed;
mod paged;
mod pooling;
mod prepacked;
mod quantize;
mod ragged;
mod random;
mod recurrent;
mod reduction;
mod region;
mod requantize;
mod resize;
mod rotary;
mod sample;
mod scatter;
mod sequence;
mod shape;
mod signal;
mod suppression;
mod symmetric;
mod transposed;
mod window;

use crate::lower::{Lower, LowerValues, Lowered, Operator, Operators, Result, Tensor, Value};

/// Operators by name. Those outside `ai.onnx` are written `domain::Name`.
type Family = &'static [(&'static str, Lower)];
/// Those that also take or give sequences or optionals.
type ValueFamily = &'static [(&'static str, LowerValues)];
type Values<'b> = Result<Vec<Value<'b>>>;

const VALUE_FAMILIES: &[ValueFamily] = &[control::VALUE_OPERATORS, sequence::OPERATORS];

const FAMILIES: &[Family] = &[
    activation::OPERATORS,
    attention::OPERATORS,
    block_quantized::OPERATORS,
    causal_convolution::OPERATORS,
    compact::OPERATORS,
    control::OPERATORS,
    convolution::OPERATORS,
    determinant::OPERATORS,
    einsum::OPERATORS,
    elementwise::OPERATORS,
    embedding::OPERATORS,
    experts::OPERATORS,
    float_weights::OPERATORS,
    group_query::OPERATORS,
    indexing::OPERATORS,
    layout::OPERATORS,
    linear_attention::OPERATORS,
    loss::OPERATORS,
    matmul::OPERATORS,
    normalization::OPERATORS,
    ordering::OPERATORS,
    packed::OPERATORS,
    paged::OPERATORS,
    pooling::OPERATORS,
    quantize::OPERATORS,
    random::OPERATORS,
    recurrent::OPERATORS,
    reduction::OPERATORS,
    region::OPERATORS,
    requantize::OPERATORS,
    resize::OPERATORS,
    rotary::OPERATORS,
    sample::OPERATORS,
    scatter::OPERATORS,
    shape::OPERATORS,
    signal::OPERATORS,
    suppression::OPERATORS,
    symmetric::OPERATORS,
    transposed::OPERATORS,
];

pub(crate) fn built_in() -> Operators {
    let on_tensors = FAMILIES.iter().copied().flatten().map(|&(name, lower)| (name, Operator::OnTensors(lower)));
    let on_values = VALUE_FAMILIES.iter().copied().flatten().map(|&(name, lower)| (name, Operator::OnValues(lower)));
    Operators {
        lowerings: on_tensors.chain(on_values).collect(),
        shape_keepers: foreign::LIKE_INPUT.iter().copied().collect(),
        objections: objections::ALL.iter().copied().collect(),
    }
}

fn one(tensor: Tensor<'_>) -> Lowered<'_> {
    Ok(vec![tensor])
}
