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

        // With the first `wrong` nodes exposed the outputs are wrong, and with the first `right` they are right.
        let (mut wrong, mut right) = (0, nodes.len());
        while right - wrong > 1 {
            let middle = wrong.midpoint(right);
            let actual = self.exposing(&nodes[..middle], self.options)?;
            match self.first_departure(&self.outline.outputs, &actual, &reference) {
                Some(_) => wrong = middle,
                None => right = middle,
            }
        }
        let node = nodes[wrong];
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
