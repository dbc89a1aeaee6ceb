// RUN: hip-mlir-opt %s --dce | FileCheck %s

// A read has no result, but binds symbols, so it stays with what it reads.
// CHECK: func.func @main_graph
// CHECK-NEXT: fn = "abs"
// CHECK-NEXT: "hip.read"
// CHECK-NEXT: return %arg0
func.func @main_graph(%x: tensor<1xi64>) -> tensor<1xi64> {
  %0 = "hip.map"(%x) {fn = "neg"} : (tensor<1xi64>) -> tensor<1xi64>
  %1 = "hip.map"(%0, %0) {fn = "mul"} : (tensor<1xi64>, tensor<1xi64>) -> tensor<1xi64>
  %2 = "hip.map"(%x) {fn = "abs"} : (tensor<1xi64>) -> tensor<1xi64>
  "hip.read"(%2) {symbols = "s0"} : (tensor<1xi64>) -> ()
  return %x : tensor<1xi64>
}
