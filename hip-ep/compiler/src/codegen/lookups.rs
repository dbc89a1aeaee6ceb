//! What a product's workgroup finds out about its group before it starts: the indices that depend on the group alone,
//! such as the number of an expert, and whether its sums are wanted at all.
//!
//! A gather by such an index is then a plain view, and what lies behind it can be fetched as it lies.

use hip_ep_ir::{Expr, Node, Op, ScalarOp, ValueId};

use super::Fused;
use super::emitter::Emitter;
use crate::analysis::source_coordinates;

/// They are the first index variables. The group is the next, in every function that the kernel has.
pub const MOST_LOOKUPS: usize = 2;

/// An element of a value, at coordinates in which variable 0 is the group.
type Element = (ValueId, Vec<Expr>);

#[derive(Default)]
pub struct Lookups {
    /// Whether the code being written runs whatever the data is.
    pub is_open: bool,
    /// Each index, with its limit.
    found: Vec<(Element, Expr)>,
}

impl<'k, 'g> Emitter<'k, 'g> {
    pub fn for_product(fused: &'k Fused<'g>) -> Self {
        let mut e = Self::new(fused);
        e.lookups.is_open = true;
        e.variables.extend((0..MOST_LOOKUPS).map(|number| format!("looked_up[{number}]")));
        e
    }

    /// The element behind any views of `value`, if it depends on no variable but `group`.
    fn of_group(&self, mut value: ValueId, at: &[Expr], group: usize) -> Option<Element> {
        let (mut at, shape) = (at.to_vec(), |value: ValueId| &self.fused.ty(value).shape);
        while let Some(Node { op: op @ (Op::Reshape | Op::Transpose(_) | Op::Refine | Op::View(_)), inputs, .. }) =
            self.fused.definitions.get(&value)
        {
            (at, value) = (source_coordinates(op, &at, shape(value), shape(inputs[0])), inputs[0]);
        }
        let renamed = vec![Expr::var(0, &self.fused.kernel.space[0]); group + 1];
        let is_own = at.iter().all(|at| at.vars() & !(1 << group) == 0);
        is_own.then(|| (value, at.iter().map(|at| at.at(&renamed)).collect()))
    }

    /// Where a gather reads its operand, if its one index depends on the group alone.
    pub fn looked_up(&mut self, gather: &Node, at: &[Expr]) -> Option<Vec<Expr>> {
        let (Op::Gather { index, limits }, &[_, given], true) = (&gather.op, &gather.inputs[..], self.lookups.is_open)
        else {
            return None;
        };
        let (lookup, found) = ((self.of_group(given, at, MOST_LOOKUPS)?, limits[0].clone()), &mut self.lookups.found);
        if !found.contains(&lookup) && found.len() < MOST_LOOKUPS {
            found.push(lookup.clone());
        }
        let at = [at, &[Expr::var(found.iter().position(|known| *known == lookup)?, &limits[0])]].concat();
        Some(index.iter().map(|expr| expr.at(&at)).collect())
    }

    /// The condition of the selections that alone use a product's results, if it depends on the group alone.
    fn guard(&self, product: &Node) -> Option<Element> {
        let is_result = |value: &ValueId| product.outputs.contains(value);
        let at = Expr::coordinates(&self.fused.kernel.space);
        let condition = |user: &Node| match (&user.op, &user.inputs[..]) {
            (Op::Map(ScalarOp::Select), [condition, _, other]) if !is_result(other) => {
                self.of_group(*condition, &at, 0)
            }
            _ => None,
        };
        let mut conditions = self.fused.nodes().iter().filter(|node| node.inputs.iter().any(is_result)).map(condition);
        let first = conditions.next()??;
        let is_stored = product.outputs.iter().any(|&output| self.fused.result(output).is_some());
        (!is_stored && conditions.all(|other| other.as_ref() == Some(&first))).then_some(first)
    }

    /// Writes `enter`, which looks the indices up and says whether the group's sums are wanted. Returns whether it
    /// reads memory.
    pub fn enter(&mut self, product: &Node) -> bool {
        let (Lookups { found, .. }, guard) = (std::mem::take(&mut self.lookups), self.guard(product));
        if !found.is_empty() {
            self.faults = true;
            self.text.insert_str(0, &format!("  Index looked_up[{}];\n", found.len()));
        }
        self.braces("auto enter = [&](Index g, Index) LAMBDA", ";", |e| {
            let g = [e.variable("g", &e.fused.kernel.space[0])];
            let text = |e: &mut Self, (value, at): &Element| {
                e.value(*value, &at.iter().map(|at| at.at(&g)).collect::<Vec<_>>()).text
            };
            for (number, (element, limit)) in found.iter().enumerate() {
                let (given, limit) = (text(e, element), e.index(limit));
                e.line(format!("looked_up[{number}] = checked_index<Index>({given}, {limit}, fault);"));
            }
            let is_wanted = guard.as_ref().map_or("true".into(), |guard| text(e, guard));
            e.line(format!("return {is_wanted};"));
        });
        !found.is_empty() || guard.is_some()
    }
}
