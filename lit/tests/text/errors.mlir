// Malformed text is refused, with the place and the cause.
// RUN: hip-mlir-opt --split-input-file --verify-diagnostics %s

func.func @main_graph(%x: tensor<4xf32>) {
  // expected-error @+1 {{%y is not defined before this use}}
  %0 = "onnx.Add"(%x, %y) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main_graph(%x: tensor<4xf32>) {
  // expected-error @+1 {{%x is used as tensor<8xf32>, but is defined as tensor<4xf32>}}
  %0 = "onnx.Neg"(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @main_graph(%x: tensor<4xf32>) {
  %x = "onnx.Neg"(%x) : (tensor<4xf32>) -> tensor<4xf32> // expected-error {{%x is defined twice}}
  return
}

// -----

func.func @main_graph(%x: tensor<4xf32>) -> tensor<2xf32> {
  %0:2 = "onnx.Split"(%x) : (tensor<4xf32>) -> (tensor<2xf32>, tensor<2xf32>)
  return %0#2 : tensor<2xf32>
  // expected-error @above {{%0 has 2 result(s), so no #2}}
}

// -----

func.func @main_graph(%c: tensor<i1>) -> tensor<i1> {
  %0 = "onnx.If"(%c) ({
    %inner = "onnx.Not"(%c) : (tensor<i1>) -> tensor<i1>
    "onnx.Yield"(%inner) : (tensor<i1>) -> ()
  }, {
    // expected-error @below {{%inner is not defined before this use}}
    "onnx.Yield"(%inner) : (tensor<i1>) -> ()
  }) : (tensor<i1>) -> tensor<i1>
  return %0 : tensor<i1>
}

// -----

func.func @main_graph(%x: tensor<4xf32>) {
  // expected-error @+1 {{'onnx.Add' has 2 operand(s) but 1 operand type(s)}}
  %0 = "onnx.Add"(%x, %x) : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main_graph(%x: tensor<4xf32>) {
  // expected-error @+1 {{expected an operation in generic form}}
  %0 = onnx.Neg %x : tensor<4xf32>
  return
}

// -----

func.func @main_graph(%x: tensor<4xf32>) {
  // expected-error @+1 {{must end with 'func.return' or 'onnx.Return'}}
  %0 = "onnx.Neg"(%x) : (tensor<4xf32>) -> tensor<4xf32>
}

// -----

func.func @main_graph(%x: tensor<4xf32>) -> tensor<4xf16> {
  // expected-error @+1 {{result 0 of the function is tensor<4xf16>, but it returns tensor<4xf32>}}
  return %x : tensor<4xf32>
}

// -----

func.func @main_graph() {
  // expected-error @+1 {{this constant has 2 element(s), but its type has 3}}
  %0 = "onnx.Constant"() {value = dense<[1, 2]> : tensor<3xi64>} : () -> tensor<3xi64>
  return
}

// -----

func.func @main_graph() {
  // expected-error @+1 {{'256' is not a value of type ui8}}
  %0 = "onnx.Constant"() {value = dense<256> : tensor<ui8>} : () -> tensor<ui8>
  return
}

// -----

func.func @main_graph() {
  // expected-error @+1 {{holds the wrong number of bytes for its type}}
  %0 = "onnx.Constant"() {location = "w.bin", offset = 0 : i64, size = 8 : i64} : () -> tensor<4xf32>
  return
}

// -----

// expected-error @+1 {{this tensor has too many elements}}
func.func @main_graph(%x: tensor<4294967296x4294967296xf32>) {
  return
}

// -----

// expected-error @+1 {{disagree with its dimensions}}
func.func @main_graph(%x: tensor<?x4xf32, "s0, 8">) {
  return
}

// -----

func.func @main_graph(%x: tensor<4xf32>) {
  // expected-error @+1 {{'hip.view' attribute 'index': malformed expression}}
  %0 = "hip.view"(%x) {index = "i1"} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @main_graph(%x: tensor<4xf32>) {
  // expected-error @+1 {{'hip.map' has the unknown attribute 'fast'}}
  %0 = "hip.map"(%x) {fn = "exp", fast} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

// The verifier reports every fault, each in its place.
func.func @main_graph(%x: tensor<4xf32>) {
  // expected-error @+1 {{'reshape' cannot change the number of elements}}
  %0 = "hip.reshape"(%x) : (tensor<4xf32>) -> tensor<5xf32>
  // expected-error @+1 {{'read' needs one integer}}
  "hip.read"(%x) {symbols = "s0"} : (tensor<4xf32>) -> ()
  return
}

// -----

module {
  func.func @other() { return }
  // expected-error @+1 {{there is no function @entry}}
  "onnx.EntryPoint"() {func = @entry} : () -> ()
}
