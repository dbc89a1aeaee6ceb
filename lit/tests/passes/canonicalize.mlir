// RUN: hip-mlir-opt %s --split-input-file --canonicalize | FileCheck %s

// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: return %arg0
func.func @main_graph(%x: tensor<2x3x4xf32>) -> tensor<2x3x4xf32> {
  %0 = "hip.transpose"(%x) {permutation = [1, 2, 0]} : (tensor<2x3x4xf32>) -> tensor<3x4x2xf32>
  %1 = "hip.reshape"(%0) : (tensor<3x4x2xf32>) -> tensor<24xf32>
  %2 = "hip.reshape"(%1) : (tensor<24xf32>) -> tensor<3x4x2xf32>
  %3 = "hip.transpose"(%2) {permutation = [2, 0, 1]} : (tensor<3x4x2xf32>) -> tensor<2x3x4xf32>
  return %3 : tensor<2x3x4xf32>
}

// -----

// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: "hip.view"(%arg0) {index = "-2*i0 + 19"}
// CHECK-NEXT: return
func.func @main_graph(%x: tensor<20xf32>) -> tensor<5xf32> {
  %0 = "hip.view"(%x) {index = "2*i0 + 1"} : (tensor<20xf32>) -> tensor<10xf32>
  %1 = "hip.view"(%0) {index = "9 - i0"} : (tensor<10xf32>) -> tensor<5xf32>
  return %1 : tensor<5xf32>
}
