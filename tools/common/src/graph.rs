//! Reads a model as the compiler's graph: MLIR text directly, and `.onnx` files through ONNX Runtime.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use hip_ep_ir::Graph;
use hip_ep_ir::mlir::{self, SourceMap};
use tempfile::TempDir;

use crate::onnxruntime::{Runtime, SessionOptions, choose_device, provider_library};

/// Whether a file is meant as an ONNX model: by its name, or by starting with the field that models start with.
pub fn is_onnx(path: &Path) -> Result<bool> {
    const IR_VERSION: u8 = 0x08;
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(1).read_to_end(&mut start));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(start == [IR_VERSION] || path.extension().is_some_and(|extension| extension == "onnx"))
}

pub struct Model {
    pub graph: Graph,
    /// Where the nodes stood, for MLIR text.
    pub positions: Option<SourceMap>,
    /// Holds files that the graph's constants name.
    _folder: Option<TempDir>,
}

/// Call this before anything that starts a thread.
pub fn read(path: &Path) -> Result<Model> {
    if is_onnx(path)? {
        return import(path).with_context(|| format!("cannot load {}", path.display()));
    }
    read_text(path).map(|(graph, positions)| Model { graph, positions: Some(positions), _folder: None })
}

fn read_text(path: &Path) -> Result<(Graph, SourceMap)> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let parsed = mlir::decode(&bytes).and_then(|text| mlir::parse_in(text, path.parent().unwrap_or(Path::new(""))));
    parsed.map_err(|error| {
        let faults = error.0.iter().map(|fault| format!("{}:{}: {}", path.display(), fault.position, fault.message));
        anyhow!("{}", faults.collect::<Vec<_>>().join("\n"))
    })
}

/// Has the provider dump the graph that it is handed, so that tools see exactly what a session would.
fn import(path: &Path) -> Result<Model> {
    let folder = tempfile::tempdir().context("cannot create a temporary folder")?;
    let config = folder.path().join("config.json");
    fs::write(&config, r#"{"passes": [{"name": "init", "plugin": "morphizen-pass-init"}]}"#)?;
    let options = [
        ("config_file", &*config.to_string_lossy()),
        ("dump_dir", &*folder.path().to_string_lossy()),
        ("pass.init.enable_dump", "1"),
        ("pass.init.directory", "."),
        ("pass.init.filename", "graph"),
    ]
    .map(|(key, value)| (key.to_owned(), value.to_owned()));

    // The provider needs a device to be chosen for, but runs nothing on it.
    choose_device("sim");
    let runtime = Runtime::open()?;
    runtime.register(&provider_library()?)?;
    // With nothing claimed and no fallback the session fails, after the dump and before any weight is loaded.
    let session =
        runtime.session(path, &SessionOptions { provider: Some(options.into()), ..SessionOptions::default() });
    let dump = folder.path().join("graph.mlir");
    match session {
        _ if dump.is_file() => Ok(Model { graph: read_text(&dump)?.0, positions: None, _folder: Some(folder) }),
        Err(error) => Err(error),
        Ok(_) => bail!("nothing is left to compute once its constants are folded"),
    }
}
