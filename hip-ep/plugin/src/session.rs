//! One session's provider: decides which nodes to claim, and compiles them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use hip_ep_compiler::{Partition, partition};
use hip_ep_device::Device;
use hip_ep_ir::{Op, mlir};
use hip_ep_program::{Port, Target};
use hip_ep_runtime::{Executable, Mode};

use crate::compute::Compute;
use crate::dump;
use crate::import::{Imported, import};
use crate::options::Options;
use crate::ort::graph::{Graph, Node, Value};
use crate::ort::{self, Error, Logger, Result, note, sys};
use crate::profile::Monitor;

/// Declined nodes beyond this many are logged as information, not as warnings.
const MAX_WARNINGS: usize = 50;

pub struct Session {
    device: Device,
    target: Target,
    options: Options,
    logger: Logger,
    monitor: Option<Arc<Monitor>>,
    /// What `compile` must report. ORT drops an error from `GetCapability`, but not one from `Compile`.
    failure: Option<Error>,
}

impl Session {
    pub fn new(device: Device, name: &str, entries: &BTreeMap<String, String>, logger: Logger) -> Result<Session> {
        let options = Options::read(name, entries, &|warning| logger.warn(warning))?;
        if options.logs.verbose {
            let (version, info) = (env!("CARGO_PKG_VERSION"), device.info());
            note(format_args!(
                "[hip-ep] version {version} as {name} on {} device {}: {} ({})",
                info.kind, info.ordinal, info.name, info.arch
            ));
            note(format_args!("[hip-ep] {options:?}"));
        }
        let (target, monitor) = (hip_ep_runtime::target_of(&device)?, Monitor::new(&options.logs, device.info())?);
        Ok(Session { device, target, options, logger, monitor, failure: None })
    }

