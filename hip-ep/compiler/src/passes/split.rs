//! Splits a reduction of a few very long rows in two, since one workgroup takes a whole row.

use hip_ep_ir::{Expr, Graph, Op, Piece, TensorType};

use super::rewrite::rewrite;

const MOST_ROWS: i64 = 16;
const SHORTEST_ROW: i64 = 1 << 16;
const PARTS: i64 = 128;

pub fn run(graph: &mut Graph) {
    rewrite(graph, |r, node| {
        let Op::Reduce { combine, axes } = node.op else { return None };
        let (source, result) = (r.graph.tensor(node.inputs[0]).clone(), r.graph.tensor(node.outputs[0]).clone());
        let (rows, length) = (result.count().as_const()?, Expr::product(&source.shape[result.rank()..]));
        // A dynamic length is taken to be long if it spans a whole tensor of several dimensions.
        if rows > MOST_ROWS || length.as_const().map_or(rows > 1 || axes < 2, |length| length < SHORTEST_ROW) {
            return None;
        }
        let with = |sizes: &[Expr]| TensorType::new(source.dtype, [&result.shape, sizes].concat());
        let flat = r.insert(Op::Reshape, &node.inputs, with(std::slice::from_ref(&length)));
        let parted = with(&[PARTS.into(), length.div_ceil(8 * PARTS) * 8]);
        let at = Expr::coordinates(&parted.shape);
        let (row, part) = at.split_at(result.rank());
        let position = Expr::offset(part, &parted.shape[result.rank()..]);
        let pieces = vec![
            Piece { condition: position.less_than(length), index: [row, &[position]].concat() },
            Piece { condition: 1.into(), index: Vec::new() },
        ];
        let identity = r.filled(source.dtype, combine.identity(source.dtype), &[]);
        let padded = r.insert(Op::Join(pieces), &[flat, identity], parted);
        let partial = r.insert(Op::Reduce { combine, axes: 1 }, &[padded], with(&[PARTS.into()]));
        Some(r.insert(Op::Reduce { combine, axes: 1 }, &[partial], result))
    });
}
