//! Chains of maps that have a cheaper spelling as a whole.

use hip_ep_ir::{DType, Expr, Node, Op, ScalarOp, ValueId};

use super::emitter::{Emitter, Local};
use super::scalar::literal;

impl<'g> Emitter<'_, 'g> {
    /// Computes `erf(x) + 1` or `erf(x / c) + 1`, the heart of Gelu, if that is what `node` ends.
    pub(super) fn erf_plus_one(&mut self, node: &Node, at: &[Expr]) -> Option<Local> {
        let dtype = self.fused.ty(node.outputs[0]).dtype;
        let (Op::Map(ScalarOp::Add), &[a, b]) = (&node.op, &node.inputs[..]) else { return None };
        let number = |value: ValueId| self.literal(value).map(|number| number.to_f64());
        let (erf, _) =
            [(a, b), (b, a)].into_iter().find(|&(_, one)| dtype != DType::F64 && number(one) == Some(1.0))?;
        let argument = self.operands(erf, ScalarOp::Erf)?[0];
        let quotient = self.operands(argument, ScalarOp::Div).and_then(|pair| Some((pair[0], 1.0 / number(pair[1])?)));
        let (x, factor) = quotient.filter(|(_, factor)| (*factor as f32).is_normal()).unwrap_or((argument, 1.0));
        let x = self.value(x, at);
        let text = format!("erf_plus_one({} * {})", x.text, literal(DType::F32, factor.into()));
        Some(self.define(dtype, x.varies, &text))
    }

    /// The operands of `value`, if this kernel computes it with `op`.
    fn operands(&self, value: ValueId, op: ScalarOp) -> Option<&'g [ValueId]> {
        self.fused.definitions.get(&value).filter(|node| node.op == Op::Map(op)).map(|node| &node.inputs[..])
    }
}
