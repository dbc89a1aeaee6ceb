//! `--bisect`: finds the first node whose result departs from the CPU's.
//!
//! Every node's results are made outputs of the model, which shows a wrong operator in one run. It also keeps nodes
//! from fusing, so it can hide a fault of fusion. If it does, a binary search finds the node whose result must be
//! kept in memory for the model's outputs to come right.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use hip_ep_tools::model::{self, Node, Outline};
use hip_ep_tools::onnxruntime::{Feeds, Outputs, Runtime, SessionOptions};
use serde_json::{Value, json};

use crate::compare::{Comparison, Tolerance};
use crate::report::Report;

pub struct Bisection<'a> {
    pub runtime: &'a Runtime,
    pub options: &'a SessionOptions,
    pub model: &'a Path,
    pub outline: &'a Outline,
    pub feeds: &'a Feeds,
    pub tolerance: Tolerance,
}

impl Bisection<'_> {
    /// Fails, naming the node, if it finds one. `outputs_agree` is the verdict on the model as it is.
    pub fn run(&self, outputs_agree: bool, report: &mut Report) -> Result<()> {
        let nodes: Vec<&Node> = self.outline.nodes.iter().filter(|node| node.operator != "Constant").collect();
        ensure!(!nodes.is_empty(), "--bisect needs an .onnx model with nodes");
        let cpu = SessionOptions { provider: None, ..self.options.clone() };
        let reference = self.exposing(&nodes, &cpu).context("The CPU provider cannot give each node's result")?;
        let actual = self.exposing(&nodes, self.options).context("The provider cannot give each node's result")?;

        for node in &nodes {
            if let Some((name, comparison)) = self.first_departure(&node.outputs, &actual, &reference) {
                report.line(format_args!("First departing node: {}\n{name}: {comparison}", describe(node)));
                report.set("bisect", node_json(node, false, comparison.json(name)));
                bail!("Mismatch with the CPU provider, first at node {}", describe(node));
            }
        }
        if outputs_agree {
            report.line(format_args!("No node departs from the CPU provider, of {}", nodes.len()));
            report.set("bisect", Value::Null);
            return Ok(());
        }

        let is_wrong = |exposed: usize| {
            let actual = self.exposing(&nodes[..exposed], self.options)?;
            Ok(self.first_departure(&self.outline.outputs, &actual, &reference).is_some())
        };
        let Some(node) = last_wrong(nodes.len(), is_wrong)?.map(|position| nodes[position]) else {
            report.set("bisect", Value::Null);
            bail!("No node departs: the CPU provider's outputs change with its own fusions; compare with -o 0");
        };
        report.line(format_args!("First departing node: {}, and only when fused with what follows", describe(node)));
        report.set("bisect", node_json(node, true, Value::Null));
        bail!("Mismatch with the CPU provider, when node {} is fused", describe(node))
    }

    /// Runs the model with the results of `nodes` as further outputs.
    fn exposing(&self, nodes: &[&Node], options: &SessionOptions) -> Result<Outputs> {
        let values = nodes.iter().flat_map(|node| &node.outputs);
        let mut bytes = fs::read(self.model)?;
        bytes.extend(model::extra_outputs(
            values.filter(|name| !name.is_empty() && !self.outline.outputs.contains(name)),
        ));
        let path = std::path::absolute(self.model)?;
        // The dumps stay those of the model as it is.
        let mut options = options.clone();
        options.provider.iter_mut().for_each(|options| options.retain(|(key, _)| !key.contains("dump")));
        let mut session = self.runtime.session_from_bytes(&bytes, path.parent().unwrap_or(&path), &options)?;
        let mut outputs = session.run(self.feeds)?.0;
        outputs.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(outputs)
    }

    /// Values that are not tensors, such as sequences, are passed over.
    fn first_departure<'n>(
        &self,
        names: &'n [String],
        actual: &Outputs,
        reference: &Outputs,
    ) -> Option<(&'n str, Comparison)> {
        names.iter().find_map(|name| {
            let [actual, reference] = [actual, reference]
                .map(|outputs| outputs[outputs.binary_search_by(|(other, _)| other.cmp(name)).ok()?].1.as_ref().ok());
            let comparison = Comparison::new(actual?, reference?, &self.tolerance);
            (!comparison.passes()).then_some((name.as_str(), comparison))
        })
    }
}

/// A count that is wrong while the next is right, given that `right` is; `None` if zero is right already.
fn last_wrong(mut right: usize, is_wrong: impl Fn(usize) -> Result<bool>) -> Result<Option<usize>> {
    let mut wrong = 0;
    if !is_wrong(wrong)? {
        return Ok(None);
    }
    while right - wrong > 1 {
        let middle = wrong.midpoint(right);
        *(if is_wrong(middle)? { &mut wrong } else { &mut right }) = middle;
    }
    Ok(Some(wrong))
}

/// A node need not have a name, but its first result does.
fn describe(node: &Node) -> String {
    match (node.name.as_str(), node.outputs.first()) {
        ("", Some(output)) => format!("the {} that gives '{output}'", node.operator),
        (name, _) => format!("'{name}' ({})", node.operator),
    }
}

fn node_json(node: &Node, only_when_fused: bool, result: Value) -> Value {
    json!({"node": node.name, "operator": node.operator, "only_when_fused": only_when_fused, "result": result})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_finds_the_node_that_must_be_exposed() {
        for culprit in 0..9 {
            assert_eq!(last_wrong(9, |exposed| Ok(exposed <= culprit)).unwrap(), Some(culprit));
        }
        assert_eq!(last_wrong(9, |_| Ok(false)).unwrap(), None);
    }
}
