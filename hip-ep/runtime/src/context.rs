//! What one run at a time owns on the device, and how it launches a segment.

use std::time::{Duration, Instant};

use hip_ep_device::{Address, Buffer as Memory, Graph, Space, Stream};
use hip_ep_program::Buffer;

use crate::kernels::Ready;
use crate::parameters::Parameters;
use crate::queue::Queue;
use crate::segment::{Entry, Pointer, Schedule};
use crate::sizes::Values;
use crate::stop::Pace;
use crate::{Executable, Mode, Report, Result, Timing};

const STAGING_BYTES: usize = 1 << 20;
/// The most plans, and so graphs, that a context keeps for one segment.
const MAX_PLANS: usize = 32;
/// A launch of more turns keeps its segment out of graphs, which take memory for each and cannot be stopped.
const MOST_RECORDED_TURNS: u64 = 4096;

pub struct StreamContext {
    segments: Vec<SegmentState>,
    pub queue: Queue,
    /// Grows to the largest need so far. It also lends empty tensors an address.
    arena: Memory,
    /// The symbols' count of changes when a run last passed the program's opening.
    pub opened_at: Option<u64>,
    /// Whether its plans may name stand-ins for kernels that were still being compiled.
    pub is_provisional: bool,
}

#[derive(Default)]
struct SegmentState {
    /// Most recently used first.
    plans: Vec<Plan>,
    /// The symbols' count of changes that the first plan and the block's sizes are for.
    evaluated_at: Option<u64>,
    block: Parameters,
}

/// A segment's launches for one key, with every argument final.
struct Plan {
    key: Vec<i64>,
    long: bool,
    /// Each with its position among the schedule's entries.
    launches: Vec<(usize, Ready)>,
    graph: Option<Graph>,
    uses: u64,
}

impl Plan {
    /// Of its launches, with each turn as one.
    fn count(&self) -> usize {
        self.launches.iter().fold(0, |count, (_, ready)| count.saturating_add(ready.turns as usize))
    }
}

/// A segment to launch, and how.
pub struct Request<'a> {
    pub executable: &'a Executable,
    pub segment: usize,
    pub mode: Mode,
}

impl StreamContext {
    pub fn new(executable: &Executable) -> Result<StreamContext> {
        Ok(StreamContext {
            segments: executable.schedules.iter().map(|_| SegmentState::default()).collect(),
            queue: Queue::new(executable.device(), STAGING_BYTES)?,
            arena: executable.device().allocate(Space::Device, 0)?,
            opened_at: None,
            is_provisional: false,
        })
    }

    /// An aligned address for a tensor with no elements, which nothing reads.
    pub fn placeholder(&self) -> Address {
        self.queue.fault_flag().offset(128)
    }

    pub fn launch(
        &mut self,
        request: &Request<'_>,
        values: &mut Values<'_>,
        address_of: impl Fn(Buffer) -> Address,
        pace: &mut Pace<'_>,
        report: &mut Report,
    ) -> Result<()> {
        let (executable, schedule) = (request.executable, &request.executable.schedules[request.segment]);
        if schedule.entries.is_empty() {
            return Ok(());
        }
        let aliased = schedule.pairs.iter().map(|&[a, b]| i64::from(address_of(a).bits() == address_of(b).bits()));
        self.select_plan(request, schedule, values, aliased)?;

        let state = &mut self.segments[request.segment];
        for &(word, buffer) in &schedule.addresses {
            state.block.words[word] = address_of(buffer).bits().to_le_bytes();
        }
        state.block.upload(executable.device(), &mut self.queue)?;

        let (plan, stream) = (&mut state.plans[0], &mut self.queue.stream);
        if request.mode == Mode::Profile {
            return profile(executable, schedule, plan, values.symbols(), stream, report);
        }
        let count = plan.count();
        let parts = || plan.launches.iter().flat_map(|(_, ready)| executable.kernels.parts(ready));
        plan.uses += 1;
        // Recording costs more than launching, so a plan has to recur first. It can fail through no fault of ours, as
        // when another thread of the host waits for the whole device: then we launch directly, which repeats any error
        // that was real, and try again ever more rarely.
        let recurs = plan.uses > 1 && plan.uses.is_power_of_two();
        let suits = || {
            count >= executable.least_graph && plan.launches.iter().all(|(_, ready)| ready.turns <= MOST_RECORDED_TURNS)
        };
        if request.mode == Mode::Replay && plan.graph.is_none() && recurs && suits() {
            plan.graph = stream.graph(&parts().collect::<Vec<_>>()).ok();
            report.graphs_recorded += usize::from(plan.graph.is_some());
        }
        match plan.graph.as_ref().filter(|_| request.mode == Mode::Replay) {
            Some(graph) => {
                report.graphs_replayed += 1;
                Ok(stream.replay(graph)?)
            }
            None => {
                report.launched += count;
                for (_, ready) in &plan.launches {
                    for turn in 0..ready.turns {
                        if turn > 0 {
                            pace.turn(&mut self.queue)?;
                        }
                        executable
                            .kernels
                            .parts_of_turn(ready, turn)
                            .try_for_each(|part| self.queue.stream.launch(&part))?;
                    }
                }
                Ok(())
            }
        }
    }

