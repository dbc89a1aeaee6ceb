//! A model that is tuned as it runs: it is compiled again, around the weights that are already on the device.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use hip_ep_compiler::plan::{Planning, Site};
use hip_ep_compiler::{Options, Registry};
use hip_ep_ir::{Attribute, Data, Graph, Op, Scalar};
use hip_ep_program::{LONG_INDICES, Program};
use hip_ep_runtime::{self as runtime, Executable, Input, Place, Stop};

use crate::survey::Survey;
use crate::{Bout, Error, Result, Tuner, kernels, structure};

/// The compiler reads only a sample of a larger constant.
const LARGEST_KEPT: usize = 64 << 10;

pub struct Model {
    pub(crate) tuner: Arc<Tuner>,
    registry: &'static Registry,
    /// Without its weights.
    graph: Graph,
    options: Options,
    pub(crate) runtime: runtime::Options,
    long_indices: bool,
    weights: u64,
    live: Mutex<Arc<Executable>>,
    /// The inputs' shapes that it has met, rounded.
    met: Mutex<HashSet<Vec<i64>>>,
}

/// The model under one set of choices.
pub(crate) struct Build {
    pub options: Options,
    /// After the passes.
    pub graph: Graph,
    pub program: Program,
    pub sites: Vec<Site>,
    pub executable: Executable,
}

/// Identifies a program's constants, and how they are computed at load.
fn weights_of(program: &Program) -> u64 {
    let mut hasher = DefaultHasher::new();
    for constant in &program.constants {
        let small = constant.data.as_ref().map(|data| match data {
            Data::Bytes(bytes) if bytes.len() <= LARGEST_KEPT => &bytes[..],
            _ => &[],
        });
        (&constant.name, &constant.ty, small).hash(&mut hasher);
    }
    for variant in program.prepare.iter().flat_map(|launch| &launch.variants) {
        (&program.kernels[variant.kernel].source, &variant.arguments).hash(&mut hasher);
    }
    hasher.finish()
}

/// Makes a graph refer to none of its owner's memory: small constants are copied, and the others left out.
fn strip(graph: &mut Graph) {
    let detach = |data: &mut Data| match data {
        Data::Bytes(bytes) if bytes.len() <= LARGEST_KEPT => *data = Data::from_vec(bytes.to_vec()),
        Data::Bytes(bytes) => *data = Data::withheld(bytes),
        _ => {}
    };
    graph.body.walk_mut(&mut |node| match &mut node.op {
        Op::Constant(data) => detach(data),
        Op::Onnx(op) => op.attributes.values_mut().for_each(|attribute| {
            if let Attribute::Tensor(_, data) = attribute {
                detach(data);
            }
        }),
        _ => {}
    });
}

