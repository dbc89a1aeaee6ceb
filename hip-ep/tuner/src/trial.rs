//! The search for one problem's config. Each candidate is timed in place, with the launches around it.

use std::ops::Range;
use std::time::Duration;

use hip_ep_compiler::plan::{Config, Site, spell};
use hip_ep_device::{Error as DeviceError, code_object};
use hip_ep_program::{Launch, Program, Segment};
use hip_ep_runtime::{self as runtime, Bench, Substitution, Visit};

use crate::agreement::agree;
use crate::model::{Build, Model};
use crate::search::Search;
use crate::survey::{Survey, Task};
use crate::{Error, Result};

/// A kernel is timed among `context` of work, or four times its own, so that the caches are as a run leaves them.
struct Stage {
    context: Duration,
    /// Two graphs of the same launches differ by more than the replays of one do.
    graphs: usize,
}

const SCREENING: Stage = Stage { context: Duration::from_micros(600), graphs: 1 };
/// How kernels overlap can depend on a launch many layers before, so a batch's best few are timed in most of the run.
const CONFIRMING: Stage = Stage { context: Duration::from_millis(4), graphs: 4 };
const FINALISTS: usize = 3;
/// The time that each graph is replayed for.
const PATIENCE: Duration = Duration::from_millis(3);
/// A search ends with a batch that finds nothing, and one more in a row for each of these shares of the run that it has.
const SHARES: [f64; 2] = [0.03, 0.07];
/// A batch that saves less of the run than this counts as one that finds nothing.
const LEAST_FIND: f64 = 0.001;

/// The launches to time around `positions`: as many of those as fit, and what comes before and after them.
fn window(times: &[Duration], positions: &[usize], context: Duration) -> Range<usize> {
    let (first, room) = (positions[0], context.max(4 * times[positions[0]]));
    let length = |range: Range<usize>| times[range].iter().sum::<Duration>();
    let last = positions.iter().copied().take_while(|&last| last == first || length(first..last + 1) <= room).last();
    // Its neighbours are the nearest that do anything.
    let works = |&position: &usize| !times[position].is_zero();
    let after = last.unwrap_or(first) + 1;
    let mut window =
        (0..first).rfind(works).unwrap_or(first)..(after..times.len()).find(works).map_or(after, |next| next + 1);
    while window.start > 0 && length(window.start - 1..window.end) <= room {
        window.start -= 1;
    }
    while window.end < times.len() && length(window.start..window.end + 1) <= room {
        window.end += 1;
    }
    window
}

pub struct Trial<'a> {
    model: &'a Model,
    build: &'a Build,
    pub task: &'a Task,
    site: &'a Site,
    symbols: &'a [i64],
    segment: &'a Segment,
    /// The site's launches in the segment: each one's position there, and among all of the site's.
    places: Vec<(usize, usize)>,
    /// Of each launch in the segment.
    times: &'a [Duration],
    search: Search,
    default: Substitution,
    pub best: Config,
    /// How many batches in a row may find nothing, how many have, and how many are left.
    patience: usize,
    misses: usize,
    batches: usize,
    pub share: f64,
    pub tried: usize,
    pub dropped: usize,
    pub gain: f64,
}

/// Candidates, as the variants of each launch of a program.
pub struct Batch {
    configs: Vec<Config>,
    pub program: Program,
}

