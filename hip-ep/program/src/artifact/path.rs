//! Paths that one file gives to another.

use std::io;
use std::path::{Component, Path, PathBuf};

/// The file that `owner` calls `name`, which must lie in `owner`'s folder or below it, even after links are followed.
///
/// Where `owner` is itself a link, as in Hugging Face's cache, the folder that it leads to will do as well.
pub fn file_beside(owner: &Path, name: &Path) -> io::Result<PathBuf> {
    let outside = || io::Error::new(io::ErrorKind::InvalidInput, "it is not within the model's folder");
    if !name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside());
    }
    let folder = std::path::absolute(owner)?.parent().ok_or_else(outside)?.canonicalize()?;
    let file = folder.join(name).canonicalize()?;
    let beside_target = || owner.canonicalize().is_ok_and(|real| real.parent().is_some_and(|at| file.starts_with(at)));
    if file.starts_with(&folder) || beside_target() { Ok(file) } else { Err(outside()) }
}
