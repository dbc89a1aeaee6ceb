// RUN: hip-mlir-opt %s --split-input-file --onnx-to-hip-pipeline --hip-split-depth --hip-fuse --hip-plan-kernels --hip-arch gfx1151 | FileCheck %s --check-prefixes CHECK,AMD
// RUN: hip-mlir-opt %s --split-input-file --onnx-to-hip-pipeline --hip-split-depth --hip-fuse --hip-plan-kernels --hip-arch sm_90 | FileCheck %s --check-prefixes CHECK,HOPPER
// RUN: hip-mlir-opt %s --split-input-file --onnx-to-hip-pipeline --hip-split-depth --hip-fuse --hip-plan-kernels=candidates --hip-arch gfx1151 | FileCheck %s --check-prefixes LIST

// CHECK: // pointwise elements=32768 vector=4
// CHECK-NEXT: use: threads=256 vector=4
// The default comes first, and only once.
// LIST: // pointwise elements=32768
// LIST: candidate 0: threads=256 vector=4
// LIST-NOT: threads=256 vector=4
// LIST: threads=64 vector=1
func.func @main_graph(%x: tensor<64x512xf32>) -> tensor<64x512xf32> {
  %y = "onnx.Tanh"(%x) : (tensor<64x512xf32>) -> tensor<64x512xf32>
  return %y : tensor<64x512xf32>
}

// -----

// CHECK: // gemm groups=1 m=2048 n=2048 k=512 float16
// AMD-NEXT: use: block_k=32 block_m=128 block_n=128 engine=mma {{.*}} stages=2
// HOPPER-NEXT: use: block_k=64 block_m=128 block_n=128 direct=true engine=wgmma {{.*}} stages=3
// Nothing is listed that gfx1151 lacks.
// LIST: // gemm groups=1 m=2048
// LIST-NOT: {{wgmma|stages=[3-9]}}
// LIST: // split_k
func.func @main_graph(%x: tensor<2048x512xf16>) -> tensor<2048x2048xf16> {
  %w = "onnx.Constant"() {value = dense<0.5> : tensor<512x2048xf16>} : () -> tensor<512x2048xf16>
  %y = "onnx.MatMul"(%x, %w) : (tensor<2048x512xf16>, tensor<512x2048xf16>) -> tensor<2048x2048xf16>
  return %y : tensor<2048x2048xf16>
}

// -----

// With dynamic rows, each launch chooses. A larger GPU splits more rows.
// CHECK: // split_k m=? n=128 k=2048
// AMD-NEXT: if nonnegative(-s0 + 320): split_k=4
// HOPPER-NEXT: if nonnegative(-s0 + 1024): split_k=4
// CHECK-NEXT: use: split_k=1
// CHECK: // gemm groups=4 m=? n=128 k=512
// CHECK: // gemm groups=1 m=? n=128 k=2048
// AMD-NEXT: if {{.*}} block_m=128 block_n=128
// AMD-NEXT: if {{.*}} block_m=64 block_n=64
// AMD-NEXT: use: {{.*}} block_m=16 block_n=32
// CHECK: // rows rows=? columns=128 along
func.func @main_graph(%x: tensor<?x2048xf16>) -> tensor<?x128xf16> {
  %w = "onnx.Constant"() {value = dense<0.5> : tensor<2048x128xf16>} : () -> tensor<2048x128xf16>
  %p = "onnx.MatMul"(%x, %w) : (tensor<?x2048xf16>, tensor<2048x128xf16>) -> tensor<?x128xf16>
  %y = "onnx.Softmax"(%p) : (tensor<?x128xf16>) -> tensor<?x128xf16>
  return %y : tensor<?x128xf16>
}

// -----

// CHECK: // gemm groups=1 m=1 n=4096 k=4096 float16 bits=4 block_size=32
// AMD-NEXT: use: block_m=1 block_n=32 engine=gemv
// HOPPER-NEXT: use: block_m=1 block_n=16 engine=gemv
// LIST: bits=4 block_size=32
// LIST: candidate 1: {{.*}} engine=gemv
// LIST: engine=mma
func.func @main_graph(%x: tensor<1x4096xf16>, %w: tensor<4096x128x16xui8>, %s: tensor<4096x128xf16>) -> tensor<1x4096xf16> {
  %y = "onnx.Custom"(%x, %w, %s) {function_name = "MatMulNBits", domain_name = "com.microsoft", K = 4096 : si64, N = 4096 : si64, bits = 4 : si64, block_size = 32 : si64}
      : (tensor<1x4096xf16>, tensor<4096x128x16xui8>, tensor<4096x128xf16>) -> tensor<1x4096xf16>
  return %y : tensor<1x4096xf16>
}

// -----

// A workgroup takes all of 64 units, and only a few of 512.
// CHECK: // rnn steps=? directions=1 batch=1 float32 units=64 gates=2+1
// AMD-NEXT: use: block_m=1 team=2 threads=128
// HOPPER-NEXT: use: block_m=1 team={{2 threads=128|4 threads=256}}
// CHECK: // rnn steps=? directions=1 batch=1 float32 units=512 gates=4
// CHECK-NEXT: use: block_m=1 team={{16|32}}
func.func @main_graph(%x: tensor<?x1x8xf32>, %w: tensor<1x192x8xf32>, %r: tensor<1x192x64xf32>, %v: tensor<1x2048x8xf32>, %s: tensor<1x2048x512xf32>) -> (tensor<?x1x1x64xf32>, tensor<?x1x1x512xf32>) {
  %y = "onnx.GRU"(%x, %w, %r) {hidden_size = 64 : si64} : (tensor<?x1x8xf32>, tensor<1x192x8xf32>, tensor<1x192x64xf32>) -> tensor<?x1x1x64xf32>
  %z = "onnx.LSTM"(%x, %v, %s) {hidden_size = 512 : si64} : (tensor<?x1x8xf32>, tensor<1x2048x8xf32>, tensor<1x2048x512xf32>) -> tensor<?x1x1x512xf32>
  return %y, %z : tensor<?x1x1x64xf32>, tensor<?x1x1x512xf32>
}

// -----

// A small image gets smaller blocks, and so more threads.
// CHECK: // depthwise batch=? height=14 width=14 channels=384 window=7x7 stride=1x1 dilation=1x1 float16
// CHECK-NEXT: if {{.*}}s0{{.*}}: block_h={{[124]}}
// CHECK-NEXT: use: block_h=7
func.func @main_graph(%x: tensor<?x384x14x14xf16>, %w: tensor<384x1x7x7xf16>) -> tensor<?x384x14x14xf16> {
  %y = "onnx.Conv"(%x, %w) {group = 384 : si64, pads = [3, 3, 3, 3]} : (tensor<?x384x14x14xf16>, tensor<384x1x7x7xf16>) -> tensor<?x384x14x14xf16>
  return %y : tensor<?x384x14x14xf16>
}
