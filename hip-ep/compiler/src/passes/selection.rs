//! Finds the selections, such as `x[mask]`, whose rows are each computed alone and then scattered.
//!
//! A *row* tensor has the number of selected elements as one of its dimensions. If no element of one depends on another
//! row, or on the number of its own or of all, then the rows that were not selected can lie between them unnoticed.

use hip_ep_ir::{Combine, Data, Expr, Graph, Node, Op, ScalarOp, Symbol, ValueId};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::analysis::{is_rearrangement, source_coordinates, splat};
use crate::lower::EMPTY_AXIS;

/// Rows that were not selected cost as much as the others. So none may have more elements than this,
const WIDEST_ROW: i64 = 64;
/// or more than this many times those that the widest gather takes from outside.
const MOST_GROWTH: i64 = 4;

pub struct Selection {
    /// The position of the node that reads the count, and the symbol that it binds.
    pub read: (usize, Symbol),
    /// The `bool` vector.
    pub mask: ValueId,
    /// The offsets of its true elements, and one spare.
    pub offsets: ValueId,
    pub count: Expr,
    /// The first results of the gathers and scatters over its rows.
    pub indexed: Vec<ValueId>,
}

/// A graph's body, with what leads from a value or a symbol to its nodes.
struct Body<'g> {
    graph: &'g Graph,
    definitions: FxHashMap<ValueId, usize>,
    /// For each symbol, the positions of the nodes whose expressions or types have it, in order.
    mentions: FxHashMap<Symbol, Vec<usize>>,
}

fn symbols_in(graph: &Graph, node: &Node, found: &mut FxHashSet<Symbol>) {
    let shapes = node.inputs.iter().chain(&node.outputs).filter_map(|&value| graph[value].ty.as_tensor());
    found.extend(shapes.flat_map(|ty| &ty.shape).flat_map(Expr::symbols));
    found.extend(node.op.clone().exprs_mut().into_iter().flat_map(|expr| expr.symbols()));
    node.regions.iter().flat_map(|region| &region.nodes).for_each(|inner| symbols_in(graph, inner, found));
}

pub fn find(graph: &Graph) -> Vec<Selection> {
    let nodes = &graph.body.nodes;
    let reads: Vec<usize> = (0..nodes.len()).filter(|&at| matches!(nodes[at].op, Op::Read(_))).collect();
    if reads.is_empty() || nodes.iter().any(|node| matches!(node.op, Op::Onnx(_) | Op::Kernel(_))) {
        return Vec::new();
    }
    let mut body = Body { graph, definitions: FxHashMap::default(), mentions: FxHashMap::default() };
    for (position, node) in nodes.iter().enumerate() {
        body.definitions.extend(node.outputs.iter().map(|&output| (output, position)));
        let mut symbols = FxHashSet::default();
        symbols_in(graph, node, &mut symbols);
        symbols.into_iter().for_each(|symbol| body.mentions.entry(symbol).or_default().push(position));
    }
    let mut taken = FxHashSet::default();
    let selections = reads.into_iter().filter_map(|read| body.selection(read));
    selections.filter(|selection| selection.indexed.iter().all(|&value| taken.insert(value))).collect()
}

