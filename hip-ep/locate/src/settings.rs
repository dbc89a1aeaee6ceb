//! The choices that `cargo xtask build` made for an installation, which it leaves as small files in `lib`.

use crate::installed_file;

/// The default architecture of `hip-compiler`.
pub fn default_arch() -> String {
    let text = installed_file("hip-ep-arch").and_then(|path| std::fs::read_to_string(path).ok()).unwrap_or_default();
    match text.trim_start_matches('\u{feff}').trim() {
        "" => "gfx1151".to_owned(),
        arch => arch.to_owned(),
    }
}

/// Whether the build was `--mock`, so that a host application with no GPU is offered the simulator.
pub fn is_mock() -> bool {
    installed_file("hip-ep-mock").is_some()
}
