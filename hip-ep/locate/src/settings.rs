//! The choices that `cargo xtask build` made for an installation, which it leaves as small files in `lib`.

use std::path::PathBuf;

use crate::installed_file;

fn setting(name: &str) -> Option<String> {
    let text = std::fs::read_to_string(installed_file(name)?).ok()?;
    Some(text.trim_start_matches('\u{feff}').trim().to_owned()).filter(|text| !text.is_empty())
}

/// The default architecture of `hip-compiler`.
pub fn default_arch() -> String {
    setting("hip-ep-arch").unwrap_or_else(|| "gfx1151".to_owned())
}

/// The ROCm that a build on Windows was given. A link, as elsewhere, would need a privilege there.
pub(crate) fn given_rocm() -> Option<PathBuf> {
    setting("hip-ep-therock").map(PathBuf::from)
}

/// Whether the build was `--mock`, so that a host application with no GPU is offered the simulator.
pub fn is_mock() -> bool {
    installed_file("hip-ep-mock").is_some()
}
