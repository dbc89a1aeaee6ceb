//! Times a segment's launches, and others in their place, in the middle of a rehearsal.
//!
//! Kernels are timed on real data and among their neighbours, since what those leave in the caches decides much.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hip_ep_device::{Address, Buffer as Memory, Event, Graph, Space};
use hip_ep_program::{Argument, Buffer, LARGEST_SHORT_INDEX, Launch, Lifetimes, Program, Segment, Variant};

use crate::kernels::{Code, Kernels, Ready};
use crate::queue::Queue;
use crate::segment::Role;
use crate::{Error, Executable, Options, Result};

const BLOCK_BYTES: usize = 64 << 10;

/// A rehearsal that is about to launch a segment. The segment's outputs are the rehearsal's own.
pub struct Visit<'a> {
    /// A position among the program's segments.
    pub segment: usize,
    pub symbols: &'a [i64],
    pub(crate) executable: &'a Executable,
    pub(crate) address_of: &'a dyn Fn(Buffer) -> Address,
}

/// A kernel on the device.
pub struct Loaded(Arc<Kernels>);

/// A launch that is ready to go.
#[derive(Clone)]
pub struct Call(Arc<Kernels>, Rc<Ready>);

/// Calls in place of those at some positions.
pub type Substitution = Vec<(usize, Call)>;

pub struct Bench<'a> {
    // Its work ends before the memory below goes.
    queue: Queue,
    visit: &'a Visit<'a>,
    options: &'a Options,
    /// For each launch, unless these sizes leave it out.
    calls: Vec<Option<Call>>,
    /// Copies that a host can spare by binding an input as its own result. They are made, but not timed.
    spared: Vec<bool>,
    arena: Memory,
    arena_bytes: usize,
    offsets: Vec<u64>,
    /// The launches that are timed, and the arena as they find it, unless they are the first.
    window: Range<usize>,
    snapshot: Option<Memory>,
    blocks: Vec<Memory>,
    /// What is left of the last block.
    room: usize,
    parameters: HashMap<Argument, Address>,
}

