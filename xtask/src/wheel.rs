//! Makes the wheel of an installation. `pyproject.toml` and `hip-ep/python` say what it holds.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::layout::Dirs;
use crate::{deps, progress};

/// Writes the wheel in `folder`, and gives its path.
pub fn make(sh: &Shell, dirs: &Dirs, folder: &Path) -> Result<PathBuf> {
    let (python, scratch) = (deps::python(sh, &["wheel.txt"])?, folder.join("wheel.partial"));
    sh.remove_path(&scratch)?;
    let build = cmd!(sh, "{python} -m hatchling build --target wheel --directory {scratch}");
    progress::quietly("Making the wheel", build.env("HIP_EP_WHEEL_FROM", dirs.install()))?;
    let made = sh.read_dir(&scratch)?.pop().context("hatchling made no wheel")?;
    let wheel = folder.join(made.strip_prefix(&scratch)?);
    fs::rename(&made, &wheel).with_context(|| format!("cannot write {}", wheel.display()))?;
    sh.remove_path(&scratch)?;
    Ok(wheel)
}