impl<'g> Body<'g> {
    fn definition(&self, value: ValueId) -> Option<&'g Node> {
        Some(&self.graph.body.nodes[*self.definitions.get(&value)?])
    }

    fn made_by(&self, value: ValueId, op: &Op) -> Option<&'g [ValueId]> {
        self.definition(value).filter(|node| node.op == *op).map(|node| &node.inputs[..])
    }

    fn mentioning(&self, symbol: Symbol) -> impl Iterator<Item = &'g Node> {
        self.mentions.get(&symbol).into_iter().flatten().map(|&position| &self.graph.body.nodes[position])
    }

    /// The selection whose count the node at `read` reads, as `ops/compact.rs` builds it.
    fn selection(&self, read: usize) -> Option<Selection> {
        let Node { op: Op::Read(symbols), inputs, .. } = &self.graph.body.nodes[read] else { return None };
        let &[given] = &symbols[..] else { return None };
        let ones = self.made_by(inputs[0], &Op::Reduce { combine: Combine::Sum, axes: 1 })?[0];
        let mask = self.made_by(ones, &Op::Map(ScalarOp::Cast))?[0];
        let symbol = match self.mentioning(given).map(|node| &node.op).collect::<Vec<_>>()[..] {
            [Op::Check { .. }, Op::Define(symbol, value)] if *value == given.into() => *symbol,
            _ => return None,
        };
        let count = Expr::from(symbol);
        let mut nodes = self.mentioning(symbol).skip_while(|node| !matches!(node.op, Op::Scatter { .. }));
        let offsets = nodes.next().filter(|node| self.is_compaction(node, ones, &count) == Some(true))?.outputs[0];

        let (numbers, indexed) = Default::default();
        let mut rows = Rows { body: self, symbol, offsets, numbers, indexed, widths: (1, 1) };
        nodes.try_for_each(|node| rows.admit(node))?;
        let is_result = |&result: &ValueId| rows.is_mentioned(&self.graph.tensor(result).shape);
        let (widest, gathered) = rows.widths;
        let is_cheap = widest <= WIDEST_ROW && widest <= gathered * MOST_GROWTH;
        (is_cheap && !self.graph.body.results.iter().any(is_result)).then_some(Selection {
            read: (read, given),
            mask,
            offsets,
            count,
            indexed: rows.indexed,
        })
    }

    /// Whether a scatter puts the offset of each 1 of `ones` at its rank among them, and that of each 0 at `count`.
    fn is_compaction(&self, node: &Node, ones: ValueId, count: &Expr) -> Option<bool> {
        let (Op::Scatter { combine: None, .. }, &[blank, offsets, places]) = (&node.op, &node.inputs[..]) else {
            return None;
        };
        let mask = self.definition(ones)?.inputs[0];
        let &[condition, ranks, spare] = self.made_by(places, &Op::Map(ScalarOp::Select))? else { return None };
        let &[sums, one] = self.made_by(ranks, &Op::Map(ScalarOp::Sub))? else { return None };
        let rows = self.made_by(self.made_by(sums, &Op::Reshape)?[0], &Op::Scan(Combine::Sum))?[0];
        let at = Expr::coordinates(&self.graph.tensor(mask).shape);
        Some(
            condition == mask
                && self.made_by(rows, &Op::Reshape)? == [ones]
                && splat(self.graph, one, |value| self.definition(value))? == 1.into()
                && self.element(offsets, &at)? == *at.first()?
                && self.element(spare, &at)?.symbols() == count.symbols()
                && self.graph.tensor(blank).shape == [count + 1],
        )
    }

    /// The element of `value` at `at`, if it is a function of its coordinates. Only how it depends on them matters, so
    /// a splat's is given as zero.
    fn element(&self, mut value: ValueId, at: &[Expr]) -> Option<Expr> {
        let mut at = at.to_vec();
        loop {
            let node = self.definition(value)?;
            (value, at) = match &node.op {
                Op::Iota(expr) => return Some(expr.at(&at)),
                Op::Constant(Data::Splat(_)) => return Some(0.into()),
                Op::Join(pieces) => {
                    let chosen = pieces.iter().position(|piece| !piece.condition.at(&at).is(0))?;
                    pieces[chosen].condition.at(&at).as_const()?;
                    (node.inputs[chosen], pieces[chosen].index.iter().map(|expr| expr.at(&at)).collect())
                }
                op if is_rearrangement(op) => {
                    let (result, source) = (self.graph.tensor(value), self.graph.tensor(node.inputs[0]));
                    (node.inputs[0], source_coordinates(op, &at, &result.shape, &source.shape))
                }
                _ => return None,
            };
        }
    }
}

/// The operand of a scatter whose values are positions along an axis of its target, and that axis.
pub fn leading_index(index: &[Expr], limits: &[Expr], space: &[Expr], target: &[Expr]) -> Option<(usize, usize)> {
    let variables = Expr::coordinates(&[space, limits].concat());
    (0..limits.len()).find_map(|operand| {
        let axis = index.iter().position(|expr| *expr == variables[space.len() + operand])?;
        let is_alone = index.iter().filter(|expr| expr.uses_var(space.len() + operand)).count() == 1;
        (is_alone && target[axis] == limits[operand]).then_some((operand, axis))
    })
}

/// The nodes of one selection, as far as they have been seen to keep its rows apart.
struct Rows<'b, 'g> {
    body: &'b Body<'g>,
    symbol: Symbol,
    offsets: ValueId,
    /// The values that hold the numbers of rows. They may serve only to index those same rows.
    numbers: FxHashSet<ValueId>,
    indexed: Vec<ValueId>,
    /// The most elements in a row, and in one that is gathered from outside.
    widths: (i64, i64),
}

