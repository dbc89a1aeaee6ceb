//! Reads artifacts. Weights are mapped, never copied.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hip_ep_ir::{Attribute, Blob, Data, Graph, Op, mlir};

use super::container::{ARTIFACT, Header, SIDECAR, Section};
use super::write::sidecar_of;
use super::{Artifact, Build, BuildRecord, Error, Extent, Manifest, Partition, PartitionRecord, Result, file_beside};

/// Whether the file starts as an artifact does.
pub fn is_artifact(path: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    File::open(path)?.take(8).read_to_end(&mut start)?;
    Ok(!start.is_empty() && ARTIFACT.starts_with(&start))
}

#[allow(unsafe_code)]
fn map(path: &Path) -> io::Result<Blob> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    // SAFETY: we replace artifacts by renaming, so a mapped one does not change under us.
    Ok(Blob::new(unsafe { memmap2::Mmap::map(&File::open(path)?) }?))
}

/// A part of a blob.
struct Slice(Blob, Range<usize>);

impl AsRef<[u8]> for Slice {
    fn as_ref(&self) -> &[u8] {
        &self.0[self.1.clone()]
    }
}

fn slice(blob: &Blob, Extent { offset, size }: Extent) -> Result<Blob> {
    let end = offset.checked_add(size).filter(|&end| end <= blob.len() as u64);
    let end = end.ok_or_else(|| Error::Damaged("it refers to bytes that it does not hold".into()))?;
    Ok(Blob::new(Slice(blob.clone(), offset as usize..end as usize)))
}

/// An artifact whose manifest and code have been checked, and whose weights have not been looked at.
pub struct Stored {
    pub manifest: Manifest,
    bytes: Blob,
    header: Header,
    path: Option<PathBuf>,
}

impl Stored {
    pub fn open(path: &Path) -> Result<Stored> {
        Ok(Stored { path: Some(path.to_owned()), ..Stored::from_bytes(map(path)?)? })
    }

    pub fn from_bytes(bytes: Blob) -> Result<Stored> {
        let header = Header::read(&bytes, ARTIFACT)?;
        header.verified(&bytes, Section::Code)?;
        let manifest = serde_json::from_slice(header.verified(&bytes, Section::Manifest)?);
        let manifest: Manifest = manifest.map_err(|error| Error::Damaged(format!("its manifest: {error}")))?;
        for BuildRecord { program, constants, code } in
            manifest.partitions.iter().flat_map(|partition| &partition.builds)
        {
            program.validate().map_err(Error::Damaged)?;
            if constants.len() != program.constants.len()
                || code.as_ref().is_some_and(|code| code.len() != program.kernels.len())
            {
                return Err(Error::Damaged("its manifest does not match its program".into()));
            }
        }
        if manifest.partitions.is_empty() || manifest.partitions.iter().any(|partition| partition.builds.is_empty()) {
            return Err(Error::Damaged("it holds no program".into()));
        }
        Ok(Stored { manifest, bytes, header, path: None })
    }

    /// The code objects of one of the manifest's builds.
    pub fn code(&self, build: &BuildRecord) -> Result<Option<Vec<Arc<[u8]>>>> {
        let section = Blob::new(Slice(self.bytes.clone(), self.header.range(Section::Code)));
        let code =
            |extents: &Vec<Extent>| extents.iter().map(|&extent| Ok(Arc::from(&*slice(&section, extent)?))).collect();
        build.code.as_ref().map(code).transpose()
    }

    /// Finds and checks the weights, and puts the artifact together.
    pub fn load(mut self) -> Result<Artifact> {
        let (weights, records) = (self.weights()?, std::mem::take(&mut self.manifest.partitions));
        let build = |record: BuildRecord| {
            let (code, mut program) = (self.code(&record)?, record.program);
            for (constant, extent) in program.constants.iter_mut().zip(record.constants) {
                constant.data = extent.map(|extent| slice(&weights, extent)).transpose()?.map(Data::Bytes);
            }
            Ok(Build { program, code })
        };
        let partition = |PartitionRecord { name, graph, builds }| {
            let graph = graph.map(|text| read_graph(&text, &weights)).transpose()?;
            Ok(Partition { name, graph, builds: builds.into_iter().map(build).collect::<Result<_>>()? })
        };
        Ok(Artifact { partitions: records.into_iter().map(partition).collect::<Result<_>>()? })
    }

    /// The weights, checked.
    pub fn weights(&self) -> Result<Blob> {
        let checked = |bytes: &Blob, header: Header| {
            header.verified(bytes, Section::Weights)?;
            Ok(Blob::new(Slice(bytes.clone(), header.range(Section::Weights))))
        };
        let Some(sidecar) = &self.manifest.sidecar else { return checked(&self.bytes, self.header) };
        let artifact = self
            .path
            .as_deref()
            .ok_or_else(|| Error::Damaged(format!("its weights file '{}' is not beside it", sidecar.file)))?;
        let open = |name: &Path| {
            let bytes = map(&file_beside(artifact, name)?)?;
            let header = Header::read(&bytes, SIDECAR)?;
            if header.size_and_checksum(Section::Weights) != (sidecar.size, sidecar.checksum) {
                return Err(Error::WrongSidecar);
            }
            checked(&bytes, header)
        };
        // The two files may have been renamed together.
        let path = artifact.with_file_name(&sidecar.file);
        open(Path::new(&sidecar.file)).or_else(|error| {
            open(&sidecar_of(Path::new(artifact.file_name().unwrap_or_default())))
                .map_err(|_| Error::Sidecar { path: path.display().to_string(), source: Box::new(error) })
        })
    }
}

/// Parses a stored graph. Whatever file a constant names, it is looked for in the weights alone.
fn read_graph(text: &str, weights: &Blob) -> Result<Graph> {
    let mut graph = mlir::parse(text).map_err(|error| Error::Damaged(format!("its graph: {error}")))?;
    let mut attached = Ok(());
    let mut attach = |data: &mut Data| match *data {
        Data::File { offset, length, .. } if attached.is_ok() => {
            attached = slice(weights, Extent { offset, size: length }).map(|bytes| *data = Data::Bytes(bytes));
        }
        _ => {}
    };
    graph.body.walk_mut(&mut |node| match &mut node.op {
        Op::Constant(data) => attach(data),
        Op::Onnx(op) => op.attributes.values_mut().for_each(|attribute| {
            if let Attribute::Tensor(_, data) = attribute {
                attach(data);
            }
        }),
        _ => {}
    });
    attached.map(|()| graph)
}
