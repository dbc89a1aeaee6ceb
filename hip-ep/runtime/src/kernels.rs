//! A program's kernels on the device, and how one launch of them is divided.

use std::borrow::Cow;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use hip_ep_device::compile::{self, Compiled, Source};
use hip_ep_device::{Device, Function, Geometry, Launch, Stream};
use hip_ep_program::{KernelSource, LONG_INDICES, Program, Target};

use crate::background::Background;
use crate::{Error, Result};

pub type Code = Arc<[u8]>;

/// Compiles a program's kernels, or finds them in the cache. No GPU is needed.
pub fn compile_kernels(program: &Program, options: &compile::Options) -> Result<Compiled> {
    compile_kernels_watched(program, options, &|| ())
}

/// As [`compile_kernels`], and calls `waiting` several times a second while a compiler is at work.
pub fn compile_kernels_watched(program: &Program, options: &compile::Options, waiting: &dyn Fn()) -> Result<Compiled> {
    compile_sources(&program.target, &program.prelude, program.kernels.iter().zip(optional(program)), options, waiting)
}

/// For each kernel, whether others can stand in wherever it is used.
fn optional(program: &Program) -> Vec<bool> {
    let mut uses = vec![None; program.kernels.len()];
    let steps = program.segments().flat_map(|segment| &segment.launches).map(|launch| (launch, true));
    for (launch, may_wait) in steps.chain(program.prepare.iter().map(|launch| (launch, false))) {
        for variant in &launch.variants {
            *uses[variant.kernel].get_or_insert(true) &= may_wait && variant.is_optional;
        }
    }
    uses.into_iter().map(|all| all == Some(true)).collect()
}

/// As [`compile_kernels`], but a kernel that does not compile gives the compiler's complaint, and spares the others.
pub fn compile_each(program: &Program, options: &compile::Options) -> Result<Vec<std::result::Result<Code, String>>> {
    let mut failures: HashMap<String, String> = HashMap::new();
    loop {
        let left = program.kernels.iter().filter(|kernel| !failures.contains_key(&kernel.name));
        match compile_sources(&program.target, &program.prelude, left.map(|kernel| (kernel, false)), options, &|| ()) {
            Err(Error::Device(hip_ep_device::Error::Compile { kernel, log, .. })) if !options.forbid_compile => {
                failures.insert(kernel, log);
            }
            compiled => {
                let mut code = compiled?.code.into_iter();
                let result = |kernel: &KernelSource| match failures.get(&kernel.name) {
                    Some(log) => Err(log.clone()),
                    None => code.next().ok_or_else(String::new),
                };
                return Ok(program.kernels.iter().map(result).collect());
            }
        }
    }
}

/// Each kernel comes with whether it is optional.
pub fn compile_sources<'a>(
    target: &Target,
    prelude: &str,
    kernels: impl Iterator<Item = (&'a KernelSource, bool)>,
    options: &compile::Options,
    waiting: &dyn Fn(),
) -> Result<Compiled> {
    let texts: Vec<_> =
        kernels.map(|(it, is_optional)| (&it.name, [prelude, &it.source].concat(), is_optional)).collect();
    let sources: Vec<_> =
        texts.iter().map(|(name, text, is_optional)| Source { name, text, is_optional: *is_optional }).collect();
    // Hopper's warpgroup matrix instructions exist only in its `a` flavour.
    let arch = if target.name() == "sm_90" { "sm_90a" } else { target.name() };
    Ok(compile::compile_watched(arch, &sources, options, waiting)?)
}

/// The function of each kernel. A code object that holds several of them is loaded once.
fn functions<'a>(
    device: &Device,
    kernels: impl IntoIterator<Item = &'a KernelSource>,
    code: &[Code],
) -> Result<Vec<Function>> {
    let mut modules = HashMap::new();
    let function = |(kernel, code): (&KernelSource, &Code)| {
        let module = match modules.entry(code.as_ptr()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(device.load(code.clone())?),
        };
        Ok(module.function(&kernel.name, kernel.shared_bytes)?)
    };
    kernels.into_iter().zip(code).map(function).collect()
}

