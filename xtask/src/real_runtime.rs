//! Puts tests on AMD's own HIP runtime, over the mock of its kernel driver.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hip_ep_locate::library_name;
use xshell::Shell;

use crate::build::ARCH_SETTING;
use crate::deps;
use crate::install::Installation;
use crate::layout::Dirs;

/// The mock's library. It is built with the product, whose compiled crates it shares, but never installed.
pub const MOCK: &str = "hip_ep_mock_kfd";
pub const IS_SUPPORTED: bool = cfg!(all(target_os = "linux", target_arch = "x86_64"));

/// The suites that `test --full` runs whole.
const LONG_SUITES: [&str; 2] = ["numeric", "service"];
/// What `test` runs: some of every suite, chosen for what it asks of the runtime.
const SAMPLE: &[&str] = &[
    "real_runtime",
    "conformance/test_onnx_nodes.py::test_node",
    "genai/test_host_tensors.py::test_a_step_copies_no_more_for_a_longer_cache",
    "genai/test_seeded_folder.py",
    "genai/test_decoders.py::test_last_logits_and_rewinding",
    "installing/test_targets.py::test_tensors_bound_on_either_gpu_reach_the_sessions",
    "numeric/test_block_quantized.py",
    "numeric/test_contraction.py",
    "numeric/test_control_flow.py",
    "numeric/test_data_dependent.py",
    "numeric/test_in_place.py",
    "provider/test_memory.py",
    "provider/test_runs.py",
    "service/test_concurrency.py::test_sessions_open_run_and_close_beside_each_other",
    "service/test_concurrency.py::test_threads_bind_their_own_device_tensors",
    "service/test_faults.py",
    "service/test_lifetime.py::test_exiting_with_live_sessions_and_tensors",
    "tools/test_onnx_runner.py::test_json_and_percentiles",
    "tools/test_onnx_runner.py::test_l_compares_with_the_cpu",
    "whole_models/test_minilm.py::test_matches_the_cpu",
];

/// The tests to run on it, as pytest names them.
pub fn tests(full: bool) -> Vec<String> {
    let whole: &[&str] = if full { &LONG_SUITES } else { &[] };
    let rest = SAMPLE.iter().filter(|test| !whole.iter().any(|suite| test.starts_with(suite)));
    whole.iter().chain(rest).map(|test| format!("hip-ep/tests/{test}")).collect()
}

fn folder(dirs: &Dirs) -> PathBuf {
    dirs.build().join("real-runtime")
}

fn mock(dirs: &Dirs) -> PathBuf {
    folder(dirs).join("mock").join(library_name(MOCK))
}

/// Keeps the mock that a build made, for the tests of that build's installation.
pub fn keep(library: &Path, dirs: &Dirs) -> Result<()> {
    let mut kept = Installation::open(folder(dirs).join("mock"));
    kept.add_file(library, mock(dirs))?;
    kept.finish()
}

/// The variables of a process in which `HIP_EP_DEVICE=hip` is the fetched runtime on simulated GPUs.
pub fn variables(sh: &Shell, dirs: &Dirs) -> Result<Vec<(&'static str, OsString)>> {
    ensure!(IS_SUPPORTED, "AMD's runtime can be tested without a GPU only on x86-64 Linux");
    let mock = mock(dirs);
    ensure!(mock.is_file(), "{} is missing; run `cargo xtask build`", mock.display());
    let fetched = deps::conda(sh, "rocm")?.join("lib").canonicalize()?;

    // The provider refuses the fetched runtime wherever it is linked from, so tests get a copy.
    let (rocm, loaded_first) = (folder(dirs).join("rocm"), folder(dirs).join("loaded-first"));
    let mut copy = Installation::open(rocm.clone());
    for entry in fs::read_dir(&fetched)? {
        let name = entry?.file_name();
        let (from, to) = (fetched.join(&name), rocm.join("lib").join(&name));
        match name.to_string_lossy() {
            name if name == "libamdhip64.so.6" => copy.add_file(&from.canonicalize()?, to)?,
            name if name.contains(".so") && !name.contains("amdhip64") => copy.add_link(&from, to)?,
            _ => {}
        }
    }
    copy.finish()?;
    // The runtime needs a newer C++ library than the one that ONNX Runtime would find.
    let mut first = Installation::open(loaded_first.clone());
    first.add_link(&fetched.join("libstdc++.so.6"), loaded_first.join("libstdc++.so.6"))?;
    first.finish()?;

    let before = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
    let ours = [mock.parent().context("the mock is in no folder")?.to_owned(), loaded_first];
    let search_path = env::join_paths(ours.into_iter().chain(before.iter().flat_map(env::split_paths)))?;
    // The mock is outside the installation, so it cannot see which architecture that was built for.
    let built_for = || sh.read_file(dirs.lib().join(ARCH_SETTING)).map(|arch| arch.trim().into());
    let arch = env::var_os("HIP_EP_SIM_ARCH").map_or_else(built_for, Ok)?;
    Ok(vec![
        ("HIP_EP_SIM_ARCH", arch),
        ("HIP_EP_TEST_RUNTIME", "rocm".into()),
        ("HIP_EP_DEVICE", "hip".into()),
        ("THEROCK_DIST", rocm.into()),
        // By name, because `LD_PRELOAD` can hold no path with a space.
        ("LD_PRELOAD", library_name(MOCK).into()),
        ("LD_LIBRARY_PATH", search_path),
        // The mock has no shared virtual memory, so the runtime must register what it pins.
        ("HSA_USE_SVM", "0".into()),
        // Each allocation gets pages of its own, so that a stray access faults.
        ("HSA_DISABLE_FRAGMENT_ALLOCATOR", "1".into()),
    ])
}
