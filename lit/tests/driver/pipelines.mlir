// Every way to spell the whole pipeline gives the same text.
// RUN: hip-mlir-opt %s --hipdnn-pipeline -o %t && FileCheck %s < %t
// RUN: hip-mlir-opt -onnx-to-hip-pipeline -hip-to-llvm-pipeline < %s | diff %t -
// RUN: hip-mlir-opt %s --onnx-to-hip-pipeline | hip-mlir-opt - --convert-hip-to-llvm | diff %t -
// RUN: hip-mlir-opt %s --pass-pipeline='builtin.module(func.func(onnx-to-hip-pipeline), hip-to-llvm-pipeline)' \
// RUN:   | diff %t -
// CHECK: "hip.kernel"
// CHECK: fn = "exp"
// CHECK: kernel {{.+}} for gfx
// CHECK: op_exp

// The passes of ROCm hip-ep's scripts.
// RUN: hip-mlir-opt %s --allow-unregistered-dialect --onnx-dialect=stub --simplify-onnx --onnx-loop-outline \
// RUN:   --onnx-if-outline --hip-add-context-arg --convert-onnx-to-hip --hip-infer-shapes --canonicalize --cse \
// RUN:   --one-shot-bufferize=bufferize-function-boundaries --hip-pool-allocs | FileCheck %s --check-prefix=SCRIPT
// SCRIPT-NOT: fn = "sin"
// SCRIPT: "hip.kernel"
// SCRIPT-NOT: fn = "sin"

// RUN: hip-mlir-opt %s --simplify-onnx | FileCheck %s --check-prefix=SIMPLE
// SIMPLE-NOT: onnx.Sin
// SIMPLE: onnx.Exp

// RUN: hip-mlir-opt %s --convert-onnx-to-hip --dce --dump-pass-pipeline --mlir-print-ir-before=convert-onnx-to-hip \
// RUN:   --mlir-print-ir-after=dce 2>&1 >/dev/null | FileCheck %s --check-prefix=DUMP
// DUMP: builtin.module(convert-onnx-to-hip,dce)
// DUMP-NEXT: IR Dump Before convert-onnx-to-hip
// DUMP: onnx.Exp
// DUMP-NOT: IR Dump After convert-onnx-to-hip
// DUMP: IR Dump After dce
// DUMP: hip.map

// RUN: hip-mlir-opt %s --hipdnn-pipeline --hip-arch gfx1100 | FileCheck %s --check-prefix=ARCH
// ARCH: for gfx1100

// RUN: not hip-mlir-opt %s --pass-pipeline='builtin.module(no-such)' 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// UNKNOWN: error: unknown pass 'no-such'

// RUN: not hip-mlir-opt %s --hip-fuse 2>&1 | FileCheck %s --check-prefix=ORDER
// ORDER: pipelines.mlir:[[#@LINE+1]]:1: error: {{.*}}run convert-onnx-to-hip first
func.func @main_graph(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %unused = "onnx.Sin"(%x) : (tensor<4x8xf32>) -> tensor<4x8xf32>
  %y = "onnx.Exp"(%x) : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}
