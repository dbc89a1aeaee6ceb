// RUN: hip-mlir-opt %s --split-input-file --convert-onnx-to-hip --hip-fuse \
// RUN:   | FileCheck %s --implicit-check-not=hip.kernel --implicit-check-not=hip.read
// The same holds when every constant, however small, is stored outside the graph.
// RUN: sed '/^\/\/ -----/,$d' %s \
// RUN:   | hip-mlir-opt --hip-externalize-constants='constants-file=%t.bin externalize-min-num-elements=1' -o %t
// RUN: FileCheck %s --check-prefix=OUTSIDE < %t
// RUN: hip-mlir-opt %t --convert-onnx-to-hip --hip-fuse \
// RUN:   | FileCheck %s --check-prefix=ONE --implicit-check-not=hip.kernel --implicit-check-not=hip.read

// SwinV2's downsampling takes every second pixel four ways. The slices are indices in the product's kernel.
// CHECK-LABEL: func.func @main_graph
// CHECK: "hip.kernel"(%arg0, %arg1)
// CHECK: index = "i0, 2*i1, 2*i2, i3"
// CHECK: index = "i0, 2*i1 + 1, 2*i2 + 1, i3"
// CHECK: "hip.contract"
// OUTSIDE: location = "{{.+}}.bin"
// ONE: "hip.kernel"(%arg0, %arg1)
// ONE: "hip.contract"
func.func @main_graph(%x: tensor<?x64x64x96xf16>, %w: tensor<384x192xf16>) -> tensor<?x32x32x192xf16> {
  %at00 = "onnx.Constant"() {value = dense<[0, 0]> : tensor<2xi64>} : () -> tensor<2xi64>
  %at10 = "onnx.Constant"() {value = dense<[1, 0]> : tensor<2xi64>} : () -> tensor<2xi64>
  %at01 = "onnx.Constant"() {value = dense<[0, 1]> : tensor<2xi64>} : () -> tensor<2xi64>
  %at11 = "onnx.Constant"() {value = dense<[1, 1]> : tensor<2xi64>} : () -> tensor<2xi64>
  %end = "onnx.Constant"() {value = dense<9223372036854775807> : tensor<2xi64>} : () -> tensor<2xi64>
  %axes = "onnx.Constant"() {value = dense<[1, 2]> : tensor<2xi64>} : () -> tensor<2xi64>
  %steps = "onnx.Constant"() {value = dense<[2, 2]> : tensor<2xi64>} : () -> tensor<2xi64>
  %0 = "onnx.Slice"(%x, %at00, %end, %axes, %steps) : (tensor<?x64x64x96xf16>, tensor<2xi64>, tensor<2xi64>, tensor<2xi64>, tensor<2xi64>) -> tensor<?x32x32x96xf16>
  %1 = "onnx.Slice"(%x, %at10, %end, %axes, %steps) : (tensor<?x64x64x96xf16>, tensor<2xi64>, tensor<2xi64>, tensor<2xi64>, tensor<2xi64>) -> tensor<?x32x32x96xf16>
  %2 = "onnx.Slice"(%x, %at01, %end, %axes, %steps) : (tensor<?x64x64x96xf16>, tensor<2xi64>, tensor<2xi64>, tensor<2xi64>, tensor<2xi64>) -> tensor<?x32x32x96xf16>
  %3 = "onnx.Slice"(%x, %at11, %end, %axes, %steps) : (tensor<?x64x64x96xf16>, tensor<2xi64>, tensor<2xi64>, tensor<2xi64>, tensor<2xi64>) -> tensor<?x32x32x96xf16>
  %4 = "onnx.Concat"(%0, %1, %2, %3) {axis = -1 : si64} : (tensor<?x32x32x96xf16>, tensor<?x32x32x96xf16>, tensor<?x32x32x96xf16>, tensor<?x32x32x96xf16>) -> tensor<?x32x32x384xf16>
  %5 = "onnx.MatMul"(%4, %w) : (tensor<?x32x32x384xf16>, tensor<384x192xf16>) -> tensor<?x32x32x192xf16>
  return %5 : tensor<?x32x32x192xf16>
}

