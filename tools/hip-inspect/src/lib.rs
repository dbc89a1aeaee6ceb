//! An artifact's metadata, as `hip-inspect --json` and `hip-test --verbose` print it.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use hip_ep_ir::{Expr, TensorType};
use hip_ep_program::Port;
use hip_ep_program::artifact::{BuildRecord, VERSION};
use serde::Serialize;

#[derive(Serialize)]
pub struct Metadata {
    pub version: u32,
    pub constants_filename: String,
    pub constants: Vec<Constant>,
    pub input_count: usize,
    pub output_count: usize,
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
}

#[derive(Serialize)]
pub struct Tensor {
    pub name: String,
    pub dtype: String,
    /// A dynamic dimension is -1.
    pub shape: Vec<i64>,
    /// In bytes, rounded up.
    pub element_size: u64,
}

#[derive(Serialize)]
pub struct Constant {
    #[serde(flatten)]
    pub tensor: Tensor,
    pub size: u64,
    /// From the start of the weights.
    pub offset: u64,
}

impl Tensor {
    fn new(name: &str, ty: &TensorType) -> Tensor {
        let shape = ty.shape.iter().map(|size| size.as_const().unwrap_or(-1)).collect();
        Tensor { name: name.to_owned(), dtype: ty.dtype.to_string(), shape, element_size: ty.dtype.bytes(1) }
    }
}

impl Metadata {
    /// Describes a build whose weights are in the file `constants_filename`.
    pub fn new(build: &BuildRecord, constants_filename: String) -> Metadata {
        let ports = |ports: &[Port]| ports.iter().map(|port| Tensor::new(&port.name, &port.ty)).collect::<Vec<_>>();
        let (inputs, outputs) = (ports(&build.program.inputs), ports(&build.program.outputs));
        let stored = build.program.constants.iter().zip(&build.constants).filter_map(|(constant, extent)| {
            extent.map(|at| Constant {
                tensor: Tensor::new(&constant.name, &constant.ty),
                size: at.size,
                offset: at.offset,
            })
        });
        let (constants, input_count, output_count) = (stored.collect(), inputs.len(), outputs.len());
        Metadata { version: VERSION, constants_filename, constants, input_count, output_count, inputs, outputs }
    }
}

/// The `--input-shape` flag: `0=8,3,224,224;mask=8,512`, by position or by name.
#[derive(Clone, Debug, Default)]
pub struct InputShapes(Vec<(String, Vec<i64>)>);

impl FromStr for InputShapes {
    type Err = String;

    fn from_str(text: &str) -> Result<InputShapes, String> {
        let entry = |entry: &str| {
            let (input, sizes) = entry.rsplit_once('=')?;
            let sizes = sizes.split(',').map(str::trim).filter(|size| !size.is_empty());
            Some((
                input.trim().to_owned(),
                sizes.map(|size| size.parse().ok().filter(|&size| size >= 0)).collect::<Option<_>>()?,
            ))
        };
        let entries = text.split(';').filter(|entry| !entry.trim().is_empty());
        let entries =
            entries.map(|text| entry(text).ok_or_else(|| format!("'{text}' is not of the form 0=8,3,224,224")));
        entries.collect::<Result<_, _>>().map(InputShapes)
    }
}

impl InputShapes {
    /// A shape for each input. A dynamic dimension that is not given is 1, unless it must equal one that is.
    pub fn resolve(&self, ports: &[Port]) -> Result<Vec<Vec<i64>>> {
        let mut given = BTreeMap::new();
        let mut sizes: BTreeMap<&Expr, i64> = BTreeMap::new();
        for (input, shape) in &self.0 {
            let by_name = || ports.iter().position(|port| port.name == *input);
            let Some(index) = input.parse().ok().filter(|&index| index < ports.len()).or_else(by_name) else {
                bail!("--input-shape: there is no input '{input}'; the model has {}", ports.len());
            };
            let Port { name, ty } = &ports[index];
            let fits = |(declared, &size): (&Expr, &i64)| declared.as_const().is_none_or(|fixed| fixed == size);
            ensure!(
                ty.rank() == shape.len() && ty.shape.iter().zip(shape).all(fits),
                "--input-shape: input {index} ('{name}') has shape {:?}, which {shape:?} does not fit",
                Tensor::new(name, ty).shape
            );
            sizes.extend(ty.shape.iter().zip(shape.iter().copied()));
            given.insert(index, shape.clone());
        }
        let size = |size: &Expr| size.as_const().or_else(|| sizes.get(size).copied()).unwrap_or(1);
        let shape = |(index, port): (usize, &Port)| {
            given.remove(&index).unwrap_or_else(|| port.ty.shape.iter().map(size).collect())
        };
        Ok(ports.iter().enumerate().map(shape).collect())
    }
}
