//! `cargo xtask package`: the wheel, the test package and the Python package.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hip_ep_locate::{self as locate, System};
use xshell::Shell;

use crate::archive::{self, CHECKSUMS, Contents};
use crate::layout::root;
use crate::progress::{say, timed};
use crate::{build, deps, install, wheel};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: build::Options,
    /// Package what is installed already
    #[arg(long, alias = "skip_build")]
    skip_build: bool,
    /// Where the packages go, relative to the checkout
    #[arg(long, value_name = "DIR", default_value = "dist")]
    out_dir: PathBuf,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    let (dirs, out) = (&args.options.dirs, root().join(&args.out_dir));
    if !args.skip_build {
        build::build(sh, &args.options)?;
    }
    dirs.require_installation()?;
    locate::use_install(&dirs.install());
    let rocm = locate::named_rocm_roots().into_iter().find(|root| build::has_compiler(root));
    let mut test = test_package(System::THIS, &dirs.install(), rocm.as_deref())?;
    test.extend(deps::bundled_wheels(sh)?.into_iter().map(|wheel| entry("wheels/", wheel)));

    let wheel = wheel::make(sh, dirs, &out)?;
    let python = [entry("wheels/", wheel.clone()), entry("", root().join("hip-ep/python/scripts/run_onnx.py"))].into();

    let mut made = Contents::from([entry("", wheel)]);
    let label = format!("{}-{}-v{}", std::env::consts::OS, locate::default_arch(), env!("CARGO_PKG_VERSION"));
    for (kind, mut contents) in [("gpu-test-package", test), ("hip-python-package", python)] {
        contents.extend(["LICENSE", "docs/installing.md"].map(|file| entry("", root().join(file))));
        let (name, path) = entry("", out.join(format!("{kind}-{label}.zip")));
        timed(&format!("Writing {name}"), || archive::write_zip(&path, &contents))?;
        made.insert(name, path);
    }
    sh.write_file(out.join(CHECKSUMS), archive::checksums(&made)?)?;
    say(format_args!("The packages are in {}", out.display()));
    Ok(())
}

fn entry(folder: &str, file: PathBuf) -> (String, PathBuf) {
    (format!("{folder}{}", file.file_name().unwrap_or_default().display()), file)
}

/// The installation, less what points outside it. Windows gets ROCm's libraries; Linux expects them on the host.
fn test_package(system: System, installation: &Path, rocm: Option<&Path>) -> Result<Contents> {
    let mut contents = Contents::new();
    for file in install::listed(installation) {
        let path = installation.join(&file);
        let found = fs::symlink_metadata(&path).with_context(|| format!("cannot read {}", path.display()))?;
        if found.is_file() && !file.ends_with(build::ROCM_SETTING) {
            contents.insert(file.to_string_lossy().replace('\\', "/"), path);
        }
    }
    ensure!(!contents.is_empty(), "{} was not made by `cargo xtask build`", installation.display());
    if system == System::Windows {
        let config = contents.remove("etc/morphizen_config.json");
        contents.extend(config.map(|file| entry("", file)));
        let rocm = rocm.with_context(|| format!("the package carries ROCm's libraries: {}", system.get_rocm()))?;
        let stems = ["amdhip64", "amd_comgr", "hiprtc", "hiprtc-builtins", "rocm_kpack"];
        let libraries = stems.into_iter().filter_map(|stem| system.library_under(rocm, stem));
        contents.extend(libraries.map(|library| entry("bin/", library)));
    }
    Ok(contents)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::install::Installation;

    #[test]
    fn the_layout_on_windows() {
        let sh = Shell::new().unwrap();
        let scratch = sh.create_temp_dir().unwrap();
        let (root, rocm) = (scratch.path().join("install"), scratch.path().join("TheRock 测试"));
        let mut installation = Installation::open(root.clone());
        for file in ["bin/hip-test.exe", "bin/hipgpu.dll", "bin/hip-ep-therock", "etc/morphizen_config.json"] {
            installation.add_text("", root.join(file)).unwrap();
        }
        installation.finish().unwrap();
        for name in ["amdhip64_7", "amd_comgr0711", "hiprtc0711", "hiprtc-builtins0711", "rocblas"] {
            sh.write_file(rocm.join(format!("bin/{name}.dll")), "").unwrap();
        }
        let names: Vec<_> = test_package(System::Windows, &root, Some(&rocm)).unwrap().into_keys().collect();
        assert_eq!(
            names.join(" "),
            "bin/amd_comgr0711.dll bin/amdhip64_7.dll bin/hip-test.exe bin/hipgpu.dll bin/hiprtc-builtins0711.dll \
             bin/hiprtc0711.dll morphizen_config.json"
        );
        assert!(test_package(System::Windows, &root, None).unwrap_err().to_string().contains("THEROCK_DIST"));
    }
}