    /// Brings the plan for the current symbols to the front, and the block's sizes up to date.
    fn select_plan(
        &mut self,
        request: &Request<'_>,
        schedule: &Schedule,
        values: &mut Values<'_>,
        aliased: impl Iterator<Item = i64> + Clone,
    ) -> Result<()> {
        let state = &mut self.segments[request.segment];
        if state.evaluated_at == Some(values.changes())
            && aliased.clone().eq(schedule.aliased(&state.plans[0].key).iter().copied())
        {
            return Ok(());
        }
        state.evaluated_at = None;
        state.block.words.resize(schedule.block_words, [0; 8]);
        let mut key = schedule.evaluate(values, &mut state.block.words);
        key.extend(aliased);
        let long = schedule.is_long(values)?;
        match state.plans.iter().position(|plan| plan.key == key && plan.long == long) {
            Some(position) => state.plans[..=position].rotate_right(1),
            None => self.add_plan(request, schedule, key, long)?,
        }
        self.segments[request.segment].evaluated_at = Some(values.changes());
        Ok(())
    }

    fn add_plan(&mut self, request: &Request<'_>, schedule: &Schedule, key: Vec<i64>, long: bool) -> Result<()> {
        let (executable, device) = (request.executable, request.executable.device());
        let sizes: Vec<u64> = schedule.temporaries.iter().map(|size| size.get(&key).max(0) as u64).collect();
        let arena = schedule.lifetimes.place(&sizes);
        if arena.bytes > self.arena.capacity() as u64 {
            // Every plan points into the old arena, which goes first so that the two are never held together.
            self.queue.finish()?;
            for state in &mut self.segments {
                state.plans.clear();
                state.evaluated_at = None;
            }
            self.arena = device.allocate(Space::Device, 0)?;
            self.arena = device.allocate(Space::Device, arena.bytes as usize)?;
        }
        let state = &mut self.segments[request.segment];
        if state.plans.len() == MAX_PLANS {
            // In a loop, the graph that goes may still be running.
            self.queue.finish()?;
            state.plans.pop();
        }
        let block = state.block.address(device, schedule.repeats)?;

        let address = |pointer: &Pointer| match *pointer {
            Pointer::Constant(index) => executable.constant(index).bits(),
            Pointer::Temporary(index) => self.arena.address().bits() + arena.offsets[index],
            Pointer::Parameter(word) => block.offset(word * 8).bits(),
            Pointer::Fault => self.queue.fault_flag().bits(),
            Pointer::Counter => 0,
        };
        let mut launches = Vec::new();
        let aliased = schedule.aliased(&key);
        for (entry, Entry { choices, unless_same, .. }) in schedule.entries.iter().enumerate() {
            if unless_same.is_some_and(|pair| aliased[pair] != 0) {
                continue;
            }
            let chosen = choices.iter().find(|choice| choice.condition.get(&key) != 0);
            let chosen =
                chosen.and_then(|it| if executable.kernels.is_loaded(it.kernel) { Some(it) } else { choices.last() });
            if let Some(choice) = chosen.filter(|choice| choice.workgroups.get(&key) > 0) {
                let (workgroups, parts) = (choice.workgroups.get(&key), choice.parts.map(|parts| parts.get(&key)));
                let arguments = choice.arguments.iter().map(address).collect();
                let turns = choice.turns.map(|(position, count)| (position, count.get(&key)));
                launches.push((
                    entry,
                    executable.kernels.ready(choice.kernel, workgroups, parts, arguments)?.with_turns(turns),
                ));
            }
        }
        if long {
            executable.kernels.lengthen(device, launches.iter_mut().map(|(_, ready)| ready))?;
        }
        state.plans.insert(0, Plan { key, long, launches, graph: None, uses: 0 });
        Ok(())
    }
}

/// Launches a plan with an event around each kernel, and waits for it.
fn profile(
    executable: &Executable,
    schedule: &Schedule,
    plan: &Plan,
    symbols: &[i64],
    stream: &mut Stream,
    report: &mut Report,
) -> Result<()> {
    let events =
        (0..=plan.launches.len()).map(|_| executable.device().event()).collect::<hip_ep_device::Result<Vec<_>>>()?;
    let mut host_times = Vec::new();
    stream.record(&events[0])?;
    for ((_, ready), after) in plan.launches.iter().zip(&events[1..]) {
        let start = Instant::now();
        executable.kernels.launch(ready, stream)?;
        host_times.push(start.elapsed());
        stream.record(after)?;
    }
    events[plan.launches.len()].wait()?;
    for (((entry, ready), around), host) in plan.launches.iter().zip(events.windows(2)).zip(host_times) {
        let entry = &schedule.entries[*entry];
        let seconds = around[1].milliseconds_since(&around[0])? / 1000.0;
        report.timings.push(Timing {
            kernel: executable.kernels.name(ready.kernel).to_owned(),
            nodes: entry.nodes.clone(),
            flops: entry.flops.eval(symbols).max(0) as u64,
            bytes: entry.bytes.eval(symbols).max(0) as u64,
            device: Duration::try_from_secs_f32(seconds).unwrap_or_default(),
            host,
        });
    }
    report.launched += plan.count();
    Ok(())
}
