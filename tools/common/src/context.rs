//! Finds the artifacts behind a model's EPContext nodes.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hip_ep_ir::Blob;
use hip_ep_program::artifact::{Stored, file_beside};

use crate::protobuf::Message;

/// Field numbers in onnx.proto.
const MODEL_GRAPH: u64 = 7;
const GRAPH_NODE: u64 = 1;
const NODE_NAME: u64 = 3;
const NODE_OP_TYPE: u64 = 4;
const NODE_ATTRIBUTE: u64 = 5;
const ATTRIBUTE_NAME: u64 = 1;
const ATTRIBUTE_INT: u64 = 3;
const ATTRIBUTE_STRING: u64 = 4;

/// Each artifact that the model holds or names, once, with the file that it is in. Empty for a plain model.
pub fn artifacts(model: &Path) -> Result<Vec<(PathBuf, Stored)>> {
    let bytes = fs::read(model)?;
    let mut found: Vec<(PathBuf, Stored)> = Vec::new();
    for node in Message::parse(&bytes)?.message(MODEL_GRAPH)?.messages(GRAPH_NODE)? {
        if node.string(NODE_OP_TYPE) != "EPContext" {
            continue;
        }
        let attributes = node.messages(NODE_ATTRIBUTE)?;
        let attribute = |name: &str| attributes.iter().find(|attribute| attribute.string(ATTRIBUTE_NAME) == name);
        let payload =
            attribute("ep_cache_context").and_then(|it| it.chunks(ATTRIBUTE_STRING).last()).unwrap_or_default();
        let place = || format!("EPContext node '{}'", node.string(NODE_NAME));
        if attribute("embed_mode").is_none_or(|mode| mode.integer(ATTRIBUTE_INT).unwrap_or(0) != 0) {
            found.push((model.to_owned(), Stored::from_bytes(Blob::new(payload.to_vec())).with_context(place)?));
            continue;
        }
        let file = String::from_utf8_lossy(payload);
        let path = model.with_file_name(&*file);
        if found.iter().all(|(known, _)| *known != path) {
            let stored = file_beside(model, Path::new(&*file)).map_err(Into::into).and_then(|path| Stored::open(&path));
            let stored = stored.with_context(|| format!("{}: {}", place(), path.display()))?;
            found.push((path, stored));
        }
    }
    Ok(found)
}
