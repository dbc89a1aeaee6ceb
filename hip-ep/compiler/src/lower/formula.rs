//! Records arithmetic on scalars as a formula, for a primitive to apply.

use hip_ep_ir::{DType, Data, Formula, Op, Scalar, TensorType, Term, ValueId};

use super::{Builder, Decline, Result, Tensor, decline};

impl Builder {
    /// What `function` makes of scalars of these types. It may use maps and numbers, and no other tensor.
    pub(crate) fn formula<'b>(
        &'b self,
        arguments: &[DType],
        function: impl FnOnce(&[Tensor<'b>]) -> Vec<Tensor<'b>>,
    ) -> Result<Formula> {
        let (block, ()) = self.region(|| {
            let given: Vec<_> = arguments.iter().map(|&dtype| self.argument(TensorType::new(dtype, []))).collect();
            let results = function(&given);
            Ok((given, results, ()))
        })?;
        let values = block.arguments.iter().chain(block.nodes.iter().flat_map(|node| &node.outputs));
        let positions = |used: &[ValueId]| {
            let position = |value: &ValueId| values.clone().position(|known| known == value);
            let all: Option<Vec<usize>> = used.iter().map(position).collect();
            all.ok_or_else(|| Decline::unsupported("a formula uses a tensor"))
        };
        let mut terms: Vec<(DType, Term)> = arguments.iter().map(|&dtype| (dtype, Term::Argument)).collect();
        for node in &block.nodes {
            let dtype = self.with_type(node.outputs[0], |ty| ty.dtype);
            let number = if let Op::Constant(Data::Splat(element)) = &node.op {
                Scalar::decode(dtype, element, 0)
            } else {
                None
            };
            let term = match (&node.op, number) {
                (_, Some(number)) => Term::Literal(number),
                (&Op::Map(op), _) => Term::Map(op, positions(&node.inputs)?),
                (op, _) => decline!("a formula cannot hold a {}", op.name()),
            };
            terms.push((dtype, term));
        }
        Ok(Formula { terms, results: positions(&block.results)? })
    }
}
