//! Finds our installation, the libraries we load and the machine's AMD GPUs. Nothing here loads a library.
//!
//! Searches start from the file that holds the running code, so an installation can be moved. A binary in a Cargo
//! build directory also looks in its checkout: in `install/` and `.deps/`.

mod gpu;
mod module;
mod settings;

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use gpu::{AmdGpu, amd_gpus};
pub use module::module_path;
pub use settings::{default_arch, is_mock};

static CHOSEN_INSTALL: OnceLock<PathBuf> = OnceLock::new();

/// Makes every later search see what the installation at `root` would see. For the build driver; the first call wins.
pub fn use_install(root: &Path) {
    CHOSEN_INSTALL.get_or_init(|| root.to_owned());
}

/// The checkout that a binary in a Cargo build directory belongs to. `None` for an installed binary.
pub fn checkout() -> Option<PathBuf> {
    if CHOSEN_INSTALL.get().is_some() {
        return None;
    }
    let build_dir = module_path()?.ancestors().skip(1).take(5).find(|dir| dir.join("CACHEDIR.TAG").is_file())?;
    let package = env_path("CARGO_MANIFEST_DIR");
    let mut candidates = build_dir.parent().into_iter().chain(package.iter().flat_map(|dir| dir.ancestors()));
    candidates.find(|dir| dir.join("hip-ep").is_dir() && dir.join("Cargo.toml").is_file()).map(Path::to_owned)
}

/// The folders that hold our own libraries and tools, nearest first.
pub fn install_dirs() -> Vec<PathBuf> {
    if let Some(root) = CHOSEN_INSTALL.get() {
        return vec![root.join("lib"), root.join("bin")];
    }
    let Some(own) = module_path().and_then(Path::parent) else { return Vec::new() };
    let mut dirs = vec![own.to_owned()];
    if let Some(parent) = own.parent() {
        dirs.extend([parent.join("lib"), parent.join("bin")]);
    }
    if let Some(checkout) = checkout() {
        // Test binaries sit in `deps`, one level below what Cargo builds.
        dirs.extend(own.parent().filter(|_| own.ends_with("deps")).map(Path::to_owned));
        dirs.extend([checkout.join("install").join("lib"), checkout.join("install").join("bin")]);
    }
    dirs
}

/// The platform's file name for a shared library: `libhipgpu.so` or `hipgpu.dll` for `hipgpu`.
pub fn library_name(stem: &str) -> String {
    format!("{}{stem}{}", env::consts::DLL_PREFIX, env::consts::DLL_SUFFIX)
}

/// One of our executables, such as `hip-compiler`.
pub fn tool(name: &str) -> Option<PathBuf> {
    installed_file(&format!("{name}{}", env::consts::EXE_SUFFIX))
}

/// The execution provider library.
pub fn provider() -> Option<PathBuf> {
    installed_file(&library_name("hipgpu"))
}

/// The GPU simulator, which stands in for `libamdhip64`.
pub fn simulator() -> Option<PathBuf> {
    installed_file(&library_name("hip_ep_sim"))
}

/// The ONNX Runtime that the tools load.
pub fn onnxruntime() -> Option<PathBuf> {
    let wheels = site_packages().into_iter().map(|dir| dir.join("onnxruntime").join("capi"));
    install_dirs().into_iter().chain(wheels).find_map(|dir| library_in(&dir, "onnxruntime"))
}

/// AMD's run-time compiler: the user's, else the one the build fetched.
pub fn hiprtc() -> Option<PathBuf> {
    rocm_library(user_rocm_roots().into_iter().chain(fetched_rocm_roots()), "hiprtc")
}

/// AMD's code object manager: the one beside [`hiprtc`] when there is one.
pub fn comgr() -> Option<PathBuf> {
    let beside = hiprtc().and_then(|hiprtc| library_in(hiprtc.parent()?, "amd_comgr"));
    beside.or_else(|| rocm_library(user_rocm_roots().into_iter().chain(fetched_rocm_roots()), "amd_comgr"))
}