    /// The groups of nodes that should each become one fused node.
    pub fn claim<'g>(&mut self, graph: Graph<'g>) -> Result<Vec<Vec<Node<'g>>>> {
        // Bodies are offered before their parents, and lowered with them.
        if graph.is_nested()? {
            return Ok(Vec::new());
        }
        let nodes = graph.nodes()?;
        let is_free = |node: &Node<'_>| node.assigned_provider().is_ok_and(|provider| provider.is_empty());
        ort::catch(|| self.timed("partition", || self.divide(graph))).or_else(|error| {
            if !self.options.strict {
                self.logger.log(
                    sys::ORT_LOGGING_LEVEL_ERROR,
                    format_args!("leaving the whole model to other providers: {error}"),
                );
                return Ok(Vec::new());
            }
            self.failure = Some(error);
            Ok(nodes.into_iter().filter(is_free).take(1).map(|node| vec![node]).collect())
        })
    }

    fn divide<'g>(&self, source: Graph<'g>) -> Result<Vec<Vec<Node<'g>>>> {
        // SAFETY: the graph is dropped on return.
        let Imported { graph, origins } = unsafe { import(source, &source.inputs()?, &source.outputs()?) }?;
        if let Some(path) = &self.options.dumps.received {
            dump::write(path, &mlir::print(&graph), false)?;
        }
        if !self.options.compiles {
            return Ok(Vec::new());
        }
        let mut taken = HashSet::new();
        for (position, node) in origins.iter().enumerate() {
            if node.map(Node::assigned_provider).transpose()?.is_some_and(|provider| !provider.is_empty()) {
                taken.insert(position);
            }
        }
        let Partition { parts, declined } = on_large_stack(|| Ok(partition(&graph, &taken)))?;

        let describe = |(position, reason): &(usize, String)| {
            let node = &graph.body.nodes[*position];
            format!("node '{}' ({}): {reason}", node.label, node.op.name())
        };
        // ORT expands the calls of a model's own functions that nobody claims, and then asks again.
        let may_be_function = |(position, _): &(usize, String)| match &graph.body.nodes[*position].op {
            Op::Onnx(op) => {
                !op.domain.is_empty() && !["com.microsoft", "ai.onnx"].iter().any(|known| op.domain.starts_with(known))
            }
            _ => false,
        };
        if let Some(first) = declined.first().filter(|_| self.options.strict && !declined.iter().any(may_be_function)) {
            let others = if declined.len() > 1 {
                format!(" ({} nodes are declined in all)", declined.len())
            } else {
                String::new()
            };
            return Err(format!("cannot compute {}{others}", describe(first)).into());
        }
        for (count, node) in declined.iter().enumerate() {
            let level = if count < MAX_WARNINGS { sys::ORT_LOGGING_LEVEL_WARNING } else { sys::ORT_LOGGING_LEVEL_INFO };
            self.logger.log(level, format_args!("declined {}", describe(node)));
        }
        if declined.len() > MAX_WARNINGS {
            self.logger.warn(format_args!(
                "declined {} more nodes; hip-inspect lists them all",
                declined.len() - MAX_WARNINGS
            ));
        }
        let claimed: usize = parts.iter().map(Vec::len).sum();
        self.debug(format_args!("claimed {claimed} nodes in {} partitions, declined {}", parts.len(), declined.len()));
        Ok(parts.iter().map(|part| part.iter().filter_map(|&position| origins[position]).collect()).collect())
    }

    /// Compiles and loads each graph, which the node beside it will stand for.
    pub fn compile(&mut self, parts: &[(Graph<'_>, Node<'_>)]) -> Result<Vec<Compute>> {
        if let Some(failure) = self.failure.take() {
            return Err(failure);
        }
        parts.iter().enumerate().map(|(number, &(graph, fused))| self.compile_part(number, graph, fused)).collect()
    }

    fn compile_part(&self, number: usize, source: Graph<'_>, fused: Node<'_>) -> Result<Compute> {
        // SAFETY: the graph's constants move into the program, and loading that drops them.
        let graph = self.timed("import", || unsafe { import(source, &fused.inputs()?, &fused.outputs()?) })?.graph;
        let options = hip_ep_compiler::Options { target: self.target.clone(), passes: self.options.pipeline.clone() };
        let dumps = &self.options.dumps;
        let program =
            self.timed("compile graph", || on_large_stack(|| dump::compile(graph, &options, dumps, number)))?;
        let compiled =
            self.timed("compile kernels", || Ok(hip_ep_runtime::compile_kernels(&program, &self.options.kernels)?))?;
        let launches: usize = program.segments().map(|segment| segment.launches.len()).sum();
        self.debug(format_args!("launches={launches} kernels={} compiled={}", compiled.code.len(), compiled.misses));
        let executable = self.timed("load", || Ok(Executable::load(&self.device, program, &compiled.code)?))?;
        self.bind(executable, fused)
    }

    /// Connects a program's ports to the fused node's, by name.
    fn bind(&self, executable: Executable, fused: Node<'_>) -> Result<Compute> {
        let inputs = positions(executable.inputs(), &fused.inputs()?)?;
        let outputs = positions(executable.outputs(), &fused.outputs()?)?;
        let mode = match (self.options.logs.perf, self.options.graph_replay) {
            (true, _) => Mode::Profile,
            (false, true) => Mode::Replay,
            (false, false) => Mode::Direct,
        };
        Ok(Compute::new(executable, inputs, outputs, mode, self.monitor.clone()))
    }

    fn timed<T>(&self, phase: &str, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let result = body();
        if self.options.logs.timing {
            note(format_args!("[Session] {phase}: {:.3}s", start.elapsed().as_secs_f64()));
        }
        result
    }

    fn debug(&self, message: std::fmt::Arguments<'_>) {
        if self.options.logs.debug {
            note(format_args!("[hip-ep] {message}"));
        }
    }
}

/// For each port, the position of the value with its name.
fn positions(ports: &[Port], values: &[Option<Value<'_>>]) -> Result<Vec<usize>> {
    let mut by_name = HashMap::new();
    for (position, value) in values.iter().enumerate() {
        by_name.insert(value.map(Value::name).transpose()?, position);
    }
    let find = |port: &Port| {
        by_name.get(&Some(port.name.clone())).copied().ok_or_else(|| format!("the node lacks '{}'", port.name).into())
    };
    ports.iter().map(find).collect()
}

/// Runs compiler work on a thread of our own: it recurses, and a host's thread may have little stack.
fn on_large_stack<T: Send>(body: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(256 << 20).spawn_scoped(scope, || ort::catch(body));
        let thread = thread.map_err(|error| format!("cannot start the compiler's thread: {error}"))?;
        thread.join().unwrap_or_else(|_| Err("the compiler's thread failed".into()))
    })
}
