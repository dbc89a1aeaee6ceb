// RUN: hip-mlir-opt %s --split-input-file --hip-split-depth --dce | FileCheck %s

// CHECK-LABEL: func.func @main_graph
// CHECK: "hip.contract"{{.*}}(tensor<4x16x512xf16>, tensor<4x64x512xf16>) -> tensor<4x16x64xf32>
// CHECK-NOT: hip.contract
// CHECK: narrow
// CHECK-NEXT: "hip.reduce"
func.func @main_graph(%x: tensor<1x16x2048xf16>) -> tensor<1x16xf16> {
  %w = "hip.constant"() {value = dense<1.0> : tensor<1x64x2048xf16>} : () -> tensor<1x64x2048xf16>
  %p = "hip.contract"(%x, %w) : (tensor<1x16x2048xf16>, tensor<1x64x2048xf16>) -> tensor<1x16x64xf16>
  %y = "hip.reduce"(%p) {combine = "max", axes = 1} : (tensor<1x16x64xf16>) -> tensor<1x16xf16>
  return %y : tensor<1x16xf16>
}

// -----

// This many rows fill the chip as they are.
// CHECK-LABEL: func.func @main_graph
// CHECK: "hip.contract"{{.*}} -> tensor<1x4096x64xf16>
func.func @main_graph(%x: tensor<1x4096x2048xf16>) -> tensor<1x4096xf16> {
  %w = "hip.constant"() {value = dense<1.0> : tensor<1x64x2048xf16>} : () -> tensor<1x64x2048xf16>
  %p = "hip.contract"(%x, %w) : (tensor<1x4096x2048xf16>, tensor<1x64x2048xf16>) -> tensor<1x4096x64xf16>
  %y = "hip.reduce"(%p) {combine = "max", axes = 1} : (tensor<1x4096x64xf16>) -> tensor<1x4096xf16>
  return %y : tensor<1x4096xf16>
}

// -----

// With no reduction after it, adding the parts takes a launch, which a long sum pays for.
// CHECK-LABEL: func.func @main_graph
// CHECK: "hip.contract"{{.*}} -> tensor<8x16x64xf32>
// CHECK: "hip.materialize"
func.func @main_graph(%x: tensor<1x16x2048xf16>) -> tensor<1x16x64xf16> {
  %w = "hip.constant"() {value = dense<1.0> : tensor<1x64x2048xf16>} : () -> tensor<1x64x2048xf16>
  %p = "hip.contract"(%x, %w) : (tensor<1x16x2048xf16>, tensor<1x64x2048xf16>) -> tensor<1x16x64xf16>
  return %p : tensor<1x16x64xf16>
}

// -----

// A short one does not.
// CHECK-LABEL: func.func @main_graph
// CHECK: "hip.contract"{{.*}} -> tensor<1x16x64xf16>
func.func @main_graph(%x: tensor<1x16x512xf16>) -> tensor<1x16x64xf16> {
  %w = "hip.constant"() {value = dense<1.0> : tensor<1x64x512xf16>} : () -> tensor<1x64x512xf16>
  %p = "hip.contract"(%x, %w) : (tensor<1x16x512xf16>, tensor<1x64x512xf16>) -> tensor<1x16x64xf16>
  return %p : tensor<1x16x64xf16>
}
