//! The inputs of a run: a fixed pattern that is valid for each type, or files.

use std::path::Path;

use anyhow::{Context, Result};
use hip_ep_ir::{DType, Expr, Scalar};
use hip_ep_program::Port;
use hip_ep_tools::{Dim, Element, InputSpec, Tensor, dump};

pub fn make(ports: &[Port], shapes: Vec<Vec<i64>>, folder: Option<&Path>) -> Result<Vec<Tensor>> {
    let tensor = |(index, (port, shape)): (usize, (&Port, Vec<i64>))| match folder {
        Some(folder) => {
            let dim = |size: &Expr| size.as_const().map_or(Dim::Dynamic(String::new()), Dim::Fixed);
            let dims = port.ty.shape.iter().map(dim).collect();
            let spec = InputSpec { name: port.name.clone(), element: port.ty.dtype.into(), dims };
            Ok(dump::read_input(folder, index, &spec, &shape)?.1)
        }
        None => pattern(port, shape).with_context(|| format!("input '{}'", port.name)),
    };
    ports.iter().zip(shapes).enumerate().map(tensor).collect()
}

fn pattern(port: &Port, shape: Vec<i64>) -> Result<Tensor> {
    let (dtype, name) = (port.ty.dtype, port.name.to_lowercase());
    let period: Vec<u8> = match dtype {
        _ if dtype.is_float() => {
            (1..=100).flat_map(|step| Scalar::Float(f64::from(step) * 0.0001).encode(dtype)).collect()
        }
        _ if name.contains("mask") || name.contains("total_seq") => Scalar::Int(1).encode(dtype),
        DType::Bool => vec![1, 0],
        _ if dtype.bits() <= 8 => (0..=255).collect(),
        // Wide integers are indices and positions, and zero is the one that is always in range.
        _ => vec![0],
    };
    let element = Element::from(dtype);
    let (size, mut bytes) = (element.bytes(&shape)?, Vec::new());
    bytes.try_reserve_exact(size).with_context(|| format!("the shape {shape:?} needs {size} bytes"))?;
    bytes.extend(period.into_iter().cycle().take(size));
    Ok(Tensor { element, shape, bytes })
}
