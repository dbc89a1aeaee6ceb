//! Code objects on disk, one file each, shared by all of a user's processes.
//!
//! An entry is the SHA-256 of its key and code, then the code. It is written under a temporary name and renamed. Any
//! failure here is a miss: a damaged entry or an unusable disk costs a recompile and nothing else.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use sha2::{Digest, Sha256};

/// The folder's name carries the version of the format.
const FOLDER: &str = "kernels-v1";

/// Identifies everything that a code object depends on.
#[derive(PartialEq, Eq, Hash)]
pub struct Key([u8; 32]);

impl Key {
    pub fn new(parts: &[&str]) -> Key {
        let mut hash = Sha256::new();
        for part in parts {
            hash.update((part.len() as u64).to_le_bytes());
            hash.update(part);
        }
        Key(hash.finalize().into())
    }

    fn file_name(&self) -> String {
        self.0.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    fn checksum(&self, code: &[u8]) -> [u8; 32] {
        Sha256::new().chain_update(self.0).chain_update(code).finalize().into()
    }
}

pub struct Cache {
    dir: Option<PathBuf>,
    limit_bytes: u64,
}

impl Cache {
    pub fn open(root: Option<&Path>, limit_bytes: u64) -> Cache {
        let dir = root.map(|root| root.join(FOLDER)).filter(|dir| make_private(dir).is_ok());
        Cache { dir, limit_bytes }
    }

    pub fn get(&self, key: &Key) -> Option<Vec<u8>> {
        let path = self.dir.as_ref()?.join(key.file_name());
        let entry = fs::read(&path).ok()?;
        let (checksum, code) = entry.split_first_chunk()?;
        // The time of last use decides what is evicted.
        File::options().write(true).open(&path).and_then(|file| file.set_modified(SystemTime::now())).ok();
        (*checksum == key.checksum(code)).then(|| code.to_vec())
    }

    pub fn put(&self, key: &Key, code: &[u8]) {
        static WRITES: AtomicU64 = AtomicU64::new(0);
        let Some(dir) = &self.dir else { return };
        let (name, serial) = (key.file_name(), WRITES.fetch_add(1, Ordering::Relaxed));
        let temporary = dir.join(format!("{name}.{}.{serial}.tmp", std::process::id()));
        let entry = [&key.checksum(code), code].concat();
        if fs::write(&temporary, entry).and_then(|()| fs::rename(&temporary, dir.join(name))).is_err() {
            fs::remove_file(temporary).ok();
        }
    }

    /// Removes the files that were used longest ago, abandoned temporaries among them, until the rest fit the limit.
    pub fn enforce_limit(&self) {
        let entries = self.dir.iter().flat_map(fs::read_dir).flatten().flatten();
        let describe = |entry: fs::DirEntry| {
            let metadata = entry.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), entry.path()))
        };
        let mut files: Vec<_> = entries.filter_map(describe).collect();
        files.sort();
        let mut kept = 0;
        for (_, size, path) in files.into_iter().rev() {
            kept += size;
            if kept > self.limit_bytes {
                fs::remove_file(path).ok();
            }
        }
    }
}

/// Creates `dir` for this user alone. The entries are code, so a folder that someone else can write is not used.
#[cfg(unix)]
fn make_private(dir: &Path) -> io::Result<()> {
    use std::os::unix::fs::{DirBuilderExt, MetadataExt};

    fs::DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let metadata = fs::metadata(dir)?;
    // SAFETY: `geteuid` has no preconditions.
    let user = unsafe { libc::geteuid() };
    if [user, 0].contains(&metadata.uid()) && metadata.mode() & 0o022 == 0 {
        return Ok(());
    }
    crate::driver::warn(format_args!("not using the kernel cache {}: other users can write to it", dir.display()));
    Err(io::ErrorKind::PermissionDenied.into())
}

/// The folder inherits the access list of the user's profile.
#[cfg(not(unix))]
fn make_private(dir: &Path) -> io::Result<()> {
    fs::create_dir_all(dir)
}
