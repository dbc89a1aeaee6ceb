//! Graphs as MLIR text, in the generic syntax that LLVM's `mlir-opt` reads.
//!
//! ONNX operators are in the `onnx` dialect and primitives in `hip`. A dynamic dimension prints as `?`, with the
//! expressions of the whole shape in the type's encoding: `tensor<?x64xf16, "s0, 64">`.
//!
//! Reading goes from text to a [`syntax`] tree to a graph. Each dialect's attributes are read and written in one
//! file: [`onnx`] and [`primitives`].

mod attributes;
mod bools;
mod dense;
mod diagnostic;
mod onnx;
mod parser;
mod primitives;
mod read;
mod scanner;
mod syntax;
#[cfg(test)]
mod tests;
mod write;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

pub use diagnostic::{Diagnostic, Error, Position};

use crate::Graph;

/// Constants larger than this many bytes are left out by [`print_elided`].
const ELIDE_ABOVE: usize = 1024;

/// The graph as a module, with every constant in full.
pub fn print(graph: &Graph) -> String {
    write::module(graph, usize::MAX)
}

/// The graph without the contents of its weights. The text parses, but reading such a constant is an error.
pub fn print_elided(graph: &Graph) -> String {
    write::module(graph, ELIDE_ABOVE)
}

/// Reads and verifies the main function of a module.
pub fn parse(text: &str) -> Result<Graph, Error> {
    Ok(parse_in(text, Path::new(""))?.0)
}

/// As [`parse`], with the files of external constants looked for in `folder`; also says where each node stood.
///
/// A node that the text does not name is labelled with its position, as `line 3:10`. Such labels are not printed.
pub fn parse_in(text: &str, folder: &Path) -> Result<(Graph, SourceMap), Error> {
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    let lines = diagnostic::Lines::new(text);
    let module = parser::module(text).map_err(|fault| lines.error(fault))?;
    read::graph(&module, &lines, folder)
}

/// The text of a file's bytes, or why they are not MLIR text.
pub fn decode(bytes: &[u8]) -> Result<&str, Error> {
    let at_start = |message: &str| Diagnostic { position: Position::START, message: message.to_owned() }.into();
    if bytes.starts_with(b"ML\xefR") {
        return Err(at_start("this is MLIR bytecode; turn it into text with `mlir-opt --allow-unregistered-dialect`"));
    }
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        return Err(at_start("this is UTF-16 text; save it as UTF-8"));
    }
    std::str::from_utf8(bytes).map_err(|error| {
        let valid = String::from_utf8_lossy(&bytes[..error.valid_up_to()]);
        let position = diagnostic::Lines::new(&valid).position(valid.len());
        Diagnostic { position, message: "this is not MLIR text: it holds bytes that are not UTF-8".to_owned() }.into()
    })
}

/// Where the nodes of a parsed graph stood in its text. Passes keep labels, so this outlives them.
#[derive(Clone, Debug)]
pub struct SourceMap {
    function: Position,
    labels: HashMap<Arc<str>, Position>,
}

impl SourceMap {
    /// The position of the node with this label, else that of the function.
    pub fn position(&self, label: &str) -> Position {
        self.labels.get(label).copied().unwrap_or(self.function)
    }
}
