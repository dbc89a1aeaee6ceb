//! Lowers ONNX graphs to fused kernels and the program that launches them.
//!
//! The compiler knows neither ONNX Runtime nor a driver: a [`Graph`] goes in and a [`Program`] comes out.

#![forbid(unsafe_code)]

mod analysis;
mod codegen;
mod fuse;
mod lower;
mod ops;
mod partition;
pub mod passes;

use hip_ep_ir::Graph;
use hip_ep_program::{Program, Target};

pub use lower::survey;
pub use ops::{NEWEST_OPSET, operators};
pub use partition::{Partition, partition};

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub target: Target,
    /// The names of the passes to run in place of [`passes::PIPELINE`].
    pub passes: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("cannot compute node '{node}' ({operator}): {reason}")]
    Declined { node: String, operator: String, reason: String },
    #[error("{0}")]
    Unsupported(String),
    #[error("unknown pass '{0}'")]
    UnknownPass(String),
    #[error("the graph is malformed {stage}: {violation}")]
    Malformed { stage: String, violation: String },
}

pub fn compile(graph: Graph, options: &Options) -> Result<Program, Error> {
    compile_observed(graph, options, &mut |_, _| {})
}

/// Compiles, and shows `observe` each pass's name and result.
pub fn compile_observed(
    mut graph: Graph,
    options: &Options,
    observe: &mut dyn FnMut(&str, &Graph),
) -> Result<Program, Error> {
    let names: Vec<&str> = match &options.passes {
        Some(names) => names.iter().map(String::as_str).collect(),
        None => passes::PIPELINE.to_vec(),
    };
    check(&graph, "on entry".into())?;
    for name in names {
        let pass = passes::find(name).ok_or_else(|| Error::UnknownPass(name.to_owned()))?;
        (pass.run)(&mut graph, options)?;
        observe(name, &graph);
        check(&graph, format!("after {name}"))?;
    }
    codegen::generate(&graph, &options.target)
}

fn check(graph: &Graph, stage: String) -> Result<(), Error> {
    match hip_ep_ir::verify(graph).first() {
        Some(violation) => Err(Error::Malformed { stage, violation: violation.to_string() }),
        None => Ok(()),
    }
}
