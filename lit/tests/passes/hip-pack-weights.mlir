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

// -----

// Quantised words and their scales go into tiles of eight rows. Default zero points are not stored.
// CHECK-LABEL: func.func @main_graph
// CHECK: "hip.materialize"{{.*}} -> tensor<1x2x2x8x16xui32>
// CHECK: "hip.materialize"{{.*}} -> tensor<1x2x2x8x4xf16>
// CHECK-NOT: hip.materialize
// CHECK: "hip.quantized_contract"
func.func @main_graph(%x: tensor<?x256xf16>) -> tensor<?x16xf16> {
  %w = "onnx.Constant"() {location = "weights.bin", offset = 0 : i64, size = 2048 : i64} : () -> tensor<16x8x16xui8>
  %s = "onnx.Constant"() {location = "weights.bin", offset = 2048 : i64, size = 256 : i64} : () -> tensor<16x8xf16>
  %y = "onnx.Custom"(%x, %w, %s) {domain_name = "com.microsoft", function_name = "MatMulNBits", K = 256 : si64, N = 16 : si64, block_size = 32 : si64} : (tensor<?x256xf16>, tensor<16x8x16xui8>, tensor<16x8xf16>) -> tensor<?x16xf16>
  return %y : tensor<?x16xf16>
}