impl<'a> Bench<'a> {
    /// `segment` is the one that is being visited.
    pub fn new(visit: &'a Visit<'a>, segment: &Segment, options: &'a Options) -> Result<Bench<'a>> {
        let (device, symbols) = (visit.executable.device(), visit.symbols);
        if segment.extents.iter().any(|size| size.eval_saturating(symbols) > LARGEST_SHORT_INDEX) {
            return Err(Error::Input("these sizes need 64-bit indices".into()));
        }
        let sizes: Vec<u64> = segment.temporaries.iter().map(|size| size.eval(symbols).max(0) as u64).collect();
        let placed = Lifetimes::new(segment).place(&sizes);
        let mut bench = Bench {
            queue: Queue::new(device, 0)?,
            visit,
            options,
            calls: Vec::new(),
            spared: segment.launches.iter().map(|launch| launch.unless_same.is_some()).collect(),
            arena: device.allocate(Space::Device, placed.bytes as usize)?,
            arena_bytes: placed.bytes as usize,
            offsets: placed.offsets,
            window: 0..segment.launches.len(),
            snapshot: None,
            blocks: Vec::new(),
            room: 0,
            parameters: HashMap::new(),
        };
        for launch in &segment.launches {
            let variant = launch.variants.iter().find(|variant| variant.condition.eval(symbols) != 0);
            let call = variant
                .map(|variant| bench.ready(&visit.executable.kernels, variant.kernel, launch, variant))
                .transpose()?;
            bench.calls.push(call.flatten());
        }
        bench.run(0..bench.calls.len(), &[])?;
        Ok(bench)
    }

    /// Loads one kernel of a program that has the same buffers and symbols.
    pub fn load(&self, program: &Program, kernel: usize, code: Code) -> Result<Loaded> {
        let (device, kernels) = (self.visit.executable.device(), vec![program.kernels[kernel].clone()]);
        let alone = Program { kernels, ..Program::empty(program.target.clone()) };
        Ok(Loaded(Arc::new(Kernels::load(device, &alone, &[code], &self.options.kernels)?)))
    }

    /// A variant of that program's with its kernel, unless these sizes give it no workgroup.
    pub fn call(&mut self, kernel: &Loaded, launch: &Launch, variant: &Variant) -> Result<Option<Call>> {
        self.ready(&kernel.0, 0, launch, variant)
    }

    fn ready(
        &mut self,
        kernels: &Arc<Kernels>,
        kernel: usize,
        launch: &Launch,
        variant: &Variant,
    ) -> Result<Option<Call>> {
        let rounded = || Role::Workgroups.quantize(variant.workgroups.eval(self.visit.symbols));
        let workgroups = variant.workgroups.as_const().unwrap_or_else(rounded);
        if workgroups <= 0 {
            return Ok(None);
        }
        let arguments =
            variant.arguments.iter().map(|argument| Ok(self.argument(argument)?.bits())).collect::<Result<_>>()?;
        let parts =
            variant.is_divisible().then(|| self.options.parts(variant, &launch.nanoseconds).eval(self.visit.symbols));
        let turns = variant.turns().map(|(position, count)| (position, count.eval(self.visit.symbols)));
        Ok(Some(Call(kernels.clone(), Rc::new(kernels.ready(kernel, workgroups, parts, arguments)?.with_turns(turns)))))
    }

    fn address(&self, buffer: Buffer) -> Address {
        match buffer {
            Buffer::Constant(index) => self.visit.executable.constant(index),
            Buffer::Temporary(index) => self.arena.address().offset(self.offsets[index] as usize),
            _ => (self.visit.address_of)(buffer),
        }
    }

    fn argument(&mut self, argument: &Argument) -> Result<Address> {
        let bytes: Vec<u8> = match argument {
            _ if self.parameters.contains_key(argument) => return Ok(self.parameters[argument]),
            Argument::Fault => return Ok(self.queue.fault_flag()),
            Argument::FirstWorkgroup | Argument::Turn(_) => return Ok(Address::default()),
            Argument::Buffer(buffer) if !buffer.is_indirect() => return Ok(self.address(*buffer)),
            Argument::Buffer(buffer) => self.address(*buffer).bits().to_le_bytes().into(),
            Argument::Sizes(sizes) => {
                sizes.iter().flat_map(|size| size.eval(self.visit.symbols).to_le_bytes()).collect()
            }
        };
        if self.room < bytes.len() {
            let block = self.visit.executable.device().allocate(Space::Device, bytes.len().max(BLOCK_BYTES))?;
            self.room = bytes.len().max(BLOCK_BYTES);
            self.blocks.push(block);
        }
        self.room -= bytes.len();
        let address = self.blocks[self.blocks.len() - 1].address().offset(self.room);
        self.queue.upload(address, &bytes)?;
        self.parameters.insert(argument.clone(), address);
        Ok(address)
    }

    /// Whether a launch does anything at these sizes.
    pub fn is_active(&self, position: usize) -> bool {
        self.calls[position].is_some()
    }

    /// The calls that are in place at these positions.
    pub fn calls(&self, positions: &[usize]) -> Substitution {
        positions.iter().filter_map(|&position| Some((position, self.calls[position].clone()?))).collect()
    }

    /// Makes a substitution for good.
    pub fn keep(&mut self, substitution: Substitution) {
        substitution.into_iter().for_each(|(position, call)| self.calls[position] = Some(call));
    }

    fn substituted(&self, position: usize, substitution: &[(usize, Call)]) -> Option<Call> {
        substitution
            .iter()
            .find(|(at, _)| *at == position)
            .map(|(_, call)| call)
            .or(self.calls[position].as_ref())
            .cloned()
    }

    fn run(&mut self, range: Range<usize>, substitution: &[(usize, Call)]) -> Result<()> {
        let calls: Vec<Call> = range.filter_map(|position| self.substituted(position, substitution)).collect();
        let queued = calls.iter().try_for_each(|Call(kernels, ready)| kernels.launch(ready, &mut self.queue.stream));
        self.queue.finish().and(Ok(queued?))
    }

    fn events(&self, count: usize) -> Result<Vec<Event>> {
        (0..count).map(|_| Ok(self.visit.executable.device().event()?)).collect()
    }

    /// The time of each launch, with an event between it and the next. That makes short ones look longer.
    pub fn profile(&mut self) -> Result<Vec<Duration>> {
        let events = self.events(self.calls.len() + 1)?;
        self.queue.stream.record(&events[0])?;
        for ((call, spared), after) in self.calls.iter().zip(&self.spared).zip(&events[1..]) {
            if let Some(Call(kernels, ready)) = call.as_ref().filter(|_| !spared) {
                kernels.launch(ready, &mut self.queue.stream)?;
            }
            self.queue.stream.record(after)?;
        }
        self.queue.finish()?;
        let time = |(position, around): (usize, &[Event])| match self.is_active(position) && !self.spared[position] {
            true => between(&around[0], &around[1]),
            false => Ok(Duration::ZERO),
        };
        events.windows(2).enumerate().map(time).collect()
    }

    /// Has [`Bench::race`] time these launches.
    pub fn focus(&mut self, window: Range<usize>) -> Result<()> {
        self.run(0..window.start, &[])?;
        if window.start == 0 {
            self.snapshot = None;
        } else {
            let device = self.visit.executable.device();
            let snapshot = self.snapshot.take().map_or_else(|| device.allocate(Space::Device, self.arena_bytes), Ok)?;
            self.queue.stream.copy(self.snapshot.insert(snapshot).address(), self.arena.address(), self.arena_bytes)?;
        }
        self.window = window;
        Ok(())
    }

    fn rewind(&mut self) -> Result<()> {
        let restore =
            |snapshot: &Memory| self.queue.stream.copy(self.arena.address(), snapshot.address(), self.arena_bytes);
        Ok(self.snapshot.as_ref().map_or(Ok(()), restore)?)
    }

    /// A graph of the window, once it has run without a fault.
    fn graph(&mut self, substitution: &[(usize, Call)]) -> Result<Graph> {
        let timed = self.window.clone().filter(|&position| !self.spared[position]);
        let calls: Vec<Call> = timed.filter_map(|position| self.substituted(position, substitution)).collect();
        let launches: Vec<_> = calls.iter().flat_map(|Call(kernels, ready)| kernels.parts(ready)).collect();
        let graph = self.queue.stream.graph(&launches)?;
        self.rewind()?;
        let queued = self.queue.stream.replay(&graph);
        self.queue.finish().and(Ok(queued?)).map(|()| graph)
    }

    /// The median time of the window under each substitution, or why it failed. They take turns, so that a change of
    /// the clock hits them alike, and each gets about `patience` in all.
    pub fn race(&mut self, substitutions: &[Substitution], patience: Duration) -> Result<Vec<Result<Duration>>> {
        const MOST_ROUNDS: usize = 41;
        let graphs: Vec<Result<Graph>> = substitutions.iter().map(|substitution| self.graph(substitution)).collect();
        let events = self.events(2 * graphs.len())?;
        let entrants = || {
            graphs
                .iter()
                .zip(events.chunks(2))
                .enumerate()
                .filter_map(|(at, (graph, around))| Some((at, graph.as_ref().ok()?, around)))
        };
        let mut times = vec![Vec::new(); graphs.len()];
        let is_open = |own: &Vec<Duration>| {
            own.len() < MOST_ROUNDS && (own.len().is_multiple_of(2) || own.iter().sum::<Duration>() < patience)
        };
        while let Some((first, leader, _)) = entrants().next().filter(|(first, ..)| is_open(&times[*first])) {
            // An idle device would make the first of a round wait for the host, which counts if it is short.
            if times[first].first().is_none_or(|time| *time < patience) {
                self.rewind()?;
                self.queue.stream.replay(leader)?;
            }
            for (_, graph, around) in entrants() {
                self.rewind()?;
                self.queue.stream.record(&around[0])?;
                self.queue.stream.replay(graph)?;
                self.queue.stream.record(&around[1])?;
            }
            self.queue.finish()?;
            for (at, _, around) in entrants() {
                times[at].push(between(&around[0], &around[1])?);
            }
        }
        let median = |mut own: Vec<Duration>| {
            own.sort_unstable();
            own[own.len() / 2]
        };
        Ok(graphs.into_iter().zip(times).map(|(graph, own)| graph.map(|_| median(own))).collect())
    }

    /// What one launch of the window writes to these buffers, of so many bytes each. What it leaves out is all ones.
    pub fn results(
        &mut self,
        position: usize,
        substitution: &[(usize, Call)],
        buffers: &[(Buffer, usize)],
    ) -> Result<Vec<Vec<u8>>> {
        self.rewind()?;
        self.run(self.window.start..position, &[])?;
        for &(buffer, bytes) in buffers {
            self.queue.stream.fill(self.address(buffer), 0xff, bytes)?;
        }
        self.run(position..position + 1, substitution)?;
        let download = |&(buffer, bytes): &(Buffer, usize)| {
            let (mut contents, address) = (vec![0; bytes], self.address(buffer));
            self.queue.download(&mut contents, address).map(|()| contents)
        };
        buffers.iter().map(download).collect()
    }
}

impl Drop for Bench<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.queue.finish() {
            log::warn!("a kernel failed while it was being timed: {error}");
        }
    }
}

fn between(start: &Event, end: &Event) -> Result<Duration> {
    Ok(Duration::try_from_secs_f32(end.milliseconds_since(start)? / 1000.0).unwrap_or_default())
}
