// RUN: hip-mlir-opt %s --split-input-file --convert-onnx-to-hip --hip-pack-weights | FileCheck %s

// CHECK-LABEL: func.func @main_graph
// CHECK: %[[PACKED:[0-9]+]] = "hip.materialize"{{.*}} -> tensor<1x80x8xf32>
// CHECK-NEXT: "hip.contract"(%{{[0-9]+}}, %[[PACKED]])
func.func @main_graph(%x: tensor<?x8xf32>) -> tensor<?x80xf32> {
  %w = "onnx.Constant"() {location = "weights.bin", offset = 0 : i64, size = 2560 : i64} : () -> tensor<8x80xf32>
  %y = "onnx.MatMul"(%x, %w) : (tensor<?x8xf32>, tensor<8x80xf32>) -> tensor<?x80xf32>
  return %y : tensor<?x80xf32>
}

// -----

// Packing these would store them four times as large.
// CHECK-LABEL: func.func @main_graph
// CHECK-NOT: hip.materialize
// CHECK: "hip.contract"
func.func @main_graph(%x: tensor<?x8xf32>) -> tensor<?x80xf32> {
  %bytes = "onnx.Constant"() {location = "weights.bin", offset = 0 : i64, size = 640 : i64} : () -> tensor<8x80xi8>
  %w = "onnx.Cast"(%bytes) {to = f32} : (tensor<8x80xi8>) -> tensor<8x80xf32>
  %y = "onnx.MatMul"(%x, %w) : (tensor<?x8xf32>, tensor<8x80xf32>) -> tensor<?x80xf32>
  return %y : tensor<?x80xf32>
}
