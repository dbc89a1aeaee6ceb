//! The graph, its types and symbolic dimensions, and their MLIR text.
