//! Conventions of every tool: help exits with 0, any error with 1, and a machine with no GPU gets the simulator.

use std::ffi::OsString;
use std::process::{self, ExitCode};

use anyhow::Result;
use hip_ep_device::{Choice, Device, Kind, discover};

use crate::onnxruntime::choose_device;

/// Parses the command line, or ends the process.
pub fn parse<T: clap::Parser>(arguments: impl IntoIterator<Item = OsString>) -> T {
    T::try_parse_from(arguments).unwrap_or_else(|error| {
        let printed = error.print();
        process::exit(i32::from(error.use_stderr() || printed.is_err()))
    })
}

/// Prints an error after `prefix`, with its causes on the same line.
pub fn finish(prefix: &str, result: Result<()>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{prefix}{error:#}");
            ExitCode::FAILURE
        }
    }
}

/// The `--device` flag.
#[derive(clap::Args, Clone, Default)]
pub struct DeviceArg {
    /// Where to run; auto takes a GPU if there is one, else the simulator [default: $HIP_EP_DEVICE, else auto]
    #[arg(long, value_parser = ["auto", "hip", "cuda", "sim"])]
    device: Option<String>,
}

impl DeviceArg {
    /// Opens the first device of the chosen kind, saying so on stderr if it turned to the simulator unasked.
    /// The provider will offer the same kind. Call this before anything that starts a thread.
    pub fn open(&self) -> Result<Device> {
        self.device.as_deref().into_iter().for_each(choose_device);
        let mut devices = discover(Choice::from_env()?)?;
        if devices.is_empty() {
            choose_device("sim");
            devices = discover(Choice::Only(Kind::Sim))?;
            let arch = &devices[0].info().arch;
            eprintln!("No GPU found: running on the {arch} simulator, whose times are not a GPU's.");
        }
        Ok(devices.swap_remove(0))
    }
}
