// The ONNX dialect is read in all its forms, and what is printed reads back as the same text.
// RUN: hip-mlir-opt --split-input-file %s -o %t && FileCheck %s < %t
// RUN: hip-mlir-opt --split-input-file %t | diff %t -

// CHECK-LABEL: @main_graph(%arg0: tensor<?x64xf16> {onnx.name = "x"}) -> (tensor<?x64xf32> {onnx.name = "y"})
// CHECK-NEXT: %0 = "onnx.Constant"() {value = dense<0.5> : tensor<64xf16>}
// CHECK-NEXT: %1:4 = "onnx.Custom"(%arg0, %arg0, %0) {function_name = "SkipSimplifiedLayerNormalization",
// CHECK-SAME: domain_name = "com.microsoft", epsilon = 1.0e-6 : f32, onnx_node_name = "norm"}
// CHECK-SAME: -> (tensor<?x64xf16>, none, none, tensor<?x64xf16>)
// CHECK-NEXT: %2 = "onnx.Cast"(%1#0) {saturate = 1 : si64, to = f32}
// CHECK-NEXT: "onnx.Return"(%2)
module {
  func.func @main_graph(%x: tensor<?x64xf16> {onnx.name = "x"}) -> (tensor<?x64xf32> {onnx.name = "y"}) {
    %gain = "onnx.Constant"() {value = dense<5.000000e-01> : tensor<64xf16>} : () -> tensor<64xf16>
    %n:4 = "onnx.Custom"(%x, %x, %gain) {function_name = "SkipSimplifiedLayerNormalization",
        domain_name = "com.microsoft", epsilon = 1.0e-06 : f32, onnx_node_name = "norm"}
        : (tensor<?x64xf16>, tensor<?x64xf16>, tensor<64xf16>) -> (tensor<?x64xf16>, none, none, tensor<?x64xf16>)
    %y = "onnx.Cast"(%n#0) {to = f32, saturate = 1 : si64} : (tensor<?x64xf16>) -> tensor<?x64xf32>
    "onnx.Return"(%y) : (tensor<?x64xf32>) -> ()
  }
  "onnx.EntryPoint"() {func = @main_graph} : () -> ()
}

// -----

// Other functions are passed over; unnamed inputs and outputs are numbered; absent inputs share one value.
// CHECK-LABEL: @main_graph(%arg0: tensor<*xbf16> {onnx.name = "input_0"}
// CHECK-SAME: {onnx.name = "output_1"}) attributes {onnx.graph.name = "say \"hi\"\0A"}
// CHECK-NEXT: %none = "onnx.NoValue"() {value} : () -> none
// CHECK-NEXT: "onnx.Clip"(%arg0, %none, %none) {node.outputs = ["clipped"]}
// CHECK-NEXT: "onnx.ReduceMean"(%arg1) {axes = [0, -1], keepdims = 0 : si64, onnx.since_version = 13}
// CHECK-NEXT: "onnx.Custom"(%arg2) {function_name = "Odd", domain_name = "my.ops",
// CHECK-SAME: floats = [1.0 : f32, 2.5 : f32], none = [], words = ["a", "b"]}
// CHECK-SAME: (!onnx.foreign<"tensor<2x!onnx.String>">) -> ()
// CHECK-NOT: Neg
module @named attributes {producer = "test"} {
  func.func private @declared(tensor<f32>) -> tensor<f32>
  func.func @never_called(%x: tensor<f32>) -> tensor<f32> {
    %y = "onnx.Neg"(%x) : (tensor<f32>) -> tensor<f32>
    return %y : tensor<f32>
  }
  func.func @main_graph(%x: tensor<*xbf16>, %m: tensor<2x0xf64>, %s: tensor<2x!onnx.String>)
      -> (tensor<*xbf16>, tensor<f64>) attributes {onnx.graph.name = "say \"hi\"\n"} {
    %a = "onnx.NoValue"() {value} : () -> none
    %b = "onnx.NoValue"() <{value}> : () -> none // A comment may end any line.
    %c = "onnx.Clip"(%x, %a, // Or interrupt one.
        %b) {node.outputs = ["clipped"]} : (tensor<*xbf16>, none, none) -> tensor<*xbf16> loc("a.py":3:4)
    %r = "onnx.ReduceMeanV13"(%m) {axes = array<i64: 0, -1>, keepdims = 0 : i64} : (tensor<2x0xf64>) -> tensor<f64>
    "onnx.Custom"(%s) {function_name = "Odd", domain_name = "my.ops", floats = [1, 2.5], words = ["a", "b"], none = [],
        tool.note} : (tensor<2x!onnx.String>) -> ()
    return %c, %r : tensor<*xbf16>, tensor<f64>
  }
  "onnx.EntryPoint"() <{func = @main_graph}> : () -> ()
}

// -----

// CHECK-LABEL: "constants"
// CHECK-NEXT: dense<{{\[\[}}1, -2], [3, 9007199254740993]]> : tensor<2x2xi64>
// CHECK-NEXT: dense<[0xFF800000, 1.0e30, -0.0]> : tensor<3xf32>
// CHECK-NEXT: dense<[true, false]> : tensor<2xi1>
// CHECK-NEXT: dense<[1.0, -2.0]> : tensor<2xf16>
// CHECK-NEXT: dense<[-8, 7, 1]> : tensor<3xi4>
// CHECK-NEXT: dense<18446744073709551615> : tensor<ui64>
// CHECK-NEXT: dense<> : tensor<0x3xi32>
// CHECK-NEXT: dense<255> : tensor<32768x32768xui8>
// CHECK-NEXT: text{{.}}weights.bin", offset = 64, size = 32} : () -> tensor<8xf32>
// CHECK-NEXT: "onnx.ConstantOfShape"(%arg0) {value = dense<1.0> : tensor<1xf32>}
func.func @main_graph(%shape: tensor<1xi64>) attributes {onnx.graph.name = "constants"} {
  %0 = "onnx.Constant"() {value = dense<[[1, -2], [3, 9007199254740993]]> : tensor<2x2xi64>} : () -> tensor<2x2xi64>
  %1 = "onnx.Constant"() {value = dense<[0xFF800000, 1.0e+30, -0.0]> : tensor<3xf32>} : () -> tensor<3xf32>
  %2 = "onnx.Constant"() {value = dense<[true, false]> : tensor<2xi1>} : () -> tensor<2xi1>
  %3 = "onnx.Constant"() {value = dense<"0x003C00C0"> : tensor<2xf16>} : () -> tensor<2xf16>
  %4 = "onnx.Constant"() {value = dense<[-8, 7, 1]> : tensor<3xi4>} : () -> tensor<3xi4>
  %5 = "onnx.Constant"() {value = dense<18446744073709551615> : tensor<ui64>} : () -> tensor<ui64>
  %6 = "onnx.Constant"() {value = dense<> : tensor<0x3xsi32>} : () -> tensor<0x3xsi32>
  %7 = "onnx.Constant"() {value = dense<255> : tensor<32768x32768xui8>} : () -> tensor<32768x32768xui8>
  %8 = "onnx.Constant"() {location = "weights.bin", offset = 64 : i64, size = 32 : i64} : () -> tensor<8xf32>
  %9 = "onnx.ConstantOfShape"(%shape) {value = dense<[1.0]> : tensor<1xf32>} : (tensor<1xi64>) -> tensor<?xf32>
  return
}

// -----

// CHECK-LABEL: "regions"
// CHECK-NEXT: %0 = "onnx.Loop"(%arg0, %arg1, %arg2) ({
// CHECK-NEXT: ^bb0(%arg3: tensor<i64>, %arg4: tensor<i1>, %arg5: tensor<4xf32>):
// CHECK-NEXT:   %1 = "onnx.If"(%arg4) ({
// CHECK-NEXT:     %2 = "onnx.Add"(%arg5, %arg2)
// CHECK-NEXT:     "onnx.Yield"(%2)
// CHECK-NEXT:   }, {
// CHECK-NEXT:     %3 = "onnx.Neg"(%arg5)
// CHECK:        "onnx.Yield"(%arg4, %1)
// CHECK-NEXT: }) : (tensor<i64>, tensor<i1>, tensor<4xf32>) -> tensor<4xf32>
func.func @main_graph(%n: tensor<i64>, %go: tensor<i1>, %x: tensor<4xf32>) -> tensor<4xf32>
    attributes {onnx.graph.name = "regions"} {
  %last = "onnx.Loop"(%n, %go, %x) ({
  ^bb0(%i: tensor<i64>, %c: tensor<i1>, %sum: tensor<4xf32>):
    %next = "onnx.If"(%c) ({
    ^bb0():
      %v = "onnx.Add"(%sum, %x) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
      "onnx.Yield"(%v) : (tensor<4xf32>) -> ()
    }, {
      %v = "onnx.Neg"(%sum) : (tensor<4xf32>) -> tensor<4xf32>
      "onnx.Yield"(%v) : (tensor<4xf32>) -> ()
    }) : (tensor<i1>) -> tensor<4xf32>
    "onnx.Yield"(%c, %next) : (tensor<i1>, tensor<4xf32>) -> ()
  }) : (tensor<i64>, tensor<i1>, tensor<4xf32>) -> tensor<4xf32>
  return %last : tensor<4xf32>
}

// -----

// ui8 becomes i1 where it stands for bool, and nowhere else.
// CHECK-LABEL: @main_graph(%arg0: tensor<4xi1> {{.*}}, %arg1: tensor<4xui8>
// CHECK-NEXT: "onnx.Identity"(%arg0) : (tensor<4xi1>) -> tensor<4xi1>
// CHECK-NEXT: "onnx.Where"(%0, %arg1, %arg1) : (tensor<4xi1>, tensor<4xui8>, tensor<4xui8>) -> tensor<4xui8>
// CHECK-NEXT: "onnx.Cast"(%1) {to = i1} : (tensor<4xui8>) -> tensor<4xi1>
// CHECK-NEXT: "onnx.Not"(%2) : (tensor<4xi1>) -> tensor<4xi1>
func.func @main_graph(%mask: tensor<4xui8>, %bytes: tensor<4xui8>) -> tensor<4xui8> {
  %0 = "onnx.Identity"(%mask) : (tensor<4xui8>) -> tensor<4xui8>
  %1 = "onnx.Where"(%0, %bytes, %bytes) : (tensor<4xui8>, tensor<4xui8>, tensor<4xui8>) -> tensor<4xui8>
  %2 = "onnx.Cast"(%1) {to = ui8} : (tensor<4xui8>) -> tensor<4xui8>
  %3 = "onnx.Not"(%2) : (tensor<4xui8>) -> tensor<4xui8>
  return %3 : tensor<4xui8>
}
