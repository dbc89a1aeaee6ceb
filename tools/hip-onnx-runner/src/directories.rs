//! `-L dir1,dir2`: compares two dumps. The second is the reference.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use hip_ep_tools::compare::{Distance, format_g};
use hip_ep_tools::dump;

use crate::compare::{distance_json, report_combined};
use crate::report::Report;

pub fn compare(first: &Path, second: &Path, tolerance: Option<f64>, report: &mut Report) -> Result<()> {
    let (mut combined, mut entries, mut mismatches) = (Distance::default(), Vec::new(), Vec::new());
    for name in common_names(first, second)? {
        let read = |folder: &Path| {
            fs::read(folder.join(&name)).with_context(|| format!("Cannot read {}", folder.join(&name).display()))
        };
        let (actual, reference) = (read(first)?, read(second)?);
        let element = dump::element_of(&name).with_context(|| format!("Unknown element type in the name of {name}"))?;
        let (size, tag) = (actual.len(), element.tag());
        ensure!(size == reference.len(), "Size mismatch for {name}: {size} bytes against {}", reference.len());
        ensure!(size * 8 % element.bits() == 0, "Size mismatch for {name}: {size} bytes are not whole {tag} elements");

        let mut distance = Distance::between(element, &actual, &reference);
        if actual == reference {
            distance.non_finite = 0;
        }
        let (elements, skipped) = (distance.elements, distance.non_finite);
        let counts = match tag {
            "fp32" | "fp16" if skipped == 0 => format!("; {elements} elems compared"),
            "fp32" | "fp16" => {
                format!("; {} elems compared, {skipped} element(s) skipped (non-finite)", elements - skipped)
            }
            _ if elements == 0 => String::new(),
            _ => format!("; {elements} elems"),
        };
        report.line(format_args!(
            "{name}: L2(diff) = {} ({size} bytes, {tag} element-wise{counts})",
            format_g(distance.l2)
        ));
        if skipped > 0 && skipped == elements {
            eprintln!("Warning: {name} has no finite pair of elements");
        }

        let limit = tolerance.unwrap_or(f64::INFINITY);
        if distance.mismatched > 0 {
            mismatches.push(format!(
                "Mismatch in {name}: {} element(s) NaN or infinite on one side only",
                distance.mismatched
            ));
        } else if !distance.is_within(limit) {
            let [relative, limit] = [distance.relative_l2(), limit].map(format_g);
            mismatches.push(format!("Mismatch in {name}: relative L2 = {relative} (tolerance {limit})"));
        }
        entries.push(distance_json(&name, element, &distance, distance.is_within(limit)));
        combined += distance;
    }
    report.set("comparison", entries);
    report_combined(&combined, report);
    if mismatches.is_empty() { Ok(()) } else { bail!(mismatches.join("\n")) }
}

fn common_names(first: &Path, second: &Path) -> Result<Vec<String>> {
    let (ours, theirs) = (dump::list(first, ".bin")?, dump::list(second, ".bin")?);
    ensure!(!ours.is_empty(), "No .bin files in {}", first.display());
    let mut message = "The directories hold different files.".to_owned();
    for (which, names, others) in [("first", &ours, &theirs), ("second", &theirs, &ours)] {
        let only: String =
            names.iter().filter(|name| !others.contains(name)).map(|name| format!("\n  {name}")).collect();
        if !only.is_empty() {
            message += &format!("\nOnly in {which} dir:{only}");
        }
    }
    ensure!(ours == theirs, message);
    Ok(ours)
}