/// The HIP runtime that may drive a real GPU: one the user installed, never the fetched one.
pub fn hip_runtime() -> Option<PathBuf> {
    let fetched = fetched_hip_runtime().and_then(|path| path.canonicalize().ok());
    let installed = user_rocm_roots().into_iter().filter_map(|root| rocm_library([root], "amdhip64"));
    // On Windows the display driver brings the runtime.
    let display_driver = env_path("SystemRoot").and_then(|root| library_in(&root.join("System32"), "amdhip64"));
    installed.chain(display_driver).find(|path| path.canonicalize().ok() != fetched)
}

/// The HIP runtime that came with the fetched hiprtc. It predates our GPUs, and serves only to check our use of the ABI.
pub fn fetched_hip_runtime() -> Option<PathBuf> {
    rocm_library(fetched_rocm_roots(), "amdhip64")
}

/// Where a ROCm of the user's is looked for, in order.
pub fn user_rocm_roots() -> Vec<PathBuf> {
    let mut roots: Vec<_> = ["THEROCK_DIST", "HIP_PATH", "ROCM_PATH"].into_iter().filter_map(env_path).collect();
    roots.extend(install_dirs().into_iter().map(|dir| dir.join("therock")));
    roots.extend(site_packages().into_iter().map(|dir| dir.join("_rocm_sdk_core")));
    if cfg!(unix) {
        roots.extend(["/opt/rocm", "/usr"].map(PathBuf::from));
    }
    roots
}

/// NVIDIA's run-time compiler, from a CUDA toolkit or the `nvidia-cuda-nvrtc` wheel.
pub fn nvrtc() -> Option<PathBuf> {
    let mut roots: Vec<_> = ["CUDA_PATH", "CUDA_HOME"].into_iter().filter_map(env_path).collect();
    if cfg!(unix) {
        roots.push("/usr/local/cuda".into());
    }
    let python = python_prefixes().into_iter().flat_map(|prefix| site_packages_under(&prefix));
    for dir in site_packages().into_iter().chain(python) {
        roots.extend(["cu13", "cuda_nvrtc"].map(|wheel| dir.join("nvidia").join(wheel)));
    }
    let search_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let dirs = roots.iter().flat_map(|root| library_dirs(root));
    let dirs = dirs.chain(env::split_paths(&search_path).filter(|dir| dir.is_absolute()));
    dirs.chain(library_dirs(Path::new("/usr"))).find_map(|dir| library_in(&dir, "nvrtc"))
}

/// The folder for compiled kernels: `HIP_EP_CACHE_DIR`, else one in the user's cache. `None` for a user without a home.
pub fn cache_dir() -> Option<PathBuf> {
    let user_cache = || match cfg!(windows) {
        true => env_path("LOCALAPPDATA"),
        false => env_path("XDG_CACHE_HOME").or_else(|| Some(env_path("HOME")?.join(".cache"))),
    };
    env_path("HIP_EP_CACHE_DIR").or_else(|| Some(user_cache().filter(|dir| dir.is_absolute())?.join("hip-ep")))
}

