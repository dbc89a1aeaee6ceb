//! What the LIT tests of the text cannot see: the graph behind it, and odd input.

use super::*;
use crate::{Attribute, DType, Data, Op, Scalar, Type};

const ONNX: &str = include_str!("../../../../lit/tests/text/onnx.mlir");
const PRIMITIVES: &str = include_str!("../../../../lit/tests/text/primitives.mlir");

fn samples() -> impl Iterator<Item = &'static str> {
    [ONNX, PRIMITIVES].into_iter().flat_map(|text| text.split("// -----"))
}

fn constant(value: &str, ty: &str) -> Graph {
    let text = format!(
        "func.func @f() -> {ty} {{ %0 = \"onnx.Constant\"() {{value = {value} : {ty}}} : () -> {ty} return %0 : {ty} }}"
    );
    parse(&text).unwrap()
}

fn data(graph: &Graph) -> &Data {
    let Op::Constant(data) = &graph.body.nodes[0].op else { panic!("not a constant") };
    data
}

#[test]
fn an_onnx_node_keeps_its_meaning() {
    let graph = parse(ONNX.split("// -----").next().unwrap()).unwrap();
    let [_, norm, cast] = &graph.body.nodes[..] else { panic!("three nodes were expected") };
    let (Op::Onnx(norm_op), Op::Onnx(cast_op)) = (&norm.op, &cast.op) else { panic!("not ONNX operators") };
    assert_eq!((&*norm_op.domain, &*norm_op.name), ("com.microsoft", "SkipSimplifiedLayerNormalization"));
    assert_eq!(norm_op.attributes, [("epsilon".to_owned(), Attribute::Float(1e-6))].into());
    assert_eq!((&*norm.label, &graph[norm.outputs[1]].ty), ("norm", &Type::None));
    assert_eq!(cast_op.attributes["to"], Attribute::Int(1));
    assert_ne!(graph.tensor(cast.inputs[0]).shape[0], graph.tensor(cast.outputs[0]).shape[0]);
    assert_eq!(graph.output_names, ["y"]);
}

#[test]
fn a_huge_splat_stays_one_element() {
    assert_eq!(data(&constant("dense<0.5>", "tensor<65536x65536xf16>")), &Data::Splat(vec![0x00, 0x38]));
}

#[test]
fn constants_of_every_type_survive_printing() {
    for &dtype in DType::ALL {
        for count in [2, 300] {
            let edges = [f64::NEG_INFINITY, f64::NAN, -0.0, 7.038531e-26, 1e30, 0.1];
            let values = (0..count).map(|index: i64| match dtype.is_float() {
                true => Scalar::Float(edges[index as usize % edges.len()]),
                false => Scalar::Int(index.wrapping_mul(0x1234_5678_9abc_def1) ^ i64::MIN),
            });
            let mut graph = constant("dense<0>", &format!("tensor<2x{}x{}>", count / 2, syntax::element_name(dtype)));
            graph.body.nodes[0].op = Op::Constant(Data::from_scalars(dtype, values));
            assert_eq!(data(&parse(&print(&graph)).unwrap()), data(&graph), "{count} of {dtype}");
        }
    }
}

#[test]
fn an_elided_constant_parses_but_cannot_be_read() {
    let graph = constant(&format!("dense<\"0x{}\">", "01".repeat(2000)), "tensor<2000xui8>");
    let elided = parse(&print_elided(&graph)).unwrap();
    assert!(data(&elided).read().unwrap_err().to_string().contains("left out of the MLIR text"));
    assert_eq!(print(&elided), print_elided(&graph));
}

#[test]
fn line_ends_and_byte_order_marks_change_nothing() {
    for text in samples() {
        assert_eq!(parse(&format!("\u{feff}{}", text.replace('\n', "\r\n"))), Ok(parse(text).unwrap()));
    }
}

#[test]
fn deep_nesting_is_refused() {
    for opening in ["module {", "\"a.b\"() ({", "tensor<", "[", "{a = "] {
        let prefix = if opening.starts_with(['m', '"']) { "" } else { "\"a.b\"() {a = " };
        let error = parse(&format!("{prefix}{}", opening.repeat(100_000))).unwrap_err();
        assert!(error.to_string().contains("nested more than 64"), "{opening}: {error}");
    }
}
