// RUN: hip-mlir-opt %s --split-input-file --hip-split-reductions | FileCheck %s

// CHECK-LABEL: func.func @main_graph
// CHECK: "hip.join"{{.*}} -> tensor<2x128x784xf32>
// CHECK-NEXT: "hip.reduce"{{.*}}combine = "max"{{.*}} -> tensor<2x128xf32>
// CHECK-NEXT: "hip.reduce"{{.*}}combine = "max"{{.*}} -> tensor<2xf32>
func.func @main_graph(%x: tensor<2x100000xf32>) -> tensor<2xf32> {
  %y = "hip.reduce"(%x) {combine = "max", axes = 1} : (tensor<2x100000xf32>) -> tensor<2xf32>
  return %y : tensor<2xf32>
}

// -----

// This many rows fill the chip as they are.
// CHECK-LABEL: func.func @main_graph
// CHECK-NEXT: "hip.reduce"
// CHECK-NEXT: return
func.func @main_graph(%x: tensor<200x100000xf32>) -> tensor<200xf32> {
  %y = "hip.reduce"(%x) {combine = "max", axes = 1} : (tensor<200x100000xf32>) -> tensor<200xf32>
  return %y : tensor<200xf32>
}