// -----

// SwinV2 rolls its image with two slices, and then cuts it into windows. None of that launches a kernel.
// CHECK-LABEL: func.func @main_graph
// CHECK: "hip.kernel"(%arg0, %arg1)
// CHECK: index = "i0, i1 + 4, i2, i3"
// CHECK: "hip.join"
// CHECK: "hip.contract"
func.func @main_graph(%x: tensor<?x64x64x96xf16>, %w: tensor<96x288xf16>) -> tensor<?x8x8x8x8x288xf16> {
  %zero = "onnx.Constant"() {value = dense<0> : tensor<1xi64>} : () -> tensor<1xi64>
  %shift = "onnx.Constant"() {value = dense<4> : tensor<1xi64>} : () -> tensor<1xi64>
  %end = "onnx.Constant"() {value = dense<9223372036854775807> : tensor<1xi64>} : () -> tensor<1xi64>
  %axis = "onnx.Constant"() {value = dense<1> : tensor<1xi64>} : () -> tensor<1xi64>
  %shape = "onnx.Constant"() {value = dense<[0, 8, 8, 8, 8, 96]> : tensor<6xi64>} : () -> tensor<6xi64>
  %0 = "onnx.Slice"(%x, %shift, %end, %axis) : (tensor<?x64x64x96xf16>, tensor<1xi64>, tensor<1xi64>, tensor<1xi64>) -> tensor<?x60x64x96xf16>
  %1 = "onnx.Slice"(%x, %zero, %shift, %axis) : (tensor<?x64x64x96xf16>, tensor<1xi64>, tensor<1xi64>, tensor<1xi64>) -> tensor<?x4x64x96xf16>
  %2 = "onnx.Concat"(%0, %1) {axis = 1 : si64} : (tensor<?x60x64x96xf16>, tensor<?x4x64x96xf16>) -> tensor<?x64x64x96xf16>
  %3 = "onnx.Reshape"(%2, %shape) : (tensor<?x64x64x96xf16>, tensor<6xi64>) -> tensor<?x8x8x8x8x96xf16>
  %4 = "onnx.Transpose"(%3) {perm = [0, 1, 3, 2, 4, 5]} : (tensor<?x8x8x8x8x96xf16>) -> tensor<?x8x8x8x8x96xf16>
  %5 = "onnx.MatMul"(%4, %w) : (tensor<?x8x8x8x8x96xf16>, tensor<96x288xf16>) -> tensor<?x8x8x8x8x288xf16>
  return %5 : tensor<?x8x8x8x8x288xf16>
}

// -----

// A backward slice of a dynamic axis is a view too, in the kernel of a norm over dynamic sizes.
// CHECK-LABEL: func.func @main_graph
// CHECK: "hip.kernel"(%arg0)
// CHECK: "hip.view"{{.*}}index = "{{.*}}-i0
// CHECK: combine = "sum"
// CHECK: fn = "sqrt"
func.func @main_graph(%x: tensor<?x?xf32>) -> tensor<?x1xf32> {
  %last = "onnx.Constant"() {value = dense<-1> : tensor<1xi64>} : () -> tensor<1xi64>
  %end = "onnx.Constant"() {value = dense<-9223372036854775807> : tensor<1xi64>} : () -> tensor<1xi64>
  %axis = "onnx.Constant"() {value = dense<0> : tensor<1xi64>} : () -> tensor<1xi64>
  %0 = "onnx.Slice"(%x, %last, %end, %axis, %last) : (tensor<?x?xf32>, tensor<1xi64>, tensor<1xi64>, tensor<1xi64>, tensor<1xi64>) -> tensor<?x?xf32>
  %1 = "onnx.ReduceL2"(%0, %last) : (tensor<?x?xf32>, tensor<1xi64>) -> tensor<?x1xf32>
  return %1 : tensor<?x1xf32>
}
