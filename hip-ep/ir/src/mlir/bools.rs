//! Finds the `ui8` tensors that stand for booleans, as some writers of the ONNX dialect have them.
//!
//! A value is boolean if an operator makes or needs it so, or if an operator that only moves elements ties it to
//! such a value. Valid ONNX has no `uint8` in those places, so true bytes are never touched.

use std::collections::HashMap;

use crate::{Attribute, Block, DType, Graph, Node, Op, Type, ValueId};

const COMPARISONS: [&str; 7] = ["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN", "IsInf"];
const LOGIC: [&str; 4] = ["And", "Or", "Xor", "Not"];
#[rustfmt::skip]
const MOVES: [&str; 18] = [
    "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad", "Reshape",
    "ScatterElements", "ScatterND", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze",
];

pub fn recover(graph: &mut Graph) {
    let mut found = Evidence::default();
    found.block(&graph.body);
    while let Some(value) = found.boolean.pop() {
        let dtype = match &mut graph[value].ty {
            Type::Tensor(tensor) => &mut tensor.dtype,
            Type::Unranked(dtype) => dtype,
            Type::None | Type::Foreign(_) => continue,
        };
        if *dtype == DType::U8 {
            *dtype = DType::Bool;
            found.boolean.extend(found.ties.remove(&value).unwrap_or_default());
        }
    }
    let values = &graph.values;
    graph.body.walk_mut(&mut |node| {
        let is_bool = node.outputs.first().is_some_and(|out| values[out.index()].ty.dtype() == Some(DType::Bool));
        let (Op::Onnx(op), true) = (&mut node.op, is_bool) else { return };
        for (name, attribute) in &mut op.attributes {
            match attribute {
                Attribute::Int(to) if name == "to" && *to == DType::U8.onnx_code() => *to = DType::Bool.onnx_code(),
                Attribute::Tensor(ty, _) if ty.dtype == DType::U8 => ty.dtype = DType::Bool,
                _ => {}
            }
        }
    });
}

#[derive(Default)]
struct Evidence {
    boolean: Vec<ValueId>,
    ties: HashMap<ValueId, Vec<ValueId>>,
}

impl Evidence {
    fn block(&mut self, block: &Block) {
        for node in &block.nodes {
            if let Op::Onnx(op) = &node.op {
                self.node(&op.name, node);
            }
            node.regions.iter().for_each(|region| self.block(region));
        }
    }

    fn tie<'a>(&mut self, left: impl IntoIterator<Item = &'a ValueId>, right: impl IntoIterator<Item = &'a ValueId>) {
        for (&a, &b) in left.into_iter().zip(right) {
            self.ties.entry(a).or_default().push(b);
            self.ties.entry(b).or_default().push(a);
        }
    }

    fn node(&mut self, name: &str, node: &Node) {
        let (inputs, outputs) = (&node.inputs, &node.outputs);
        let first_output = || outputs.iter().take(1).cycle();
        match name {
            _ if LOGIC.contains(&name) => self.boolean.extend(inputs.iter().chain(outputs)),
            _ if COMPARISONS.contains(&name) => {
                self.boolean.extend(outputs);
                self.tie(inputs, inputs.iter().skip(1));
            }
            _ if MOVES.contains(&name) => self.tie(inputs.iter().chain(outputs), first_output()),
            "Where" => {
                self.boolean.extend(inputs.first());
                self.tie(inputs.iter().skip(1), first_output());
            }
            "Compress" => {
                self.boolean.extend(inputs.get(1));
                self.tie(inputs, outputs);
            }
            "If" => {
                self.boolean.extend(inputs.first());
                node.regions.iter().for_each(|branch| self.tie(&branch.results, outputs));
            }
            "Loop" => {
                self.boolean.extend(inputs.get(1));
                for body in &node.regions {
                    self.boolean.extend(body.arguments.get(1).into_iter().chain(body.results.first()));
                    self.tie(inputs, &body.arguments);
                    self.tie(body.arguments.iter().skip(1), &body.results);
                    self.tie(body.results.iter().skip(1), outputs);
                }
            }
            _ => {}
        }
    }
}
