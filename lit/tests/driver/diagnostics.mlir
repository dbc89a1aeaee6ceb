// A pass's error points at its node, in the line numbers of the whole file; the other parts are still printed.
// RUN: not hip-mlir-opt %s --split-input-file --convert-onnx-to-hip 2>&1 | FileCheck %s

// --verify-diagnostics fails on an error that is not announced, and on an announcement with no error.
// RUN: not hip-mlir-opt %s --split-input-file --convert-onnx-to-hip --verify-diagnostics 2>&1 \
// RUN:   | FileCheck %s --check-prefix=VERIFY
// VERIFY: error: expected error "never said" was not produced
// VERIFY: error: unexpected error: cannot compute node

// CHECK: fn = "neg"
func.func @main_graph(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @+1 {{never said}}
  %y = "onnx.Neg"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

func.func @main_graph(%x: tensor<4xf32>) -> tensor<4xf32> {
  // CHECK: diagnostics.mlir:[[#@LINE+1]]:8: error: cannot compute node {{.+}}Levitate
  %y = "onnx.Levitate"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
