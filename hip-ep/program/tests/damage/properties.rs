//! What must hold of any input, besides that nothing panics. Each function says whether the input was accepted.

use hip_ep_ir::{Blob, Data, Op, mlir};
use hip_ep_program::Lifetimes;
use hip_ep_program::artifact::{Artifact, Result, Stored, VERSION};
use xxhash_rust::xxh3::xxh3_64;

/// Text is refused with a place, or prints as text that reads back the same.
pub fn text(bytes: &[u8]) -> bool {
    let graph = mlir::decode(bytes).and_then(mlir::parse);
    match &graph {
        Ok(graph) => {
            let printed = mlir::print(graph);
            assert_eq!(mlir::parse(&printed).as_ref().map(mlir::print), Ok(printed));
        }
        Err(error) => assert!(error.render("f", &String::from_utf8_lossy(bytes)).starts_with("f:")),
    }
    graph.is_ok()
}

/// An artifact with this manifest and right checksums is refused, or names no file and survives being written again.
pub fn manifest(manifest: &[u8]) -> bool {
    let sections = [&[7; 128][..], b"code", manifest];
    let (sizes, checksums) = (sections.map(|section| section.len() as u64), sections.map(xxh3_64));
    let words = [u64::from_le_bytes(*b"\x89HIPEPA\n"), VERSION.into()].into_iter().chain(sizes).chain(checksums);
    let Ok(artifact) = load(words.flat_map(u64::to_le_bytes).chain(sections.concat()).collect()) else { return false };
    for partition in &artifact.partitions {
        if let Some(mut graph) = partition.graph.clone() {
            graph.body.walk_mut(&mut |node| assert!(!matches!(node.op, Op::Constant(Data::File { .. }))));
        }
        for segment in partition.builds.iter().flat_map(|build| build.program.segments()) {
            let sizes: Vec<u64> = segment.temporaries.iter().map(|size| size.eval(&[3, 5]).max(0) as u64).collect();
            assert_eq!(Lifetimes::new(segment).place(&sizes).offsets.len(), sizes.len());
        }
    }
    let again = load(artifact.to_bytes().unwrap()).unwrap();
    assert_eq!(again.partitions.len(), artifact.partitions.len());
    true
}

fn load(bytes: Vec<u8>) -> Result<Artifact> {
    Stored::from_bytes(Blob::new(bytes))?.load()
}
