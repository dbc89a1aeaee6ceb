//! The contents of constants. Weights are referenced, and read only when someone asks.

use std::borrow::Cow;
use std::fmt;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;

use half::{bf16, f16};

use crate::DType;

/// Shared bytes, owned by anything: a vector, a file mapping, a host's tensor.
#[derive(Clone)]
pub struct Blob(Arc<dyn AsRef<[u8]> + Send + Sync>);

impl Blob {
    pub fn new(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self(Arc::new(owner))
    }
}

impl Deref for Blob {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

impl PartialEq for Blob {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || **self == **other
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Blob({} bytes)", self.len())
    }
}

/// A constant's elements: row-major and little-endian.
#[derive(Clone, Debug, PartialEq)]
pub enum Data {
    Bytes(Blob),
    /// One element that fills the tensor.
    Splat(Vec<u8>),
    File {
        path: PathBuf,
        offset: u64,
        length: u64,
    },
    /// Of weights that are already on the device, what [`Data::sample`] gives.
    Withheld {
        length: u64,
        sample: Vec<u8>,
    },
}

impl Data {
    pub fn from_vec(bytes: Vec<u8>) -> Self {
        Self::Bytes(Blob::new(bytes))
    }

    /// Encodes `values` as elements of `dtype`.
    pub fn from_scalars(dtype: DType, values: impl IntoIterator<Item = Scalar>) -> Self {
        let mut bytes: Vec<u8> = values.into_iter().flat_map(|value| value.encode(dtype)).collect();
        if dtype.bits() == 4 {
            bytes = bytes.chunks(2).map(|pair| pair[0] | pair.get(1).map_or(0, |high| high << 4)).collect();
        }
        Self::from_vec(bytes)
    }

    /// Whether it has each of its elements, wherever they are.
    pub fn is_dense(&self) -> bool {
        !matches!(self, Self::Splat(_))
    }

    /// The stored bytes, which for a splat are one element.
    pub fn read(&self) -> io::Result<Cow<'_, [u8]>> {
        match self {
            Self::Bytes(blob) => Ok(Cow::Borrowed(blob)),
            Self::Splat(element) => Ok(Cow::Borrowed(element)),
            Self::File { path, offset, length } => {
                let named = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
                let mut file = File::open(path).map_err(named)?;
                file.seek(SeekFrom::Start(*offset)).map_err(named)?;
                let mut bytes = Vec::new();
                if file.take(*length).read_to_end(&mut bytes).map_err(named)? as u64 != *length {
                    return Err(named(io::ErrorKind::UnexpectedEof.into()));
                }
                Ok(Cow::Owned(bytes))
            }
            Self::Withheld { .. } => Err(io::Error::other("the constant's elements were not kept")),
        }
    }

    /// Some or all of the bytes: enough to tell whether they are all the same, and the largest `float32` among them.
    pub fn sample(&self) -> io::Result<Cow<'_, [u8]>> {
        match self {
            Self::Withheld { sample, .. } => Ok(Cow::Borrowed(sample)),
            _ => self.read(),
        }
    }

    pub fn withheld(bytes: &[u8]) -> Self {
        let (words, rest) = bytes.as_chunks::<4>();
        let largest = words.iter().map(|&word| u32::from_le_bytes(word).rotate_left(1)).max();
        let other = words.iter().find(|&word| *word != words[0]);
        let kept =
            words.first().into_iter().chain(other).copied().chain(largest.map(|it| it.rotate_right(1).to_le_bytes()));
        Self::Withheld { length: bytes.len() as u64, sample: kept.flatten().chain(rest.iter().copied()).collect() }
    }

    /// Decodes `count` elements of `dtype`.
    pub fn scalars(&self, dtype: DType, count: usize) -> io::Result<Vec<Scalar>> {
        let bytes = self.read()?;
        let step = usize::from(self.is_dense());
        (0..count)
            .map(|index| Scalar::decode(dtype, &bytes, index * step))
            .collect::<Option<_>>()
            .ok_or_else(|| io::Error::other("a constant holds fewer bytes than its type needs"))
    }
}

/// One element on the host. `uint64` values keep their bits in the `i64`; booleans are 0 and 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    Int(i64),
    Float(f64),
}

impl Scalar {
    pub fn to_i64(self) -> i64 {
        match self {
            Self::Int(value) => value,
            Self::Float(value) => value as i64,
        }
    }

    pub fn to_f64(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// Element `index` of `bytes`, if they reach that far.
    pub fn decode(dtype: DType, bytes: &[u8], index: usize) -> Option<Self> {
        let bits = dtype.bits() as usize;
        let mut word = [0; 8];
        word[..bits.div_ceil(8)].copy_from_slice(bytes.get(index * bits / 8..)?.get(..bits.div_ceil(8))?);
        let top_aligned = u64::from_le_bytes(word) >> (index * bits % 8) << (64 - bits);
        let raw = top_aligned >> (64 - bits);
        Some(match dtype {
            DType::F16 => Self::Float(f16::from_bits(raw as u16).to_f64()),
            DType::BF16 => Self::Float(bf16::from_bits(raw as u16).to_f64()),
            DType::F32 => Self::Float(f32::from_bits(raw as u32).into()),
            DType::F64 => Self::Float(f64::from_bits(raw)),
            DType::Bool => Self::Int((raw != 0).into()),
            _ if dtype.is_signed_integer() => Self::Int(top_aligned as i64 >> (64 - bits)),
            _ => Self::Int(raw as i64),
        })
    }

    /// The bytes of this value as a `dtype`: floats round to nearest even, integers wrap.
    pub fn encode(self, dtype: DType) -> Vec<u8> {
        let raw: u64 = match dtype {
            DType::F16 => f16::from_f64(self.to_f64()).to_bits().into(),
            DType::BF16 => bf16::from_f64(self.to_f64()).to_bits().into(),
            DType::F32 => (self.to_f64() as f32).to_bits().into(),
            DType::F64 => self.to_f64().to_bits(),
            DType::Bool => (self.to_f64() != 0.0).into(),
            DType::I4 | DType::U4 | DType::F4E2M1 => self.to_i64() as u64 & 15,
            _ => self.to_i64() as u64,
        };
        raw.to_le_bytes()[..dtype.bytes(1) as usize].to_vec()
    }
}

impl From<i64> for Scalar {
    fn from(value: i64) -> Self {
        Self::Int(value)
    }
}

impl From<f64> for Scalar {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_round_trips() {
        for &dtype in DType::ALL {
            let values: Vec<Scalar> = match dtype {
                DType::Bool => vec![1.into(), 0.into(), 1.into()],
                _ if dtype.is_float() => vec![(-1.5).into(), 0.25.into(), f64::INFINITY.into()],
                _ if dtype.is_signed_integer() => vec![(-8).into(), 7.into(), (-1).into()],
                _ => vec![15.into(), 0.into(), 9.into()],
            };
            let data = Data::from_scalars(dtype, values.clone());
            assert_eq!(data.read().unwrap().len() as u64, dtype.bytes(3), "{dtype}");
            assert_eq!(data.scalars(dtype, 3).unwrap(), values, "{dtype}");
            assert!(data.scalars(dtype, 5).is_err(), "{dtype}");
        }
    }
}