impl<'a> Trial<'a> {
    pub fn new(
        (model, build, survey): (&'a Model, &'a Build, &'a Survey),
        (visit, bench): (&'a Visit<'_>, &Bench<'_>),
        task: &'a Task,
        (most_batches, winners): (usize, &[Config]),
    ) -> Self {
        let is_own = |launch: &Launch| launch.planned.as_ref().is_some_and(|planned| planned.site == task.site);
        let segments: Vec<&Segment> = build.program.segments().collect();
        let earlier = segments[..visit.segment].iter().flat_map(|segment| &segment.launches);
        let (earlier, segment) = (earlier.filter(|launch| is_own(launch)).count(), segments[visit.segment]);
        let positions = (0..segment.launches.len()).filter(|&position| is_own(&segment.launches[position]));
        let places: Vec<(usize, usize)> =
            positions.zip(earlier..).filter(|(position, _)| bench.is_active(*position)).collect();
        let positions: Vec<usize> = places.iter().map(|(position, _)| *position).collect();
        let (times, share) = (&survey.profiles[&task.visit], task.cost.div_duration_f64(survey.time));
        let (site, symbols) = (&build.sites[task.site], visit.symbols);
        let patience = 1 + SHARES.iter().filter(|&&least| share >= least).count();
        Trial {
            model,
            build,
            task,
            site,
            symbols,
            segment,
            places,
            times,
            search: Search::new(site.candidates(symbols), site.config(symbols), winners),
            default: bench.calls(&positions),
            best: site.config(symbols).clone(),
            patience,
            misses: 0,
            batches: most_batches.min(2 * patience),
            share,
            tried: 0,
            dropped: 0,
            gain: 0.0,
        }
    }

    pub fn is_done(&self) -> bool {
        self.batches == 0 || self.misses == self.patience || self.search.is_exhausted()
    }

    pub fn next_batch(&mut self) -> Result<Batch> {
        let configs = self.search.next_batch();
        let program = hip_ep_compiler::trial(&self.build.graph, &self.build.options, self.site, &configs)?;
        Ok(Batch { configs, program })
    }

    /// Times a batch. `compiled` has its program's kernels, as far as the budget went.
    pub fn judge(&mut self, bench: &mut Bench<'_>, batch: Batch, compiled: &[Compiled]) -> Result<()> {
        let mut entrants = Vec::new();
        for (number, config) in batch.configs.into_iter().enumerate() {
            self.tried += 1;
            match self.load(bench, &batch.program, number, compiled) {
                Ok(calls) => entrants.push((config, calls)),
                Err(why) => self.drop_candidate(&config, why),
            }
        }
        let mut faster = self.rank(bench, entrants, SCREENING)?;
        let promising = faster.iter().filter(|(.., gain)| *gain > 0.0);
        let promising: Vec<Config> = promising.map(|(config, ..)| config.clone()).collect();
        faster.truncate(promising.len().clamp(1, FINALISTS));
        let finalists = faster.into_iter().map(|(config, calls, _)| (config, calls)).collect();
        (self.batches, self.misses) = (self.batches - 1, self.misses + 1);
        for (config, calls, gain) in self.rank(bench, finalists, CONFIRMING)? {
            if self.agrees(bench, &calls)? {
                self.search.learn(&self.best, &[&config].into_iter().chain(&promising).collect::<Vec<_>>());
                (self.best, self.gain) = (config, self.gain + gain);
                if gain * self.share >= LEAST_FIND {
                    self.misses = 0;
                }
                bench.keep(calls);
                return Ok(());
            }
            self.drop_candidate(&config, "its results differ");
        }
        self.search.learn(&self.best, &[]);
        Ok(())
    }

    fn drop_candidate(&mut self, config: &Config, why: impl std::fmt::Display) {
        self.dropped += 1;
        if self.model.tuner.settings.verbose {
            log::info!("[tune] dropped {}: {why}", spell(config));
        }
    }

    /// The calls of variant `number` of a trial's program, or why it is of no use.
    fn load(
        &self,
        bench: &mut Bench<'_>,
        all: &Program,
        number: usize,
        compiled: &[Compiled],
    ) -> Result<Substitution, String> {
        let launches: Vec<&Launch> = all.segments().flat_map(|segment| &segment.launches).collect();
        let (mut calls, mut loaded) = (Vec::new(), Vec::new());
        for &(position, among) in &self.places {
            let (launch, kernel) = (launches[among], launches[among].variants[number].kernel);
            if !loaded.iter().any(|(known, _)| *known == kernel) {
                let code = compiled.get(kernel).ok_or("the budget is spent")?.clone()?;
                let resources =
                    code_object::resources(&code, &all.kernels[kernel].name).map_err(|error| error.to_string())?;
                if resources.scratch_bytes > 0 || resources.spilled_registers.is_some_and(|count| count > 0) {
                    return Err("it spills".into());
                }
                loaded.push((kernel, bench.load(all, kernel, code).map_err(|error| error.to_string())?));
            }
            let (_, kernel) = loaded.iter().find(|(known, _)| *known == kernel).expect("it was just loaded");
            let call = bench.call(kernel, launch, &launch.variants[number]).map_err(|error| error.to_string())?;
            calls.extend(call.map(|call| (position, call)));
        }
        Ok(calls)
    }

    /// The entrants, fastest first, each with the share of the time that it saves. With several graphs of each, one is
    /// kept only if all but its slowest beat all but the incumbent's fastest.
    fn rank(
        &mut self,
        bench: &mut Bench<'_>,
        entrants: Vec<(Config, Substitution)>,
        Stage { context, graphs }: Stage,
    ) -> Result<Vec<(Config, Substitution, f64)>> {
        if entrants.is_empty() {
            return Ok(Vec::new());
        }
        let positions: Vec<usize> = self.places.iter().map(|(position, _)| *position).collect();
        let window = window(self.times, &positions, context);
        let timed = positions.iter().filter(|position| window.contains(position));
        let own_time: Duration = timed.map(|&position| self.times[position]).sum();
        bench.focus(window)?;

        // They run there and back again, since the clock drifts through a round.
        let count = entrants.len() + 1;
        let order = (0..count).chain((0..count).rev()).cycle().take(graphs * count);
        let calls = |number: usize| number.checked_sub(1).map(|at| entrants[at].1.clone()).unwrap_or_default();
        let mut times: Vec<Vec<_>> = (0..count).map(|_| Vec::new()).collect();
        for (number, time) in order.clone().zip(bench.race(&order.map(calls).collect::<Vec<_>>(), PATIENCE)?) {
            times[number].push(time);
        }
        let mut times = times.into_iter();
        let mut next = || {
            let mut own = times.next().into_iter().flatten().collect::<runtime::Result<Vec<Duration>>>()?;
            own.sort_unstable();
            runtime::Result::Ok(own)
        };
        let (base, outliers, mut ranked) = (next()?, graphs / 4, Vec::new());
        for (config, calls) in entrants {
            match next() {
                Ok(own) if graphs == 1 || own[graphs - 1 - outliers] + own_time / 200 < base[outliers] => {
                    let saved = base[graphs / 2].as_secs_f64() - own[graphs / 2].as_secs_f64();
                    ranked.push((config, calls, saved / own_time.as_secs_f64()))
                }
                Ok(_) => {}
                Err(error @ runtime::Error::Device(DeviceError::Interrupted(_))) => return Err(Error::from(error)),
                Err(error) => self.drop_candidate(&config, error),
            }
        }
        ranked.sort_by(|a, b| b.2.total_cmp(&a.2));
        Ok(ranked)
    }

    /// Whether the site's first launch gives with these calls what it gave before the search.
    fn agrees(&self, bench: &mut Bench<'_>, calls: &Substitution) -> Result<bool> {
        let position = self.places[0].0;
        let results = self.segment.launches[position].planned.iter().flat_map(|planned| &planned.results);
        let buffers: Vec<_> =
            results.clone().map(|(buffer, ty)| (*buffer, ty.bytes().eval(self.symbols) as usize)).collect();
        let (expected, actual) =
            (bench.results(position, &self.default, &buffers)?, bench.results(position, calls, &buffers)?);
        Ok(results
            .zip(expected.iter().zip(&actual))
            .all(|((_, ty), (expected, actual))| agree(ty.dtype, expected, actual, 1.0)))
    }
}

/// A kernel's code, or the compiler's complaint.
pub type Compiled = Result<runtime::Code, String>;

#[test]
fn a_window_has_the_neighbours_and_as_much_more_as_fits() {
    let times = |microseconds: &[u64]| microseconds.iter().map(|&time| Duration::from_micros(time)).collect::<Vec<_>>();
    assert_eq!(window(&times(&[5; 20]), &[7], SCREENING.context), 0..20);
    assert_eq!(window(&times(&[100; 20]), &[7, 9, 19], SCREENING.context), 5..11);
    assert_eq!(window(&times(&[9000, 9000, 0, 10, 0, 9000, 9000]), &[3], SCREENING.context), 1..6);
}
