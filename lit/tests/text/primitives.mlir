// Each primitive is read and printed, and what is printed reads back as the same text.
// RUN: hip-mlir-opt --split-input-file %s -o %t && FileCheck %s < %t
// RUN: hip-mlir-opt --split-input-file %t | diff %t -

// A use may leave out the encoding, and a bare `?` takes a symbol that the text does not name.
// CHECK-LABEL: @main_graph(%arg0: tensor<?x8xf32, "s0, 8"> {{.*}}, %arg1: tensor<?xi64, "s4">
// CHECK-NEXT: "hip.constant"() {value = dense<2.0> : tensor<f32>} : () -> tensor<?x8xf32, "s0, 8">
// CHECK-NEXT: "hip.map"(%arg0, %0) {fn = "mul"} : (tensor<?x8xf32, "s0, 8">, {{.*}} loc("scale")
// CHECK-NEXT: "hip.transpose"(%1) {permutation = [1, 0]}
// CHECK-NEXT: "hip.reshape"(%2) : (tensor<8x?xf32, "8, s0">) -> tensor<?xf32, "8*s0">
// CHECK-NEXT: "hip.view"(%3) {index = "8*i1 + div(i2, 2)"}
// CHECK-NEXT: "hip.materialize"(%4)
// CHECK-NEXT: "hip.contract"(%4, %5)
// CHECK-NEXT: "hip.reduce"(%6) {combine = "max", axes = 2}
// CHECK-NEXT: "hip.iota"() {value = "2*i0 + 1"}
// CHECK-NEXT: "hip.gather"(%arg0, %8) {index = "i1, i0", limits = "s0"}
// CHECK-NEXT: "hip.join"(%7, %9) {pieces = [{when = "{{.+}}", index = "0"}, {when = "1", index = "i0 - 1"}]}
// CHECK-NEXT: "hip.check"() {condition = "nonzero(s0)", message = "{} is empty", values = "s0"} : () -> ()
// CHECK-NEXT: "hip.define"() {symbol = "s3", value = "min(s0, 4)"}
// CHECK-NEXT: "hip.refine"(%arg1) : (tensor<?xi64, "s4">) -> tensor<2xi64>
// CHECK-NEXT: "hip.read"(%11) {symbols = "s1, n2"}
// CHECK-NEXT: return %10 : tensor<4xf32>
func.func @main_graph(%x: tensor<?x8xf32, "s0, 8">, %sizes: tensor<?xi64>) -> tensor<4xf32> {
  %two = "hip.constant"() {value = dense<2.0> : tensor<f32>} : () -> tensor<?x8xf32, "s0, 8">
  %m = "hip.map"(%x, %two) {fn = "mul"} : (tensor<?x8xf32>, tensor<?x8xf32>) -> tensor<?x8xf32, "s0, 8"> loc("scale")
  %t = "hip.transpose"(%m) {permutation = [1, 0]} : (tensor<?x8xf32>) -> tensor<8x?xf32, "8, s0">
  %flat = "hip.reshape"(%t) : (tensor<8x?xf32>) -> tensor<?xf32, "s0 * 8">
  %v = "hip.view"(%flat) {index = "div(i2, 2) + i1 * 8"} : (tensor<?xf32>) -> tensor<1x?x16xf32, "1, s0, 16">
  %w = "hip.materialize"(%v) : (tensor<1x?x16xf32>) -> tensor<1x?x16xf32, "1, s0, 16">
  %c = "hip.contract"(%v, %w) : (tensor<1x?x16xf32>, tensor<1x?x16xf32>) -> tensor<1x?x?xf32, "1, s0, s0">
  %r = "hip.reduce"(%c) {combine = "max", axes = 2} : (tensor<1x?x?xf32>) -> tensor<1xf32>
  %i = "hip.iota"() {value = "1 + 2*i0"} : () -> tensor<3xi64>
  %g = "hip.gather"(%x, %i) {index = "i1, i0", limits = "s0"} : (tensor<?x8xf32>, tensor<3xi64>) -> tensor<3xf32>
  %j = "hip.join"(%r, %g) {pieces = [{when = "nonnegative(-i0)", index = "0"}, {when = "1", index = "i0 - 1"}]}
      : (tensor<1xf32>, tensor<3xf32>) -> tensor<4xf32>
  "hip.check"() {condition = "nonzero(s0)", message = "{} is empty", values = "s0"} : () -> ()
  "hip.define"() {symbol = "s3", value = "min(s0, 4)"} : () -> ()
  %pair = "hip.refine"(%sizes) : (tensor<?xi64>) -> tensor<2xi64>
  "hip.read"(%pair) {symbols = "s1, n2"} : (tensor<2xi64>) -> ()
  return %j : tensor<4xf32>
}

