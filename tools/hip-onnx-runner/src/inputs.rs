//! A run's inputs, generated or read from a directory; and `--gen-inputs`.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use hip_ep_tools::dump::{self, Role};
use hip_ep_tools::generate::{self, Settings, Sizes};
use hip_ep_tools::model::Outline;
use hip_ep_tools::{Dim, InputSpec, Tensor};

use crate::args::Args;
use crate::report::Report;

/// Scripts give these to every language model, whether it has them or not.
const USUAL_DIMS: [&str; 4] = ["batch_size", "sequence_length", "past_sequence_length", "total_sequence_length"];

fn settings(args: &Args) -> Settings {
    let sizes = Sizes(args.free_dim.iter().cloned().collect());
    Settings { seed: args.seed as u64, positive_only: args.positive_only, sizes }
}

/// The names given to `-f` that no input has, each with a sentence that says so.
fn unknown_dims<'a>(args: &'a Args, specs: &[InputSpec]) -> Vec<(&'a str, String)> {
    let mut known = Vec::new();
    for dim in specs.iter().flat_map(|spec| &spec.dims) {
        if let Dim::Dynamic(name) = dim {
            known.extend(name.split('+').map(str::trim).chain([name.as_str()]));
        }
    }
    known.retain(|name| !name.is_empty() && name.parse::<i64>().is_err());
    known.sort_unstable();
    known.dedup();
    let listed = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
    let unknown = args.free_dim.iter().map(|(name, _)| name.as_str()).filter(|name| !known.contains(name));
    unknown
        .map(|name| (name, format!("no input has a dimension named '{name}'; the dynamic ones are: {listed}")))
        .collect()
}

pub fn obtain(args: &Args, specs: &[InputSpec], outline: &Outline, report: &Report) -> Result<Vec<(String, Tensor)>> {
    for (_, complaint) in unknown_dims(args, specs) {
        eprintln!("Warning: {complaint}");
    }
    let settings = settings(args);
    let tensors = match &args.input_dir {
        None => generate::inputs(specs, outline, &settings).context("Cannot generate the inputs")?,
        Some(folder) => {
            let read = |(index, spec)| {
                let (path, tensor) = dump::read_input(folder, index, spec, &settings.sizes.shape(spec))?;
                report.line(format_args!("Loaded input {index} from {}", path.display()));
                Ok(tensor)
            };
            specs.iter().enumerate().map(read).collect::<Result<_>>()?
        }
    };
    Ok(specs.iter().map(|spec| spec.name.clone()).zip(tensors).collect())
}

/// Writes generated inputs, with no session and without opening external weights.
pub fn write(args: &Args, model: &Path, folder: &Path, report: &mut Report) -> Result<()> {
    let outline = Outline::read(model).context("Cannot generate the inputs")?;
    let specs = outline.inputs.iter().cloned().collect::<Result<Vec<_>, _>>();
    let specs = specs.map_err(|reason| anyhow!("Cannot generate the inputs: {reason}"))?;
    for (name, complaint) in unknown_dims(args, &specs) {
        ensure!(USUAL_DIMS.contains(&name), "Cannot generate the inputs: {complaint}");
    }
    let inputs = obtain(args, &specs, &outline, report)?;
    for (path, (_, tensor)) in dump::write(folder, Role::Input, &inputs)?.iter().zip(&inputs) {
        let (path, size, tag) = (path.display(), tensor.bytes.len(), tensor.element.tag());
        report.line(format_args!("Wrote {path} ({size} B) shape={:?} dtype={tag}", tensor.shape));
    }
    report.set_tensors("inputs", &inputs);
    Ok(())
}
