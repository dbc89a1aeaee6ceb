// RUN: hip-mlir-opt %s --cse | FileCheck %s

// CHECK: %0 = "hip.map"(%arg0) {fn = "exp"}
// CHECK-NEXT: %1 = "hip.map"(%arg0) {fn = "log"}
// CHECK-NEXT: "hip.map"(%0, %0) {fn = "add"}
func.func @main_graph(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %0 = "hip.map"(%x) {fn = "exp"} : (tensor<4xf32>) -> tensor<4xf32>
  %1 = "hip.map"(%x) {fn = "exp"} : (tensor<4xf32>) -> tensor<4xf32>
  %2 = "hip.map"(%x) {fn = "log"} : (tensor<4xf32>) -> tensor<4xf32>
  %3 = "hip.map"(%0, %1) {fn = "add"} : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %2, %3 : tensor<4xf32>, tensor<4xf32>
}
