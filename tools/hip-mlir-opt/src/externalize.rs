//! `hip-externalize-constants`: moves constants out of the text and into a file.

use std::collections::HashMap;
use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Context, Result, bail};
use hip_ep_compiler::Error;
use hip_ep_ir::{Data, Graph, Op};
use hip_ep_program::artifact::real_path;

const ALIGNMENT: usize = 64;

pub struct Settings {
    path: PathBuf,
    min_elements: i64,
}

impl Settings {
    pub fn parse(options: &str) -> Result<Self> {
        let (mut folder, mut file, mut min_elements) = ("", "constants.bin", 256);
        for option in options.split_whitespace() {
            match option.split_once('=') {
                Some(("constants-dir", value)) => folder = value,
                Some(("constants-file", value)) => file = value,
                Some(("externalize-min-num-elements", value)) => {
                    min_elements = value.parse().with_context(|| format!("'{option}' needs a whole number"))?;
                }
                _ => bail!("unknown pass option '{option}'"),
            }
        }
        Ok(Self { path: std::path::absolute(PathBuf::from(folder).join(file))?, min_elements })
    }
}

/// What has been written to each file, since the parts of a split input share them.
#[derive(Default)]
pub struct ConstantFiles(HashMap<PathBuf, Vec<u8>>);

impl ConstantFiles {
    pub fn externalize(&mut self, graph: &mut Graph, settings: &Settings) -> Result<(), Error> {
        let (path, values) = (&settings.path, &graph.values);
        let contents = self.0.entry(path.clone()).or_default();
        let (before, mut outcome) = (contents.len(), io::Result::Ok(()));
        graph.body.walk_mut(&mut |node| {
            let Op::Constant(data) = &mut node.op else { return };
            let count = values[node.outputs[0].index()].ty.as_tensor().and_then(|ty| ty.count().as_const());
            let moves = match data {
                Data::Bytes(_) => count >= Some(settings.min_elements),
                // The file is about to be replaced, so whatever it holds must move with the rest.
                Data::File { path: old, .. } => real_path(old).is_ok_and(|old| real_path(path).ok() == Some(old)),
                Data::Splat(_) | Data::Withheld { .. } => false,
            };
            match moves.then(|| data.read().map(|bytes| bytes.into_owned())) {
                Some(Ok(bytes)) => {
                    contents.resize(contents.len().next_multiple_of(ALIGNMENT), 0);
                    *data =
                        Data::File { path: path.clone(), offset: contents.len() as u64, length: bytes.len() as u64 };
                    contents.extend(bytes);
                }
                Some(Err(error)) => outcome = Err(error),
                None => {}
            }
        });
        let write = |()| match path.parent() {
            Some(folder) if contents.len() > before => {
                fs::create_dir_all(folder).and_then(|()| fs::write(path, contents))
            }
            _ => Ok(()),
        };
        outcome.and_then(write).map_err(|error| Error::Unsupported(format!("cannot write {}: {error}", path.display())))
    }
}