struct Kernel {
    source: KernelSource,
    /// Absent while it is left for later.
    function: OnceLock<Function>,
    /// With long indices, once a run has needed them.
    long: OnceLock<Function>,
}

pub struct Kernels {
    kernels: Vec<Kernel>,
    target: Target,
    /// Absent when the kernels have long indices as they are.
    long_prelude: Option<String>,
    /// Held while compiling, so that runs do not all compile the same kernels.
    options: Mutex<compile::Options>,
    /// Absent when nothing more is to come.
    deferred: Mutex<Option<Deferred>>,
}

/// The kernels that the opening left for later.
struct Deferred {
    positions: Vec<usize>,
    prelude: String,
    /// The first run starts it.
    background: Option<Background>,
}

/// A launch whose every argument is final.
pub struct Ready {
    pub kernel: usize,
    pub long: bool,
    workgroups: u32,
    /// The workgroups of each part.
    share: u32,
    /// The position of the argument that counts its turns, if it has any, and how many there are.
    counter: Option<usize>,
    pub turns: u64,
    arguments: Vec<u64>,
}

impl Ready {
    /// Has it launched `count` times in a row, with the argument at `position` counting them.
    pub fn with_turns(self, turns: Option<(usize, i64)>) -> Ready {
        let Some((position, count)) = turns else { return self };
        Ready { counter: Some(position), turns: count.max(0) as u64, ..self }
    }
}

impl Kernels {
    pub fn load(device: &Device, program: &Program, code: &[Arc<[u8]>], options: &compile::Options) -> Result<Kernels> {
        if code.len() != program.kernels.len() {
            return Err(Error::Malformed("a kernel has no code".into()));
        }
        let optional = optional(program);
        let (later, now): (Vec<_>, Vec<_>) = (0..code.len()).partition(|&at| optional[at] && code[at].is_empty());
        let kernel =
            |source: &KernelSource| Kernel { source: source.clone(), function: OnceLock::new(), long: OnceLock::new() };
        let prelude = &program.prelude;
        let deferred = (!later.is_empty() && !options.forbid_compile).then(|| Deferred {
            positions: later,
            prelude: prelude.clone(),
            background: None,
        });
        let kernels = Kernels {
            kernels: program.kernels.iter().map(kernel).collect(),
            target: program.target.clone(),
            long_prelude: (!prelude.starts_with(LONG_INDICES)).then(|| [LONG_INDICES, prelude].concat()),
            options: Mutex::new(options.clone()),
            deferred: Mutex::new(deferred),
        };
        kernels.provide(device, &now, &now.iter().map(|&at| code[at].clone()).collect::<Vec<_>>())?;
        Ok(kernels)
    }

    fn provide(&self, device: &Device, positions: &[usize], code: &[Code]) -> Result<()> {
        let kernels = || positions.iter().map(|&position| &self.kernels[position]);
        for (kernel, function) in kernels().zip(functions(device, kernels().map(|kernel| &kernel.source), code)?) {
            kernel.function.get_or_init(|| function);
        }
        Ok(())
    }

    /// Sees to the kernels that were left for later, and says whether more may yet come. If that fails, their stand-ins stay.
    pub fn catch_up(&self, device: &Device) -> bool {
        let mut deferred = self.deferred.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(Deferred { positions, prelude, background }) = &mut *deferred else { return false };
        let ended = match background {
            Some(background) => background.take().map(|code| self.provide(device, positions, &code?)),
            None => {
                let sources = positions.iter().map(|&position| self.kernels[position].source.clone()).collect();
                let options = self.options.lock().unwrap_or_else(PoisonError::into_inner);
                let started = Background::start(self.target.clone(), std::mem::take(prelude), sources, &options);
                let failure =
                    |error| hip_ep_device::Error::Unavailable(format!("cannot start a thread: {error}")).into();
                started.map(|started| *background = Some(started)).map_err(failure).err().map(Err)
            }
        };
        let Some(result) = ended else { return true };
        if let Err(error) = result {
            log::warn!("some products keep their slower kernels: {error}");
        }
        *deferred = None;
        false
    }