impl Rows<'_, '_> {
    fn is_mentioned(&self, exprs: &[Expr]) -> bool {
        exprs.iter().any(|expr| expr.symbols().contains(&self.symbol))
    }

    fn shape(&self, value: ValueId) -> &[Expr] {
        &self.body.graph.tensor(value).shape
    }

    fn axis(&self, value: ValueId) -> Option<usize> {
        self.shape(value).iter().position(|size| *size == self.symbol.into())
    }

    /// Whether `index` is a place in the row `row` of `source`, or one that is the same for every row if it has none.
    fn stays(&self, source: ValueId, index: &[Expr], row: (usize, &Expr)) -> bool {
        let own = if source == self.offsets { Some(0) } else { self.axis(source) };
        index
            .iter()
            .enumerate()
            .all(|(axis, expr)| if Some(axis) == own { expr == row.1 } else { self.is_free(expr, row.0) })
    }

    fn is_free(&self, expr: &Expr, row_axis: usize) -> bool {
        !expr.uses_var(row_axis) && !self.is_mentioned(std::slice::from_ref(expr))
    }

    /// Gives `None` for a node that mixes rows, or depends on how many there are.
    fn admit(&mut self, node: &Node) -> Option<()> {
        // The rows that the node runs over are those of this value.
        let space = match &node.op {
            Op::Check { message, .. } => return message.ends_with(EMPTY_AXIS).then_some(()),
            Op::Scatter { .. } if node.outputs.len() == 1 => node.inputs[1],
            _ => *node.outputs.first()?,
        };
        let (shape, axis) = (self.shape(space).to_vec(), self.axis(space)?);
        let width = Expr::product(shape.iter().take(axis).chain(&shape[axis + 1..])).as_const()?;
        self.widths.0 = self.widths.0.max(width);
        let at = Expr::coordinates(&shape);
        let (row, has_numbers) = ((axis, &at[axis]), node.inputs.iter().any(|input| self.numbers.contains(input)));
        let is_apart = match &node.op {
            Op::Iota(expr) => {
                self.numbers.extend((!self.is_free(expr, axis)).then_some(space));
                true
            }
            Op::Join(pieces) => {
                self.numbers.extend(has_numbers.then_some(space));
                let mut pieces = pieces.iter().zip(&node.inputs);
                pieces.all(|(piece, &source)| {
                    self.is_free(&piece.condition, axis) && self.stays(source, &piece.index, row)
                })
            }
            op if is_rearrangement(op) => {
                self.numbers.extend(has_numbers.then_some(space));
                self.stays(node.inputs[0], &source_coordinates(op, &at, &shape, self.shape(node.inputs[0])), row)
            }
            Op::Map(_) | Op::Reduce { .. } => !has_numbers,
            Op::Scan(_) | Op::Sort { .. } => !has_numbers && axis == 0,
            Op::Gather { index, limits } | Op::Scatter { index, limits, .. } => {
                let (data, operands) = node.inputs.split_at(node.inputs.len() - limits.len());
                let mut variables = Expr::coordinates(&[&shape[..], limits].concat());
                for (position, &operand) in operands.iter().enumerate() {
                    if self.numbers.contains(&operand) {
                        let element = self.body.element(operand, &at)?;
                        if element == at[axis] && limits[position] == shape[axis] {
                            variables[shape.len() + position] = element;
                            continue;
                        }
                        self.is_free(&element, axis).then_some(())?;
                    }
                    (!self.is_mentioned(&limits[position..=position])).then_some(())?;
                }
                let (is_outside, is_scatter) = (self.axis(data[0]).is_none(), data.len() == 2);
                if is_outside && is_scatter {
                    leading_index(index, limits, &shape, self.shape(data[0]))?;
                } else if is_outside {
                    self.widths.1 = self.widths.1.max(width);
                }
                self.indexed.push(node.outputs[0]);
                let index: Vec<Expr> = index.iter().map(|expr| expr.at(&variables)).collect();
                !data.iter().any(|value| self.numbers.contains(value)) && self.stays(data[0], &index, row)
            }
            _ => false,
        };
        is_apart.then_some(())
    }
}
