// RUN: hip-mlir-opt %s --split-input-file --convert-onnx-to-hip --hip-fuse | FileCheck %s

// A transpose after a product becomes where its elements are stored.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: "hip.kernel"(%arg0, %arg1)
// CHECK: "hip.contract"
// CHECK: fn = "tanh"
// CHECK: kind = "anchored", space = "1, s0, 32"{{.*}}stores = [{home = "i2, i1", layout = "s0*i0 + i1"}]
// CHECK-NEXT: return
func.func @main_graph(%x: tensor<?x64xf16>, %w: tensor<64x32xf16>) -> tensor<32x?xf16> {
  %0 = "onnx.MatMul"(%x, %w) : (tensor<?x64xf16>, tensor<64x32xf16>) -> tensor<?x32xf16>
  %1 = "onnx.Transpose"(%0) : (tensor<?x32xf16>) -> tensor<32x?xf16>
  %2 = "onnx.Tanh"(%1) : (tensor<32x?xf16>) -> tensor<32x?xf16>
  return %2 : tensor<32x?xf16>
}

// -----

// Two reductions along the same rows share a kernel with the maps around them.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: "hip.kernel"(%arg0)
// CHECK: combine = "max"
// CHECK: combine = "sum"
// CHECK: kind = "rows", space = "7*s0, 5"
// CHECK-NEXT: return
func.func @main_graph(%x: tensor<?x5x7xf32>) -> tensor<?x5x7xf32> {
  %0 = "onnx.Softmax"(%x) {axis = 1 : si64} : (tensor<?x5x7xf32>) -> tensor<?x5x7xf32>
  return %0 : tensor<?x5x7xf32>
}

// -----

// Between convolutions, the buffer has its channels last.
// CHECK-LABEL: func.func @main_graph
// CHECK: kind = "pointwise"
// CHECK: kind = "anchored"{{.*}}stores = [{home = "0, i2, div(i1, 6), mod(i1, 6)", layout = "i1 + 48*i2 + 8*i3"}]
// CHECK: kind = "anchored"
// CHECK-NEXT: return
func.func @main_graph(%x: tensor<1x8x8x8xf16>, %w: tensor<8x8x3x3xf16>) -> tensor<1x8x4x4xf16> {
  %0 = "onnx.Conv"(%x, %w) : (tensor<1x8x8x8xf16>, tensor<8x8x3x3xf16>) -> tensor<1x8x6x6xf16>
  %positive = "onnx.Relu"(%0) : (tensor<1x8x6x6xf16>) -> tensor<1x8x6x6xf16>
  %1 = "onnx.Conv"(%positive, %w) : (tensor<1x8x6x6xf16>, tensor<8x8x3x3xf16>) -> tensor<1x8x4x4xf16>
  return %1 : tensor<1x8x4x4xf16>
}

// -----

// A costly map is stored before it is broadcast; a cheap one is repeated.
// CHECK-LABEL: func.func @main_graph
// CHECK: fn = "exp"
// CHECK: kind = "pointwise", space = "8"
// CHECK: fn = "neg"
// CHECK: kind = "pointwise", space = "800"
// CHECK-NEXT: return
func.func @main_graph(%x: tensor<100x8xf32>, %row: tensor<8xf32>) -> tensor<100x8xf32> {
  %0 = "onnx.Exp"(%row) : (tensor<8xf32>) -> tensor<8xf32>
  %1 = "onnx.Neg"(%row) : (tensor<8xf32>) -> tensor<8xf32>
  %2 = "onnx.Sum"(%x, %0, %1) : (tensor<100x8xf32>, tensor<8xf32>, tensor<8xf32>) -> tensor<100x8xf32>
  return %2 : tensor<100x8xf32>
}