    pub fn is_loaded(&self, kernel: usize) -> bool {
        self.kernels[kernel].function.get().is_some()
    }

    pub fn name(&self, kernel: usize) -> &str {
        &self.kernels[kernel].source.name
    }

    /// Has these launches use long indices, and compiles what they lack for that.
    pub fn lengthen<'a>(&self, device: &Device, launches: impl Iterator<Item = &'a mut Ready>) -> Result<()> {
        let Some(prelude) = &self.long_prelude else { return Ok(()) };
        let options = self.options.lock().unwrap_or_else(PoisonError::into_inner);
        let mut wanted = vec![false; self.kernels.len()];
        launches.for_each(|ready| (ready.long, wanted[ready.kernel]) = (true, true));
        let missing = self.kernels.iter().zip(wanted).filter(|(kernel, wanted)| *wanted && kernel.long.get().is_none());
        let (missing, sources): (Vec<_>, Vec<_>) = missing.map(|(kernel, _)| (kernel, &kernel.source)).unzip();
        let code =
            compile_sources(&self.target, prelude, sources.iter().map(|&it| (it, false)), &options, &|| ())?.code;
        for (kernel, function) in missing.into_iter().zip(functions(device, sources, &code)?) {
            kernel.long.get_or_init(|| function);
        }
        Ok(())
    }

    /// A launch of at least one workgroup. With a number of `parts`, its first argument, given as 0, becomes the
    /// first workgroup of each.
    pub fn ready(&self, kernel: usize, workgroups: i64, parts: Option<i64>, arguments: Vec<u64>) -> Result<Ready> {
        let KernelSource { name, threads, .. } = &self.kernels[kernel].source;
        let too_many = |_| Error::Input(format!("the inputs are too large: {name} needs {workgroups} workgroups"));
        let workgroups = i32::try_from(workgroups).map_err(too_many)? as u32;
        let share = parts.map_or(workgroups, |parts| {
            // A part that leaves compute units idle is no shorter for it. HIP counts a launch's threads in 32 bits.
            let even = workgroups.div_ceil(parts.clamp(1, i32::MAX.into()) as u32);
            even.max(self.target.compute_units()).min(u32::MAX / threads.max(&1))
        });
        Ok(Ready { kernel, long: false, workgroups, share, counter: None, turns: 1, arguments })
    }

    /// The driver's launches for `ready`: one for each part of each turn.
    pub fn parts<'a>(&'a self, ready: &'a Ready) -> impl Iterator<Item = Launch<'a>> {
        (0..ready.turns).flat_map(move |turn| self.parts_of_turn(ready, turn))
    }

    pub fn parts_of_turn<'a>(&'a self, ready: &'a Ready, turn: u64) -> impl Iterator<Item = Launch<'a>> {
        let Kernel { source, function, long } = &self.kernels[ready.kernel];
        let function = long.get().filter(|_| ready.long).or(function.get()).expect("plans name only loaded kernels");
        (0..ready.workgroups).step_by(ready.share as usize).map(move |first| {
            let mut arguments = Cow::from(&ready.arguments);
            if first > 0 {
                arguments.to_mut()[0] = first.into();
            }
            if let Some(position) = ready.counter {
                arguments.to_mut()[position] = turn;
            }
            let (grid, block) = ([ready.share.min(ready.workgroups - first), 1, 1], [source.threads, 1, 1]);
            Launch { function, at: Geometry { grid, block, shared_bytes: source.shared_bytes }, arguments }
        })
    }

    pub fn launch(&self, ready: &Ready, stream: &mut Stream) -> hip_ep_device::Result<()> {
        self.parts(ready).try_for_each(|part| stream.launch(&part))
    }
}
