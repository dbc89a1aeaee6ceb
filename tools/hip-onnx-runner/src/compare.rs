//! `-L` with a model: the provider's outputs against the CPU's.

use std::fmt;

use anyhow::{Result, ensure};
use hip_ep_tools::compare::{Distance, default_tolerance, format_g};
use hip_ep_tools::model::Outline;
use hip_ep_tools::{Element, Tensor};
use serde_json::{Value, json};

use crate::report::Report;

/// The relative L2 that a tensor may have.
pub struct Tolerance {
    given: Option<f64>,
    /// That of the coarsest float in the model, since its rounding reaches outputs of any type.
    coarsest: f64,
}

impl Tolerance {
    pub fn new(given: Option<f64>, outline: &Outline, inputs: &[(String, Tensor)]) -> Self {
        let weights = outline.weights.values().filter_map(|weight| weight.element);
        let casts = outline.nodes.iter().filter(|node| node.operator == "Cast");
        let casts = casts.filter_map(|cast| Element::from_onnx(*cast.integers.get("to")?));
        let elements = weights.chain(casts).chain(inputs.iter().map(|(_, tensor)| tensor.element));
        Self { given, coarsest: elements.map(default_tolerance).fold(0.0, f64::max) }
    }

    fn of(&self, element: Element) -> f64 {
        self.given.unwrap_or(if element.is_float() { default_tolerance(element).max(self.coarsest) } else { 0.0 })
    }
}

pub struct Comparison {
    element: Element,
    shape: Vec<i64>,
    /// The reference's type and shape, if they are others.
    expected: Option<String>,
    distance: Distance,
    tolerance: f64,
}

impl Comparison {
    pub fn new(actual: &Tensor, reference: &Tensor, tolerance: &Tolerance) -> Self {
        let alike = (actual.element, &actual.shape) == (reference.element, &reference.shape);
        Self {
            element: actual.element,
            shape: actual.shape.clone(),
            expected: (!alike).then(|| format!("{} {:?}", reference.element.tag(), reference.shape)),
            distance: Distance::between(actual.element, &actual.bytes, if alike { &reference.bytes } else { &[] }),
            tolerance: tolerance.of(actual.element),
        }
    }

    pub fn passes(&self) -> bool {
        self.expected.is_none() && self.distance.is_within(self.tolerance)
    }

    pub fn json(&self, name: &str) -> Value {
        let mut value = distance_json(name, self.element, &self.distance, self.passes());
        value["tolerance"] = self.tolerance.into();
        value["expected"] = self.expected.clone().into();
        value
    }
}

pub fn distance_json(name: &str, element: Element, distance: &Distance, ok: bool) -> Value {
    json!({
        "name": name,
        "type": element.tag(),
        "elements": distance.elements,
        "l2": distance.l2,
        "relative_l2": distance.relative_l2(),
        "non_finite": distance.non_finite,
        "non_finite_mismatches": distance.mismatched,
        "ok": ok,
    })
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}, ", self.element.tag(), self.shape)?;
        let Self { distance, .. } = self;
        if let Some(expected) = &self.expected {
            return write!(f, "but the CPU gives {expected}: MISMATCH");
        }
        let [l2, relative, tolerance] = [distance.l2, distance.relative_l2(), self.tolerance].map(format_g);
        write!(f, "L2 = {l2}, relative L2 = {relative} (tolerance {tolerance})")?;
        match (distance.mismatched, distance.non_finite) {
            (0, 0) => {}
            (0, both) => write!(f, ", {both} NaN or infinite on both sides")?,
            (one, _) => write!(f, ", {one} NaN or infinite on one side only")?,
        }
        f.write_str(if self.passes() { ": ok" } else { ": MISMATCH" })
    }
}

/// Reports each output, and fails if any is past its tolerance.
pub fn outputs(
    actual: &[(String, Tensor)],
    reference: &[(String, Tensor)],
    tolerance: &Tolerance,
    report: &mut Report,
) -> Result<()> {
    let (mut combined, mut entries, mut failed) = (Distance::default(), Vec::new(), Vec::new());
    report.line("Compared with the CPU provider:");
    for ((name, actual), (_, reference)) in actual.iter().zip(reference) {
        let comparison = Comparison::new(actual, reference, tolerance);
        report.line(format_args!("{name}: {comparison}"));
        entries.push(comparison.json(name));
        failed.extend((!comparison.passes()).then_some(name.as_str()));
        combined += comparison.distance;
    }
    report.set("comparison", entries);
    report_combined(&combined, report);
    ensure!(failed.is_empty(), "Mismatch with the CPU provider in {}; --bisect finds the node", failed.join(", "));
    Ok(())
}

/// The last line of a comparison, which scripts parse.
pub fn report_combined(combined: &Distance, report: &mut Report) {
    let Distance { l2, elements, non_finite, .. } = *combined;
    report.line(format_args!(
        "Combined L2 (stacked diffs): {} (total_elems: {elements}, total_used_elems: {}, skipped_nonfinite: {non_finite})",
        format_g(l2),
        elements - non_finite
    ));
    report.set("combined_l2", l2);
}
