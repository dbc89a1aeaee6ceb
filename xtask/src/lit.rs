//! `cargo xtask lit`: builds the runner in `lit/` and starts it on the installed tools.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::build;
use crate::layout::{Dirs, root};

pub const PACKAGE: &str = "hip-ep-lit";

#[derive(clap::Args)]
pub struct Args {
    /// Test files or folders [default: lit/tests]
    paths: Vec<PathBuf>,
    /// Run only the tests whose name matches this regular expression
    #[arg(long, value_name = "REGEX")]
    filter: Option<String>,
    /// Leave out the tests whose name matches this regular expression
    #[arg(long, alias = "filter_out", value_name = "REGEX")]
    filter_out: Option<String>,
    /// Tests to run at once [default: one per processor]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    jobs: Option<u16>,
    /// Name the tests that pass too
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    dirs: Dirs,
}

pub fn run_all(sh: &Shell, dirs: &Dirs, jobs: Option<u16>) -> Result<()> {
    run(sh, &Args { paths: Vec::new(), filter: None, filter_out: None, jobs, verbose: false, dirs: dirs.clone() })
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    args.dirs.require_installation()?;
    let products = build::compile(build::cargo(sh, "build", &args.dirs, args.jobs).args(["--package", PACKAGE]))?;
    let runner = products.programs.first().context("Cargo built no LIT runner")?;

    let mut paths = args.paths.iter().map(std::path::absolute).collect::<Result<Vec<_>, _>>()?;
    if paths.is_empty() {
        paths.push(root().join("lit").join("tests"));
    }
    let flags = [
        args.filter.as_ref().map(|filter| format!("--filter={filter}")),
        args.filter_out.as_ref().map(|filter| format!("--filter-out={filter}")),
        args.jobs.map(|jobs| format!("--workers={jobs}")),
        args.verbose.then(|| "--verbose".to_owned()),
    ];
    let (flags, bin) = (flags.into_iter().flatten(), args.dirs.bin());
    let status = std::process::Command::from(cmd!(sh, "{runner} lit --path {bin} {flags...} {paths...}")).status()?;
    ensure!(status.success(), "not every LIT test passed");
    Ok(())
}
