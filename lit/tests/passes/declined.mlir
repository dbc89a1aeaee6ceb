// RUN: not hip-mlir-opt %s --split-input-file --convert-onnx-to-hip 2>&1 | FileCheck %s

// CHECK: node 'odd' (Relu): attribute 'slope' is not supported
func.func @main_graph(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = "onnx.Relu"(%x) {slope = 0.1 : f32, onnx_node_name = "odd"} : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

// CHECK: (Relu): input 1 is not supported
func.func @main_graph(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = "onnx.Relu"(%x, %x) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

// CHECK: (Add): cannot broadcast a size of 3 to 4
func.func @main_graph(%a: tensor<4xf32>, %b: tensor<3xf32>) -> tensor<4xf32> {
  %y = "onnx.Add"(%a, %b) : (tensor<4xf32>, tensor<3xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

// CHECK: (Softmax): axis 2 is out of range for 2 dimensions
func.func @main_graph(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %y = "onnx.Softmax"(%x) {axis = 2 : si64} : (tensor<4x4xf32>) -> tensor<4x4xf32>
  return %y : tensor<4x4xf32>
}
