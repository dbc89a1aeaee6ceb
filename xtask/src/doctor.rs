//! `cargo xtask doctor`: what was found on this machine, and how to mend what was not. It changes nothing.

use std::fmt::Display;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use hip_ep_locate::{self as locate, System, library_in};
use walkdir::WalkDir;
use xshell::{Shell, cmd};

use crate::layout::{Dirs, executable};
use crate::{arch, deps};

const TOOLS: [&str; 5] = ["hip-onnx-runner", "hip-compiler", "hip-inspect", "hip-test", "hip-mlir-opt"];
const BUILD: &str = "run `cargo xtask build`";

#[derive(Default)]
struct Report {
    text: String,
    problems: usize,
}

impl Report {
    fn line(&mut self, status: &str, what: &str, detail: impl Display) {
        self.text += &format!("{status:8}{what:16}{detail}\n");
    }

    fn found(&mut self, what: &str, detail: impl Display) {
        self.line("ok", what, detail);
    }

    /// Something that this machine can do without.
    fn absent(&mut self, what: &str, detail: impl Display) {
        self.line("-", what, detail);
    }

    fn problem(&mut self, what: &str, detail: impl Display, mend: &str) {
        self.problems += 1;
        self.line("PROBLEM", what, detail);
        self.line("", "", format_args!("To mend: {mend}"));
    }

    fn require(&mut self, what: &str, path: Option<PathBuf>, mend: &str) {
        match path {
            Some(path) => self.found(what, path.display()),
            None => self.problem(what, "not found", mend),
        }
    }
}

pub fn run(sh: &Shell, dirs: &Dirs) -> Result<()> {
    locate::use_install(&dirs.install());
    let report = &mut Report::default();
    report.require("Python", deps::system_python(sh).ok(), "install Python 3.11 or later, with pip and venv");
    amd(report);
    nvidia(sh, report);
    installation(report, dirs);
    cache(report);
    print!("{}", report.text);
    ensure!(report.problems == 0, "{} problem(s) found", report.problems);
    Ok(())
}

fn amd(report: &mut Report) {
    let gpus = arch::detect();

    match arch::choose(None, &gpus) {
        _ if cfg!(windows) => report.absent("AMD GPU", "listed by the HIP runtime when the provider loads"),
        _ if gpus.is_empty() => report.absent("AMD GPU", "none; without a GPU the tools use the simulator"),
        Ok(_) => report.found("AMD GPU", gpus.join(", ")),
        Err(_) => report.problem("AMD GPU", format!("{} is not supported", gpus.join(", ")), "use `--device sim`"),
    }
    if cfg!(unix) {
        let driver = Path::new("/dev/kfd");
        match File::options().read(true).write(true).open(driver) {
            Ok(_) => report.found("AMD driver", driver.display()),
            Err(_) if gpus.is_empty() => report.absent("AMD driver", "no /dev/kfd, which the amdgpu module provides"),
            Err(error) => report.problem(
                "AMD driver",
                format!("cannot open /dev/kfd: {error}"),
                "join the `render` group; give a container `--device /dev/kfd --device /dev/dri`",
            ),
        }
    }
    let rocm = Rocm { runtime: locate::hip_runtime(), compiler: locate::amd_compiler(), comgr: locate::comgr() };
    rocm.describe(report, System::THIS, !gpus.is_empty());
}

#[derive(Default)]
struct Rocm {
    runtime: Option<PathBuf>,
    compiler: Option<PathBuf>,
    comgr: Option<PathBuf>,
}

impl Rocm {
    fn describe(self, report: &mut Report, system: System, has_gpu: bool) {
        match self.runtime {
            Some(runtime) => report.found("ROCm", runtime.display()),
            None if has_gpu => report.problem("ROCm", "no HIP runtime to drive the GPU", system.get_rocm()),
            None => report.absent("ROCm", "none; only a real AMD GPU needs it"),
        }
        let mend = if system == System::Windows { system.get_rocm() } else { BUILD };
        report.require("Compiler", self.compiler, mend);
        report.require("comgr", self.comgr, mend);
    }
}

fn nvidia(sh: &Shell, report: &mut Report) {
    let query = cmd!(sh, "nvidia-smi --query-gpu=name,driver_version --format=csv,noheader");
    match query.quiet().ignore_stderr().read() {
        Ok(gpus) => {
            report.found("NVIDIA GPU", gpus.lines().collect::<Vec<_>>().join("; "));
            report.require("NVRTC", locate::nvrtc(), "install the CUDA toolkit or the nvidia-cuda-nvrtc wheel");
        }
        Err(_) => report.absent("NVIDIA GPU", "none"),
    }
}

fn installation(report: &mut Report, dirs: &Dirs) {
    for (what, stem) in [("ONNX Runtime", "onnxruntime"), ("Provider", "hipgpu"), ("Simulator", "hip_ep_sim")] {
        report.require(what, library_in(&dirs.lib(), stem), BUILD);
    }
    let missing: Vec<_> = TOOLS.into_iter().filter(|tool| !dirs.bin().join(executable(tool)).is_file()).collect();
    if missing.is_empty() {
        report.found("Tools", dirs.bin().display());
    } else {
        report.problem("Tools", format!("{} not found", missing.join(", ")), BUILD);
    }
}

fn cache(report: &mut Report) {
    let mend = "set HIP_EP_CACHE_DIR to a folder that you can write";
    let Some(folder) = locate::cache_dir() else {
        return report.problem("Kernel cache", "there is no home folder for it", mend);
    };
    let nearest = folder.ancestors().find_map(|path| path.metadata().ok());
    if nearest.is_some_and(|found| !found.is_dir() || found.permissions().readonly()) {
        return report.problem("Kernel cache", format!("{} cannot be written", folder.display()), mend);
    }
    let entries = WalkDir::new(&folder).into_iter().flatten().filter_map(|entry| entry.metadata().ok());
    let sizes: Vec<_> = entries.filter(|entry| entry.is_file()).map(|entry| entry.len()).collect();
    let size = indicatif::HumanBytes(sizes.iter().sum());
    report.found("Kernel cache", format_args!("{} ({} files, {size})", folder.display(), sizes.len()));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_is_told_how_to_get_rocm() {
        let mut report = Report::default();
        Rocm::default().describe(&mut report, System::Windows, false);
        assert_eq!(report.problems, 2);
        assert!(
            ["HIP SDK", "HIP_PATH", "THEROCK_DIST"].iter().all(|word| report.text.contains(word)),
            "{}",
            report.text
        );
    }
}