// -----

// CHECK-LABEL: "regions"
// CHECK-NEXT: %0 = "hip.while"(%arg0) ({
// CHECK-NEXT: ^bb0(%arg1: tensor<4x2xf16>):
// CHECK-NEXT:   %1 = "hip.if"() ({
// CHECK-NEXT:     %2 = "hip.kernel"(%arg1) ({
// CHECK-NEXT:     ^bb0(%arg2: tensor<4x2xf16>):
// CHECK-NEXT:       %3 = "hip.map"(%arg2) {fn = "exp"}
// CHECK-NEXT:       "hip.yield"(%3)
// CHECK-NEXT:     }) {kind = "pointwise", space = "8", layouts = ["2*i0 + i1"],
// CHECK-SAME:         stores = [{home = "div(i0, 2), mod(i0, 2)", layout = "i0 + 4*i1"}]}
// CHECK:        }) {condition = "mod(s0, 2)", symbols = [{symbol = "s1", values = "1, 2"}]}
// CHECK:      }) {condition = "nonzero(s0)", symbols = [{symbol = "s0", first = "5", next = "s0 - 1"}]}
func.func @main_graph(%x: tensor<4x2xf16>) -> tensor<4x2xf16> attributes {onnx.graph.name = "regions"} {
  %last = "hip.while"(%x) ({
  ^bb0(%state: tensor<4x2xf16>):
    %next = "hip.if"() ({
      %k = "hip.kernel"(%state) ({
      ^bb0(%in: tensor<4x2xf16>):
        %e = "hip.map"(%in) {fn = "exp"} : (tensor<4x2xf16>) -> tensor<4x2xf16>
        "hip.yield"(%e) : (tensor<4x2xf16>) -> ()
      }) {kind = "pointwise", space = "8", layouts = ["2*i0 + i1"],
          stores = [{home = "div(i0, 2), mod(i0, 2)", layout = "i0 + 4*i1"}]} : (tensor<4x2xf16>) -> tensor<4x2xf16>
      "hip.yield"(%k) : (tensor<4x2xf16>) -> ()
    }, {
      "hip.yield"(%state) : (tensor<4x2xf16>) -> ()
    }) {condition = "mod(s0, 2)", symbols = [{symbol = "s1", values = "1, 2"}]} : () -> tensor<4x2xf16>
    "hip.yield"(%next) : (tensor<4x2xf16>) -> ()
  }) {condition = "nonzero(s0)", symbols = [{symbol = "s0", first = "5", next = "s0 - 1"}]}
      : (tensor<4x2xf16>) -> tensor<4x2xf16>
  return %last : tensor<4x2xf16>
}

// -----

// CHECK: "hip.rnn"(%arg0, %arg1, %arg2) {first_backward = 1, phases = [{gates = 1, update = "float16 argument; {{.*}}; float32 0.5; float32 mul 1 3; yield 4 2"}]}
func.func @main_graph(%weights: tensor<2x1x8x8xf16>, %first: tensor<2x3x8xf32>, %given: tensor<5x2x3x8xf16>) -> tensor<5x2x3x8xf32> {
  %y, %last = "hip.rnn"(%weights, %first, %given) {first_backward = 1, phases = [{gates = 1, update = "float16 argument; float32 argument; float32 argument; float32 0.5; float32 mul 1 3; yield 4 2"}]} : (tensor<2x1x8x8xf16>, tensor<2x3x8xf32>, tensor<5x2x3x8xf16>) -> (tensor<5x2x3x8xf32>, tensor<2x3x8xf32>)
  return %y : tensor<5x2x3x8xf32>
}

// -----

// CHECK: "hip.depthwise"(%arg0, %arg1) {windows = [{stride = 2, dilation = 1, before = "mod(s0, 2)"}, {stride = 1, dilation = 3, before = "0"}]}
func.func @main_graph(%image: tensor<1x?x9x8xf32, "1, s0, 9, 8">, %weights: tensor<3x2x8xf32>) -> tensor<1x4x6x8xf32> {
  %y = "hip.depthwise"(%image, %weights) {windows = [{stride = 2, dilation = 1, before = "mod(s0, 2)"}, {stride = 1, dilation = 3, before = "0"}]} : (tensor<1x?x9x8xf32>, tensor<3x2x8xf32>) -> tensor<1x4x6x8xf32>
  return %y : tensor<1x4x6x8xf32>
}
