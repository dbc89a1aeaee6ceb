//! The graph, its types and symbolic dimensions, and their MLIR text.
//!
//! One [`Graph`] form serves every stage: it starts out holding ONNX operators, which the compiler replaces
//! with a small set of primitives and then gathers into kernels.

mod data;
pub mod expr;
mod formula;
mod graph;
mod minifloat;
pub mod mlir;
mod names;
mod onnx;
mod op;
mod precision;
mod types;
mod verify;

pub use data::{Blob, Data, Scalar};
pub use expr::{Atom, Expr, Function, Symbol};
pub use formula::{Formula, Term};
pub use graph::{Block, Graph, Node, Value, ValueId};
pub use minifloat::{Minifloat, Specials};
pub use onnx::{Attribute, OnnxOp};
pub use op::{Combine, Kernel, KernelKind, LoopSymbol, MergedSymbol, Op, Phase, Piece, ScalarOp, Store, Window};
pub use precision::{Mixing, Precision};
pub use types::{DType, TensorType, Type};
pub use verify::{Violation, verify};
