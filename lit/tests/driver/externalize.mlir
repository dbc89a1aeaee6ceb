// Constants of at least the given size move to the file, aligned; a second run leaves file and text as they are.
// RUN: hip-mlir-opt %s --hip-externalize-constants='constants-file=%t.bin externalize-min-num-elements=3' -o %t
// RUN: FileCheck %s < %t
// RUN: hip-mlir-opt %t --hip-externalize-constants='constants-file=%t.bin externalize-min-num-elements=3' | diff %t -
// RUN: od -An -tx1 -j64 %t.bin | tr -d " " | FileCheck %s --check-prefix=FILE

// CHECK: {location = "{{.+}}.bin", offset = 0, size = 12}
// CHECK-NEXT: dense<[4, 5]>
// CHECK-NEXT: {location = "{{.+}}.bin", offset = 64, size = 4}
// CHECK-NEXT: dense<1.0> : tensor<1000xf32>
// FILE: 06070809
func.func @main_graph() {
  %0 = "onnx.Constant"() {value = dense<[1, 2, 3]> : tensor<3xi32>} : () -> tensor<3xi32>
  %1 = "onnx.Constant"() {value = dense<[4, 5]> : tensor<2xi32>} : () -> tensor<2xi32>
  %2 = "onnx.Constant"() {value = dense<[6, 7, 8, 9]> : tensor<4xui8>} : () -> tensor<4xui8>
  %3 = "onnx.Constant"() {value = dense<1.0> : tensor<1000xf32>} : () -> tensor<1000xf32>
  return
}
