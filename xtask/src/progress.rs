//! Progress lines, which start with `[build]`.

use std::fmt::Display;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use xshell::Cmd;

pub fn say(message: impl Display) {
    println!("[build] {message}");
}

/// Runs a step that prints for itself, and says how long it took.
pub fn timed<T>(what: &str, step: impl FnOnce() -> Result<T>) -> Result<T> {
    say(what);
    let start = Instant::now();
    let value = step().with_context(|| format!("{what} failed"))?;
    say(format_args!("{what}: done in {:.0} s", start.elapsed().as_secs_f64()));
    Ok(value)
}

/// Runs a command behind a spinner. Its output is shown only if it fails.
pub fn quietly(what: &str, command: Cmd<'_>) -> Result<()> {
    timed(what, || {
        let spinner = ProgressBar::new_spinner().with_style(ProgressStyle::with_template("{spinner} {elapsed}")?);
        spinner.enable_steady_tick(Duration::from_millis(120));
        let output = command.quiet().ignore_status().output();
        spinner.finish_and_clear();
        let output = output?;
        if !output.status.success() {
            let printed = [output.stdout, output.stderr].concat();
            bail!("{}\n{}", output.status, String::from_utf8_lossy(&printed).trim_end());
        }
        Ok(())
    })
}
