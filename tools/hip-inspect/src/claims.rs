//! Which nodes of a plain model the provider takes, and why it declines the others.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use hip_ep_ir::Graph;
use serde::Serialize;

#[derive(Serialize)]
pub struct Claims {
    version: u32,
    node_count: usize,
    /// The nodes of each part that compiles as one.
    partitions: Vec<Vec<Node>>,
    declined: Vec<Node>,
}

#[derive(Serialize)]
struct Node {
    name: String,
    operator: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

impl Claims {
    pub fn new(graph: &Graph) -> Claims {
        let partition = hip_ep_compiler::partition(graph, &HashSet::new());
        let node = |position: usize, reason| {
            let node = &graph.body.nodes[position];
            Node { name: node.label.to_string(), operator: node.op.name().to_owned(), reason }
        };
        let partitions: Vec<Vec<_>> =
            partition.parts.iter().map(|part| part.iter().map(|&at| node(at, None)).collect()).collect();
        let declined: Vec<_> = partition.declined.into_iter().map(|(at, reason)| node(at, Some(reason))).collect();
        Claims {
            version: 1,
            node_count: partitions.iter().map(Vec::len).sum::<usize>() + declined.len(),
            partitions,
            declined,
        }
    }
}

impl fmt::Display for Claims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Nodes           : {}", self.node_count)?;
        writeln!(f, "Taken           : {}", self.node_count - self.declined.len())?;
        writeln!(f, "Declined        : {}", self.declined.len())?;
        writeln!(f, "\nPartitions ({}):", self.partitions.len())?;
        for (index, nodes) in self.partitions.iter().enumerate() {
            let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
            nodes.iter().for_each(|node| *counts.entry(&node.operator).or_default() += 1);
            let counts: Vec<_> = counts.iter().map(|(operator, count)| format!("{count} {operator}")).collect();
            writeln!(f, "  [{index}] {}", counts.join(", "))?;
        }
        if !self.declined.is_empty() {
            writeln!(f, "\nDeclined ({}):", self.declined.len())?;
        }
        for Node { name, operator, reason } in &self.declined {
            writeln!(f, "  '{name}' ({operator}): {}", reason.as_deref().unwrap_or_default())?;
        }
        Ok(())
    }
}