impl Model {
    /// `program` was compiled from `graph` with `options`, and `executable` loaded from it.
    pub fn new(
        tuner: Arc<Tuner>,
        (registry, mut graph, options): (&'static Registry, Graph, Options),
        program: &Program,
        (executable, runtime): (Arc<Executable>, runtime::Options),
    ) -> Model {
        strip(&mut graph);
        let (long_indices, weights) = (program.prelude.starts_with(LONG_INDICES), weights_of(program));
        Model {
            tuner,
            registry,
            graph,
            options,
            runtime,
            long_indices,
            weights,
            live: Mutex::new(executable),
            met: Mutex::default(),
        }
    }

    /// The best so far.
    pub fn executable(&self) -> Arc<Executable> {
        self.live.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Whether it has not met such shapes before. Four sizes in each doubling count as different.
    pub fn meets(&self, inputs: &[Input<'_>]) -> bool {
        let rounded =
            |&size: &i64| (size as u64).next_multiple_of(((size as u64).next_power_of_two() / 8).max(1)) as i64;
        let shapes = inputs.iter().flat_map(|input| input.shape).map(rounded).collect();
        self.met.lock().unwrap_or_else(PoisonError::into_inner).insert(shapes)
    }

    /// Tunes what these inputs need, which are only read. A failure costs a warning. It recurses as the compiler does.
    pub fn tune(&self, inputs: &[Input<'_>], stop: &dyn Stop) {
        let mut state = self.tuner.state();
        let mut bout = Bout {
            tuner: &self.tuner,
            state: &mut state,
            stop,
            start: Instant::now(),
            compiling: Duration::ZERO,
            winners: Vec::new(),
            saves: true,
        };
        if bout.is_over() {
            return;
        }
        let (known, start) = (bout.state.settled.len(), bout.start);
        let searched = self.search(&mut bout, inputs);
        if bout.is_over() && stop.reason().is_none() {
            log::info!("[tune] tune_budget_s is spent; another session with tune=1 goes on from here");
        }
        let applied = self.apply(&bout.state.planning);
        if let Err(error) = searched.and(applied) {
            log::warn!("tuning ended early: {error}");
        }
        let compiling = bout.compiling.as_secs_f64();
        state.spent += start.elapsed();
        if state.settled.len() > known {
            let file = self.tuner.settings.path().unwrap_or_default();
            log::info!(
                "[tune] {} problems in {:.1} s, {compiling:.1} s of it compiling: {}",
                state.settled.len() - known,
                start.elapsed().as_secs_f64(),
                file.display()
            );
        }
    }

    /// Tunes on made-up inputs, if their shapes are fixed: floats between -1 and 1, and integers that are 1.
    pub fn tune_ahead(&self, stop: &dyn Stop) {
        let ports = self.executable().inputs().to_vec();
        let Some(shapes) = ports.iter().map(|port| port.ty.fixed_shape()).collect::<Option<Vec<_>>>() else { return };
        let contents = ports.iter().zip(&shapes).map(|(port, shape)| {
            let dtype = port.ty.dtype;
            let element =
                |at: u32| if dtype.is_float() { Scalar::from((f64::from(at) * 12.9898).sin()) } else { 1.into() };
            let pattern: Vec<u8> = (0..4099).flat_map(|at| element(at).encode(dtype)).collect();
            pattern.into_iter().cycle().take(runtime::byte_size(dtype, shape)).collect()
        });
        let contents: Vec<Vec<u8>> = contents.collect();
        let inputs: Vec<Input<'_>> = (0..ports.len())
            .map(|at| Input { dtype: ports[at].ty.dtype, shape: &shapes[at], place: Place::Host(&contents[at]) })
            .collect();
        self.tune(&inputs, stop);
    }

    fn search(&self, bout: &mut Bout<'_>, inputs: &[Input<'_>]) -> Result<()> {
        let build = self.build(&bout.state.planning)?;
        let survey = Survey::of(self, bout, &build, inputs)?;
        kernels::tune(self, bout, &build, inputs, &survey, usize::MAX)?;
        structure::tune(self, bout, inputs, &build.sites, &survey.symbols)
    }

    fn apply(&self, planning: &Planning) -> Result<()> {
        let executable = Arc::new(self.build(planning)?.executable);
        let old = std::mem::replace(&mut *self.live.lock().unwrap_or_else(PoisonError::into_inner), executable);
        old.drop_idle_contexts();
        Ok(())
    }

    pub(crate) fn finish(&self, program: &mut Program) {
        if self.long_indices {
            program.prelude.insert_str(0, LONG_INDICES);
        }
    }

    pub(crate) fn build(&self, planning: &Planning) -> Result<Build> {
        let options = Options { planning: planning.clone(), ..self.options.clone() };
        let graph = self.registry.run_passes(self.graph.clone(), &options, &mut |_, _| {})?;
        let mut program = hip_ep_compiler::generate(&graph, &options)?;
        if weights_of(&program) != self.weights {
            return Err(Error::OtherWeights);
        }
        self.finish(&mut program);
        let code = runtime::compile_kernels(&program, &self.runtime.kernels)?.code;
        let executable = self.executable().with_program(program.clone(), &code, &self.runtime)?;
        Ok(Build { sites: options.planning.sites(), options, graph, program, executable })
    }
}
