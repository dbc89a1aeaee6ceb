// RUN: hip-mlir-opt %s --convert-onnx-to-hip --cse --dce --hip-merge-siblings --dce | FileCheck %s

// CHECK: "hip.join"{{.*}} -> tensor<1x240x8xf32>
// CHECK: "hip.contract"{{.*}} -> tensor<1x?x240xf32, "1, s0, 240">
// CHECK: "hip.join"{{.*}} -> tensor<240xf32>
// CHECK: %[[SUM:[0-9]+]] = "hip.map"{{.*}}fn = "add"
// CHECK-NEXT: "hip.view"(%[[SUM]]) {index = "0, i1, i2"}
// CHECK-NEXT: "hip.view"(%[[SUM]]) {index = "0, i1, i2 + 80"}
// CHECK-NEXT: "hip.view"(%[[SUM]]) {index = "0, i1, i2 + 160"}
// CHECK-NOT: hip.contract
// CHECK-NOT: hip.map
func.func @main_graph(%x: tensor<?x8xf32>) -> (tensor<?x80xf32>, tensor<?x80xf32>, tensor<?x80xf32>) {
  %wq = "onnx.Constant"() {location = "weights.bin", offset = 0 : i64, size = 2560 : i64} : () -> tensor<8x80xf32>
  %bq = "onnx.Constant"() {location = "weights.bin", offset = 4096 : i64, size = 320 : i64} : () -> tensor<80xf32>
  %q = "onnx.Gemm"(%x, %wq, %bq) : (tensor<?x8xf32>, tensor<8x80xf32>, tensor<80xf32>) -> tensor<?x80xf32>
  %wk = "onnx.Constant"() {location = "weights.bin", offset = 8192 : i64, size = 2560 : i64} : () -> tensor<8x80xf32>
  %bk = "onnx.Constant"() {location = "weights.bin", offset = 12288 : i64, size = 320 : i64} : () -> tensor<80xf32>
  %k = "onnx.Gemm"(%x, %wk, %bk) : (tensor<?x8xf32>, tensor<8x80xf32>, tensor<80xf32>) -> tensor<?x80xf32>
  %wv = "onnx.Constant"() {location = "weights.bin", offset = 16384 : i64, size = 2560 : i64} : () -> tensor<8x80xf32>
  %bv = "onnx.Constant"() {location = "weights.bin", offset = 20480 : i64, size = 320 : i64} : () -> tensor<80xf32>
  %v = "onnx.Gemm"(%x, %wv, %bv) : (tensor<?x8xf32>, tensor<8x80xf32>, tensor<80xf32>) -> tensor<?x80xf32>
  return %q, %k, %v : tensor<?x80xf32>, tensor<?x80xf32>, tensor<?x80xf32>
}
