//! Tunes the choices that decide which kernels there are. Each candidate is a whole compilation, whose new kernels are
//! tuned before it is timed.

use std::time::Duration;

use hip_ep_compiler::plan::{Config, Key, Site, spell};
use hip_ep_runtime::Input;

use crate::agreement::agree;
use crate::model::{Build, Model};
use crate::survey::Survey;
use crate::{Bout, Error, Result, kernels, title};

/// A candidate must save this share of the whole run.
const MARGIN: f64 = 0.004;
/// Rounding gathers over a whole model.
const SLACK: f64 = 10.0;
const BATCHES: usize = 2;
/// A candidate's new kernels are tuned only if it could win by saving this share of their time.
const MOST_GAIN: f64 = 0.25;
/// Candidates come likeliest first, so the search ends after this many in a row that lose.
const MOST_MISSES: usize = 2;

pub fn tune(model: &Model, bout: &mut Bout<'_>, inputs: &[Input<'_>], sites: &[Site], symbols: &[i64]) -> Result<()> {
    let mut incumbent = None;
    for site in sites.iter().filter(|site| site.is_structural) {
        let Some(key) = site.key(symbols).filter(|key| !bout.state.settled.contains(key)) else { continue };
        let (mut best, mut candidates) = (site.config(symbols).clone(), site.candidates(symbols));
        candidates.retain(|config| *config != best);
        if candidates.is_empty() || bout.is_over() {
            continue;
        }
        let (mut misses, mut tried) = (0, 0);
        for config in candidates {
            if misses == MOST_MISSES || bout.is_over() {
                break;
            }
            tried += 1;
            let held = incumbent.take().map_or_else(|| model.build(&bout.state.planning), Ok)?;
            match challenge(model, bout, inputs, incumbent.insert(held), (&key, &config)) {
                Ok(winner @ Some(_)) => (best, misses, incumbent) = (config, 0, winner),
                Ok(None) | Err(Error::OtherWeights) => misses += 1,
                Err(error) => log::warn!("tuning dropped '{}' for '{}': {error}", spell(&config), title(&key)),
            }
            bout.state.planning.choices.insert(key.clone(), best.clone());
        }
        bout.record(&key, &best, !bout.is_over());
        log::info!("[tune] {}: {tried} tried: {}", title(&key), spell(&best));
    }
    Ok(())
}

/// The model with `config`, if that is faster than `incumbent` and gives the same results.
fn challenge(
    model: &Model,
    bout: &mut Bout<'_>,
    inputs: &[Input<'_>],
    incumbent: &Build,
    (key, config): (&Key, &Config),
) -> Result<Option<Build>> {
    let with_config = |bout: &Bout<'_>| {
        let mut planning = bout.state.planning.clone();
        planning.choices.insert(key.clone(), config.clone());
        model.build(&planning)
    };
    let mut challenger = with_config(bout)?;
    let untuned = Survey::of(model, bout, &challenger, inputs)?;
    let hope = untuned.tasks.iter().map(|task| task.cost).sum::<Duration>().mul_f64(MOST_GAIN);
    if hope > untuned.time.mul_f64(MARGIN) {
        if untuned.time.saturating_sub(hope) > Survey::of(model, bout, incumbent, inputs)?.time {
            return Ok(None);
        }
        kernels::tune(model, bout, &challenger, inputs, &untuned, BATCHES)?;
        challenger = with_config(bout)?;
    }
    // It has to win every round, going first and going second.
    for round in [0, 1, 0] {
        let mut order = [incumbent, &challenger];
        order.rotate_left(round);
        let mut surveys = [Survey::of(model, bout, order[0], inputs)?, Survey::of(model, bout, order[1], inputs)?];
        surveys.rotate_left(round);
        let [Survey { time: old, outputs: Some(expected), .. }, Survey { time: new, outputs: Some(actual), .. }] =
            surveys
        else {
            return Ok(None);
        };
        let mut outputs = incumbent.program.outputs.iter().zip(expected.0.iter().zip(&actual.0));
        if new > old.mul_f64(1.0 - MARGIN)
            || !outputs.all(|(port, (a, b))| a.0 == b.0 && agree(port.ty.dtype, &a.1, &b.1, SLACK))
        {
            return Ok(None);
        }
    }
    Ok(Some(challenger))
}
