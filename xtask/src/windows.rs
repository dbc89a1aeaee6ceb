//! `cargo xtask check-windows`: type-checks the workspace for Windows, from any system.

use std::path::Path;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::layout::Dirs;
use crate::{build, deps};

const TARGET: &str = "x86_64-pc-windows-msvc";

pub fn check(sh: &Shell, dirs: &Dirs) -> Result<()> {
    let mut check = build::cargo(sh, "check", dirs, None).args(["--workspace", "--target", TARGET]);
    let standard_library = cmd!(sh, "rustc --print target-libdir --target {TARGET}").read()?;
    if !Path::new(&standard_library).is_dir() {
        check = check.env("CARGO_ENCODED_RUSTFLAGS", format!("--sysroot={}", deps::conda(sh, "windows")?.display()));
    }
    Ok(check.run()?)
}
