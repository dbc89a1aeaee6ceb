//! Writes the installation, and keeps a list of its files.
//!
//! The folder may hold other things (`--install-dir ~/.local`), so only listed files are ever removed.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};

const LIST: &str = "hip-ep-files.txt";
const HEADER: &str = "# Files installed by cargo xtask build, version 1";

pub struct Installation {
    root: PathBuf,
    files: BTreeSet<PathBuf>,
}

impl Installation {
    pub fn open(root: PathBuf) -> Self {
        Self { root, files: BTreeSet::new() }
    }

    /// Installs a build product, as a hard link where the file system allows.
    pub fn add_file(&mut self, source: &Path, target: PathBuf) -> Result<()> {
        let source = source.canonicalize().with_context(|| format!("cannot read {}", source.display()))?;
        if target.canonicalize().is_ok_and(|target| target == source) {
            return Ok(());
        }
        self.add(target, |path| fs::hard_link(&source, path).or_else(|_| fs::copy(&source, path).map(drop)))
    }

    /// Installs a source file, as a copy, so that editing one leaves the other alone.
    pub fn add_copy(&mut self, source: &Path, target: PathBuf) -> Result<()> {
        self.add(target, |path| fs::copy(source, path).map(drop))
    }

    pub fn add_text(&mut self, text: &str, target: PathBuf) -> Result<()> {
        self.add(target, |path| fs::write(path, text))
    }

    pub fn add_link(&mut self, folder: &Path, target: PathBuf) -> Result<()> {
        #[cfg(unix)]
        use std::os::unix::fs::symlink;
        #[cfg(windows)]
        use std::os::windows::fs::symlink_dir as symlink;
        self.add(target, |path| symlink(folder, path))
    }

    /// The old file is unlinked, not overwritten, since a running process may have it mapped.
    fn add(&mut self, target: PathBuf, create: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        let write = || {
            fs::create_dir_all(target.parent().expect("an installed file is in a folder"))?;
            unlink(&target)?;
            create(&target)
        };
        write().with_context(|| format!("cannot install {}", target.display()))?;
        self.files.insert(target.strip_prefix(&self.root)?.to_owned());
        Ok(())
    }

    /// Removes what an earlier build installed and this one did not, and writes the list.
    pub fn finish(self) -> Result<()> {
        for stale in listed(&self.root).difference(&self.files) {
            unlink(&self.root.join(stale)).with_context(|| format!("cannot remove {}", stale.display()))?;
        }
        let lines: String = self.files.iter().map(|file| format!("{}\n", file.display())).collect();
        Ok(fs::write(self.root.join(LIST), format!("{HEADER}\n{lines}"))?)
    }
}

/// Removes an installation's files, and the folders that this leaves empty.
pub fn remove(root: &Path) -> Result<()> {
    for file in listed(root).into_iter().chain([LIST.into()]) {
        let path = root.join(file);
        unlink(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        for folder in path.ancestors().skip(1).take_while(|folder| folder.starts_with(root)) {
            if fs::remove_dir(folder).is_err() {
                break;
            }
        }
    }
    Ok(())
}

/// The files of an installation, relative to it.
pub fn listed(root: &Path) -> BTreeSet<PathBuf> {
    let list = fs::read_to_string(root.join(LIST)).unwrap_or_default();
    let files = list.lines().skip(1).filter(|line| !line.is_empty()).map(PathBuf::from);
    files.filter(|file| file.components().all(|part| matches!(part, Component::Normal(_)))).collect()
}

fn unlink(path: &Path) -> io::Result<()> {
    // Windows removes a link to a folder as a folder.
    let removed = if cfg!(windows) && path.is_dir() { fs::remove_dir(path) } else { fs::remove_file(path) };
    removed.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_files_are_removed() {
        let scratch = xshell::Shell::new().unwrap().create_temp_dir().unwrap();
        let root = scratch.path().join("prefix");
        let install = |files: &[&str]| {
            let mut installation = Installation::open(root.clone());
            files.iter().for_each(|file| installation.add_text("ours", root.join(file)).unwrap());
            installation.finish().unwrap();
        };
        install(&["bin/tool", "lib/mock"]);
        fs::write(root.join("bin/theirs"), "theirs").unwrap();
        install(&["bin/tool"]);
        assert!(root.join("bin/tool").exists() && !root.join("lib/mock").exists());
        remove(&root).unwrap();
        assert!(!root.join("bin/tool").exists() && !root.join(LIST).exists());
        assert_eq!(fs::read_to_string(root.join("bin/theirs")).unwrap(), "theirs");
    }
}
