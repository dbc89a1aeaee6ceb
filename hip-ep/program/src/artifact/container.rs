//! The bytes of an artifact or a sidecar: a header, then weights, code and manifest, any of which may be empty.
//!
//! | Offset | Field, little-endian |
//! |---|---|
//! | 0 | 8 bytes of magic |
//! | 8 | `u32` version, then `u32` zero |
//! | 16 | `u64` sizes of the three sections |
//! | 40 | `u64` XXH3 checksums of the three sections |

use std::io::{self, Seek, Write};
use std::ops::Range;

use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::{Error, Extent, Result};

/// The version of the format, which covers the manifest and the meaning of programs too.
pub const VERSION: u32 = 1;
pub const ARTIFACT: [u8; 8] = *b"\x89HIPEPA\n";
pub const SIDECAR: [u8; 8] = *b"\x89HIPEPW\n";
const HEADER_BYTES: usize = 64;
/// Items in a section start at multiples of this.
const ALIGNMENT: u64 = 64;

#[derive(Clone, Copy, Debug)]
pub enum Section {
    Weights,
    Code,
    Manifest,
}

#[derive(Clone, Copy, Debug)]
pub struct Header {
    sizes: [u64; 3],
    checksums: [u64; 3],
}

impl Header {
    /// Reads the header of a whole file, and checks the file's length.
    pub fn read(bytes: &[u8], magic: [u8; 8]) -> Result<Header> {
        let truncated = |expected| Error::Truncated { found: bytes.len() as u64, expected };
        if bytes.is_empty() || !bytes.starts_with(&magic[..bytes.len().min(8)]) {
            return Err(Error::Foreign(guess(bytes)));
        }
        let header = bytes.first_chunk::<HEADER_BYTES>().ok_or_else(|| truncated(HEADER_BYTES as u64))?;
        let word = |index: usize| u64::from_le_bytes(header.as_chunks().0[index]);
        if word(1) != u64::from(VERSION) {
            return Err(Error::Version(u32::try_from(word(1)).unwrap_or(u32::MAX)));
        }
        let header = Header { sizes: [2, 3, 4].map(word), checksums: [5, 6, 7].map(word) };
        match header.sizes.into_iter().fold(HEADER_BYTES as u64, u64::saturating_add) {
            expected if expected > bytes.len() as u64 => Err(truncated(expected)),
            expected if expected < bytes.len() as u64 => Err(Error::Damaged("there are bytes after its end".into())),
            _ => Ok(header),
        }
    }

    pub fn range(&self, section: Section) -> Range<usize> {
        let start = HEADER_BYTES + self.sizes[..section as usize].iter().sum::<u64>() as usize;
        start..start + self.sizes[section as usize] as usize
    }

    pub fn size_and_checksum(&self, section: Section) -> (u64, u64) {
        (self.sizes[section as usize], self.checksums[section as usize])
    }

    /// A section of the file that this header was read from, once its checksum has been checked.
    pub fn verified<'a>(&self, bytes: &'a [u8], section: Section) -> Result<&'a [u8]> {
        let contents = &bytes[self.range(section)];
        if xxh3_64(contents) != self.checksums[section as usize] {
            return Err(Error::Damaged(format!("the checksum of its {section:?} section is wrong").to_lowercase()));
        }
        Ok(contents)
    }
}

/// Says what a foreign file seems to be.
fn guess(bytes: &[u8]) -> &'static str {
    if bytes.is_empty() {
        ": the file is empty"
    } else if bytes.starts_with(&SIDECAR) {
        ": it holds only the weights of one"
    } else if bytes.starts_with(b"BC\xc0\xde") {
        ": it is LLVM bitcode, as ROCm hip-ep writes; compile the model again"
    } else if bytes.starts_with(b"\x7fELF") || bytes.starts_with(b"MZ") {
        ": it is a shared library, as ROCm hip-ep writes; compile the model again"
    } else if bytes.get(257..262) == Some(b"ustar") {
        ": it is a tar archive, as ROCm hip-ep writes; compile the model again"
    } else {
        ""
    }
}

/// Writes a container. Sections are written in their order.
pub struct Writer<W> {
    out: W,
    sizes: [u64; 3],
    hashers: [Xxh3Default; 3],
}

impl<W: Write + Seek> Writer<W> {
    pub fn new(mut out: W) -> io::Result<Self> {
        out.write_all(&[0; HEADER_BYTES])?;
        Ok(Writer { out, sizes: [0; 3], hashers: Default::default() })
    }

    pub fn append(&mut self, section: Section, bytes: &[u8]) -> io::Result<Extent> {
        let (size, hasher) = (&mut self.sizes[section as usize], &mut self.hashers[section as usize]);
        let offset = size.next_multiple_of(ALIGNMENT);
        for part in [&[0; ALIGNMENT as usize][..(offset - *size) as usize], bytes] {
            self.out.write_all(part)?;
            hasher.update(part);
        }
        *size = offset + bytes.len() as u64;
        Ok(Extent { offset, size: bytes.len() as u64 })
    }

    pub fn finish(mut self, magic: [u8; 8]) -> io::Result<Header> {
        let header = Header { sizes: self.sizes, checksums: self.hashers.map(|hasher| hasher.digest()) };
        let words = [u64::from_le_bytes(magic), VERSION.into()].into_iter().chain(header.sizes).chain(header.checksums);
        self.out.rewind()?;
        self.out.write_all(&words.flat_map(u64::to_le_bytes).collect::<Vec<_>>())?;
        self.out.flush()?;
        Ok(header)
    }
}
