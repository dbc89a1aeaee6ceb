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

// -----

// A mask that is the same for all queries is computed for one.
// CHECK-LABEL: func.func @main_graph
// CHECK-NOT: fn = "and"
// CHECK: {fn = "select"} {{.*}} -> tensor<1x8xf32>
// CHECK-NEXT: "hip.view"{{.*}} -> tensor<5x8xf32>
// CHECK-NEXT: return
func.func @main_graph(%seen: tensor<1x8xi1>) -> tensor<5x8xf32> {
  %all = "hip.constant"() {value = dense<true> : tensor<5x8xi1>} : () -> tensor<5x8xi1>
  %kept = "hip.constant"() {value = dense<0.0> : tensor<5x8xf32>} : () -> tensor<5x8xf32>
  %hidden = "hip.constant"() {value = dense<-1.0e4> : tensor<5x8xf32>} : () -> tensor<5x8xf32>
  %0 = "hip.view"(%seen) {index = "0, i1"} : (tensor<1x8xi1>) -> tensor<5x8xi1>
  %1 = "hip.map"(%all, %0) {fn = "and"} : (tensor<5x8xi1>, tensor<5x8xi1>) -> tensor<5x8xi1>
  %2 = "hip.map"(%1, %kept, %hidden) {fn = "select"} : (tensor<5x8xi1>, tensor<5x8xf32>, tensor<5x8xf32>) -> tensor<5x8xf32>
  return %2 : tensor<5x8xf32>
}
