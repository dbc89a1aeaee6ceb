//! Estimates how long a launch takes, so that the runtime can divide one that would trip a watchdog.
//!
//! The rates follow the GPU's record, at shares of its peaks that keep this estimate above the simulator's for every
//! family of kernels. None was measured on a GPU.

use hip_ep_ir::{DType, Expr, Node, Op};

use super::Fused;

impl Fused<'_> {
    /// The operations of a product that a compute unit does in 100 cycles.
    fn product_rate(&self, dtype: DType) -> i64 {
        match dtype {
            _ if self.hardware().matrix.dtypes.contains(&dtype) => 30 * self.hardware().matrix.flops_per_cycle,
            _ if dtype.bits() == 64 => 200,
            _ => 3_000,
        }
    }

    /// A node's operations, and how many of them a compute unit does in 100 cycles.
    fn work(&self, node: &Node) -> Option<(Expr, i64)> {
        let operand = || self.ty(node.inputs[0]);
        let scalar_rate = || if operand().dtype.bits() == 64 { 40 } else { 600 };
        Some(match node.op {
            Op::Contract | Op::QuantizedContract { .. } | Op::Attention { .. } => {
                (self.flops_of(node)?, self.product_rate(operand().dtype))
            }
            // Each result reads and updates a column of the state.
            Op::Recurrence { .. } => (self.ty(node.outputs[0]).count() * &self.ty(node.inputs[1]).shape[2] * 6, 1_000),
            // Its steps wait for each other, so that few compute units may be at work.
            Op::Rnn { .. } => (self.flops_of(node)?, 200),
            // Of a row of 65,536, each key is compared 136 times.
            Op::Sort { .. } => (operand().count() * 136, 20),
            Op::Merge { .. } => (operand().count() * 24, 20),
            Op::Scan(_) => (operand().count(), 20),
            _ => (self.flops_of(node)?, scalar_rate()),
        })
    }

    /// `bytes` is what the launch moves. A GPU of unknown rates has no watchdog, and gets no estimate.
    pub(super) fn nanoseconds(&self, bytes: &Expr) -> Expr {
        let Some(chip) = self.hardware().chip else { return 0.into() };
        let cycles_per_microsecond = i64::from(chip.compute_units * chip.megahertz);
        let mut by_rate = std::collections::BTreeMap::<i64, Vec<Expr>>::new();
        for (operations, rate) in self.nodes().iter().filter_map(|node| self.work(node)) {
            by_rate.entry((rate * cycles_per_microsecond / 100_000).max(1)).or_default().push(operations);
        }
        let times = by_rate.into_iter().map(|(rate, operations)| Expr::sum(operations).div_floor(rate));
        Expr::sum(times.chain([bytes.div_floor(i64::from(chip.dram_rate / 2))]))
    }
}
