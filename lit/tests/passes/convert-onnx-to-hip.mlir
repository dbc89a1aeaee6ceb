// RUN: hip-mlir-opt %s --split-input-file --convert-onnx-to-hip --dce | FileCheck %s

// Shape arithmetic leaves no node: it ends up in the result's type.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: "hip.reshape"(%arg0) : {{.*}} -> tensor<?x8xf32, "s0*s1, 8">
// CHECK-NEXT: return
func.func @main_graph(%x: tensor<?x?x8xf32>) -> tensor<?x8xf32> {
  %shape = "onnx.Shape"(%x) {start = 2 : si64} : (tensor<?x?x8xf32>) -> tensor<1xi64>
  %rest = "onnx.Constant"() {value = dense<-1> : tensor<1xi64>} : () -> tensor<1xi64>
  %wanted = "onnx.Concat"(%rest, %shape) {axis = 0 : si64} : (tensor<1xi64>, tensor<1xi64>) -> tensor<2xi64>
  %y = "onnx.Reshape"(%x, %wanted) : (tensor<?x?x8xf32>, tensor<2xi64>) -> tensor<?x8xf32>
  return %y : tensor<?x8xf32>
}

// -----

// Either of two dynamic sizes may be 1.
// CHECK-LABEL: func.func @main_graph
// CHECK: "hip.check"{{.*}}cannot broadcast
// CHECK: "hip.view"(%arg0) {index = "i0*nonzero(s0 - 1)"}
// CHECK: "hip.view"(%arg1) {index = "i0*nonzero(s1 - 1)"}
// CHECK: "hip.map"{{.*}}fn = "add"{{.*}} -> tensor<?xf32, "broadcast(s0, s1)">
func.func @main_graph(%a: tensor<?xf32>, %b: tensor<?xf32>) -> tensor<?xf32> {
  %y = "onnx.Add"(%a, %b) : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
  return %y : tensor<?xf32>
}

// -----

// A size that an operator demands becomes part of the input's type.
// CHECK-LABEL: func.func @main_graph
// CHECK-SAME: %arg0: tensor<?x64xf16, "s0, 64">
// CHECK: "hip.contract"
func.func @main_graph(%x: tensor<?x?xf16>, %w: tensor<64x32xf16>) -> tensor<?x32xf16> {
  %y = "onnx.MatMul"(%x, %w) : (tensor<?x?xf16>, tensor<64x32xf16>) -> tensor<?x32xf16>
  return %y : tensor<?x32xf16>
}

// -----

// Only sizes that depend on data are read back.
// CHECK-LABEL: func.func @main_graph
// CHECK: "hip.read"(%arg1) {symbols = "n0"}
// CHECK: "hip.check"() {condition = "nonnegative(n0)"
// CHECK: "hip.define"() {symbol = "s1", value = "n0"}
func.func @main_graph(%x: tensor<1xf32>, %shape: tensor<1xi64>) -> tensor<?xf32> {
  %y = "onnx.Expand"(%x, %shape) : (tensor<1xf32>, tensor<1xi64>) -> tensor<?xf32>
  return %y : tensor<?xf32>
}
