//! Checks a run's outputs: that they are finite, and that they match a dump.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hip_ep_ir::{DType, Scalar};
use hip_ep_tools::compare::{Distance, default_tolerance, format_g};
use hip_ep_tools::dump::{self, Role};

pub struct Output {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<i64>,
    pub bytes: Vec<u8>,
}

impl Output {
    fn values(&self) -> impl Iterator<Item = Scalar> {
        (0..self.shape.iter().product::<i64>() as usize)
            .map_while(|index| Scalar::decode(self.dtype, &self.bytes, index))
    }
}

/// Whether every value is finite. If not, it says so on stderr.
pub fn validate(outputs: &[Output], verbose: bool) -> bool {
    let (mut nans, mut infinities) = (0, 0);
    for output in outputs {
        if verbose {
            let text =
                |value| if let Scalar::Int(value) = value { value.to_string() } else { format_g(value.to_f64()) };
            println!("First 10 values: {}", output.values().take(10).map(text).collect::<Vec<_>>().join(" "));
        }
        for value in output.values().map(Scalar::to_f64) {
            nans += usize::from(value.is_nan());
            infinities += usize::from(value.is_infinite());
        }
    }
    if nans + infinities > 0 {
        eprintln!("VALIDATION FAILED: {nans} NaN, {infinities} Inf values");
    } else if verbose {
        println!("All outputs valid!");
    }
    nans + infinities == 0
}

pub fn compare(outputs: &[Output], folder: &Path, tolerance: Option<f64>) -> Result<()> {
    let mut failed = Vec::new();
    for (index, Output { name, dtype, shape, bytes }) in outputs.iter().enumerate() {
        let element = (*dtype).into();
        let path = folder.join(dump::file_name(Role::Output, index, name, element));
        let expected = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(
            expected.len() == bytes.len(),
            "Size mismatch for output '{name}': {} has {} bytes, but {dtype} in shape {shape:?} has {}",
            path.display(),
            expected.len(),
            bytes.len()
        );
        let (distance, allowed) =
            (Distance::between(element, bytes, &expected), tolerance.unwrap_or(default_tolerance(element)));
        let [l2, relative, allowed_text] = [distance.l2, distance.relative_l2(), allowed].map(format_g);
        println!(
            "{name}: L2(diff) = {l2}, relative {relative} (tolerance {allowed_text}), {} non-finite mismatches",
            distance.mismatched
        );
        failed.extend((!distance.is_within(allowed)).then(|| format!("'{name}'")));
    }
    ensure!(failed.is_empty(), "outputs differ from the dump: {}", failed.join(", "));
    Ok(())
}
