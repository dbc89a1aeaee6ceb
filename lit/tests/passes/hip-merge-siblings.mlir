// RUN: hip-mlir-opt %s --split-input-file --convert-onnx-to-hip --cse --dce --hip-merge-siblings --dce | FileCheck %s

// CHECK-LABEL: func.func @main_graph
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

// -----

// The two sides of a gate take alternate columns. Their default zero points stay a literal.
// CHECK-LABEL: func.func @main_graph
// CHECK: "hip.join"{{.*}} -> tensor<1x32x8xui32>
// CHECK: "hip.join"{{.*}} -> tensor<1x32x2xf16>
// CHECK-NOT: hip.join
// CHECK: "hip.quantized_contract"{{.*}} -> (tensor<1x?x16xf16, "1, s0, 16">, tensor<1x?x16xf16, "1, s0, 16">)
// CHECK-NOT: hip.quantized_contract
func.func @main_graph(%x: tensor<?x64xf16>) -> tensor<?x16xf16> {
  %wg = "onnx.Constant"() {location = "weights.bin", offset = 0 : i64, size = 512 : i64} : () -> tensor<16x2x16xui8>
  %sg = "onnx.Constant"() {location = "weights.bin", offset = 512 : i64, size = 64 : i64} : () -> tensor<16x2xf16>
  %wu = "onnx.Constant"() {location = "weights.bin", offset = 1024 : i64, size = 512 : i64} : () -> tensor<16x2x16xui8>
  %su = "onnx.Constant"() {location = "weights.bin", offset = 1536 : i64, size = 64 : i64} : () -> tensor<16x2xf16>
  %gate = "onnx.Custom"(%x, %wg, %sg) {domain_name = "com.microsoft", function_name = "MatMulNBits", K = 64 : si64, N = 16 : si64, block_size = 32 : si64} : (tensor<?x64xf16>, tensor<16x2x16xui8>, tensor<16x2xf16>) -> tensor<?x16xf16>
  %up = "onnx.Custom"(%x, %wu, %su) {domain_name = "com.microsoft", function_name = "MatMulNBits", K = 64 : si64, N = 16 : si64, block_size = 32 : si64} : (tensor<?x64xf16>, tensor<16x2x16xui8>, tensor<16x2xf16>) -> tensor<?x16xf16>
  %y = "onnx.Mul"(%gate, %up) : (tensor<?x16xf16>, tensor<?x16xf16>) -> tensor<?x16xf16>
  return %y : tensor<?x16xf16>
}

// -----

// Quantised products of different widths stand side by side.
// CHECK-LABEL: func.func @main_graph
// CHECK: "hip.quantized_contract"{{.*}} -> tensor<1x?x24xf16, "1, s0, 24">
// CHECK-NOT: hip.quantized_contract
func.func @main_graph(%x: tensor<?x64xf16>) -> (tensor<?x16xf16>, tensor<?x8xf16>) {
  %wa = "onnx.Constant"() {location = "weights.bin", offset = 0 : i64, size = 512 : i64} : () -> tensor<16x2x16xui8>
  %sa = "onnx.Constant"() {location = "weights.bin", offset = 512 : i64, size = 64 : i64} : () -> tensor<16x2xf16>
  %wb = "onnx.Constant"() {location = "weights.bin", offset = 1024 : i64, size = 256 : i64} : () -> tensor<8x2x16xui8>
  %sb = "onnx.Constant"() {location = "weights.bin", offset = 1536 : i64, size = 32 : i64} : () -> tensor<8x2xf16>
  %a = "onnx.Custom"(%x, %wa, %sa) {domain_name = "com.microsoft", function_name = "MatMulNBits", K = 64 : si64, N = 16 : si64, block_size = 32 : si64} : (tensor<?x64xf16>, tensor<16x2x16xui8>, tensor<16x2xf16>) -> tensor<?x16xf16>
  %b = "onnx.Custom"(%x, %wb, %sb) {domain_name = "com.microsoft", function_name = "MatMulNBits", K = 64 : si64, N = 8 : si64, block_size = 32 : si64} : (tensor<?x64xf16>, tensor<8x2x16xui8>, tensor<8x2xf16>) -> tensor<?x8xf16>
  return %a, %b : tensor<?x16xf16>, tensor<?x8xf16>
}
