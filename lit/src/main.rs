//! The LIT runner, and the `FileCheck` and `not` that its tests call. Start it with `cargo xtask lit`.

mod diff;
mod filecheck;
mod suite;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Run tests
    Lit(litcheck_lit::Options),
    /// Check standard input against the CHECK lines of a file
    Filecheck {
        checks: PathBuf,
        /// Read this file in place of standard input
        #[arg(long)]
        input_file: Option<PathBuf>,
        #[command(flatten)]
        options: litcheck_filecheck::Options,
    },
    /// Succeed if a command reports failure; a crash is no such report
    Not {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Lit(options) => suite::run(options),
        Command::Filecheck { checks, input_file, options } => filecheck::run(&checks, input_file.as_deref(), options),
        Command::Not { command } => not(&command),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("{message}");
            ExitCode::FAILURE
        }
    }
}

fn not(command: &[OsString]) -> Result<(), String> {
    let program = command[0].display();
    let status = std::process::Command::new(&command[0]).args(&command[1..]).status();
    match status.map_err(|error| format!("cannot start {program}: {error}"))? {
        status if status.code() == Some(1) => Ok(()),
        status => Err(format!("{program} should have exited with 1, but ended with {status}")),
    }
}