fn env_path(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn installed_file(name: &str) -> Option<PathBuf> {
    install_dirs().into_iter().map(|dir| dir.join(name)).find(|path| path.is_file())
}

fn fetched_rocm_roots() -> Vec<PathBuf> {
    let installed = install_dirs().into_iter().map(|dir| dir.join("rocm"));
    installed.chain(checkout().map(|dir| dir.join(".deps").join("rocm"))).collect()
}

fn rocm_library(roots: impl IntoIterator<Item = PathBuf>, stem: &str) -> Option<PathBuf> {
    roots.into_iter().flat_map(|root| library_dirs(&root)).find_map(|dir| library_in(&dir, stem))
}

fn library_dirs(root: &Path) -> Vec<PathBuf> {
    let names: &[&str] =
        if cfg!(windows) { &["bin", "bin/x64", "bin/x86_64"] } else { &["lib", "lib64", "lib/x86_64-linux-gnu"] };
    names.iter().map(|name| root.join(name)).collect()
}

/// The Python package folders that belong to us: the one we are installed in, and the checkout's environment.
fn site_packages() -> Vec<PathBuf> {
    let around = module_path().into_iter().flat_map(Path::ancestors);
    let around = around.filter(|dir| dir.ends_with("site-packages") || dir.ends_with("dist-packages"));
    let venv = checkout().into_iter().flat_map(|dir| site_packages_under(&dir.join(".deps").join("venv")));
    around.map(Path::to_owned).chain(venv).collect()
}

/// The prefixes of the Python that may be hosting us.
fn python_prefixes() -> Vec<PathBuf> {
    let mut prefixes: Vec<_> = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env_path).collect();
    // An environment's interpreter is a link, so the name it was started by matters too.
    let started_as = env::args_os().next().map(PathBuf::from).filter(|path| path.is_absolute());
    let search_path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&search_path).map(|dir| dir.join("python3"));
    let on_path = on_path.filter(|path| path.is_absolute() && path.is_file());
    let programs = started_as.into_iter().chain(env::current_exe().ok()).chain(on_path);
    prefixes.extend(programs.filter_map(|path| Some(path.parent()?.parent()?.to_owned())));
    if cfg!(unix) {
        prefixes.push("/usr/local".into());
    }
    prefixes
}

fn site_packages_under(prefix: &Path) -> Vec<PathBuf> {
    let versions = entries(&prefix.join("lib")).filter(|(name, _)| name.starts_with("python3"));
    let unix = versions.flat_map(|(_, dir)| [dir.join("site-packages"), dir.join("dist-packages")]);
    unix.chain([prefix.join("Lib").join("site-packages")]).filter(|dir| dir.is_dir()).collect()
}

fn entries(dir: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
}

/// The library `stem` in `dir`: under its plain name, else the highest version.
pub fn library_in(dir: &Path, stem: &str) -> Option<PathBuf> {
    let plain = dir.join(library_name(stem));
    // Windows keeps the plain name for HIP 5, beside the versioned names of its successors.
    if !cfg!(windows) && plain.is_file() {
        return Some(plain);
    }
    let versions = entries(dir).filter_map(|(name, path)| Some((version_of(&name, stem, cfg!(windows))?, path)));
    versions.filter(|(_, path)| path.is_file()).max().map(|(_, path)| path)
}

/// The version in a file name such as `libhiprtc.so.6.3`, `amdhip64_7.dll` or `hiprtc0700.dll`.
fn version_of(name: &str, stem: &str, windows: bool) -> Option<Vec<u64>> {
    let version = if windows {
        name.strip_prefix(stem)?.strip_suffix(".dll")?
    } else {
        name.strip_prefix("lib")?.strip_prefix(stem)?.strip_prefix(".so")?.split('-').next()?
    };
    version.split(['.', '_']).filter(|part| !part.is_empty()).map(|part| part.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versioned_names() {
        assert_eq!(version_of("libhiprtc.so.6.3.42134-9a63ab0", "hiprtc", false), Some(vec![6, 3, 42134]));
        assert_eq!(version_of("libhiprtc-builtins.so.6", "hiprtc", false), None);
        assert_eq!(version_of("libonnxruntime_providers_shared.so", "onnxruntime", false), None);
        assert_eq!(version_of("amdhip64_7.dll", "amdhip64", true), Some(vec![7]));
        assert_eq!(version_of("amdhip64.dll", "amdhip64", true), Some(vec![]));
        assert_eq!(version_of("hiprtc0700.dll", "hiprtc", true), Some(vec![700]));
        assert_eq!(version_of("hiprtc-builtins0700.dll", "hiprtc", true), None);
    }

    #[test]
    fn a_test_binary_finds_its_checkout() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
        assert_eq!(checkout().unwrap().canonicalize().unwrap(), root.canonicalize().unwrap());
        assert_eq!(hiprtc().unwrap().parent(), comgr().unwrap().parent());
    }
}
