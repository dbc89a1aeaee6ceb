//! Zip files and their checksums, in the format of `sha256sum`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

pub const CHECKSUMS: &str = "SHA256SUMS";

/// Files by their names in a package, which have forward slashes.
pub type Contents = BTreeMap<String, PathBuf>;

pub fn checksums(contents: &Contents) -> Result<String> {
    let line = |(name, path): (&String, &PathBuf)| {
        let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(format!("{:x}  {name}\n", Sha256::digest(bytes)))
    };
    contents.iter().map(line).collect()
}

/// Writes the files and their checksums. Equal contents give equal bytes, and the zip appears whole or not at all.
pub fn write_zip(path: &Path, contents: &Contents) -> Result<()> {
    let (sums, partial) = (checksums(contents)?, path.with_extension("partial"));
    let write = || -> Result<()> {
        let mut zip = ZipWriter::new(File::create(&partial)?);
        zip.start_file(CHECKSUMS, options(CHECKSUMS))?;
        zip.write_all(sums.as_bytes())?;
        for (name, source) in contents {
            zip.start_file(name, options(name))?;
            io::copy(&mut File::open(source)?, &mut zip)?;
        }
        zip.finish()?;
        Ok(fs::rename(&partial, path)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

fn options(name: &str) -> SimpleFileOptions {
    let runs = name.starts_with("bin/") || name.ends_with(".py");
    let method = if name.ends_with(".whl") { CompressionMethod::Stored } else { CompressionMethod::Deflated };
    SimpleFileOptions::default().compression_method(method).unix_permissions(if runs { 0o755 } else { 0o644 })
}
