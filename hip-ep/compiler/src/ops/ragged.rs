//! Batches whose sequences follow each other without padding, as a serving engine gives them.

use hip_ep_ir::{Combine, DType, Expr, ScalarOp};

use super::indexing::take;
use crate::lower::{Result, Tensor, ensure};

/// An index that is outside every tensor, so that using it fails the run.
pub const NOWHERE: i64 = i32::MAX as i64;

/// All of it is `int32`. Layers that are given the same bounds share what is computed from them.
#[derive(Clone, Copy)]
pub struct Ragged<'b> {
    /// Each sequence's first token, and the end of its tokens.
    pub starts: Tensor<'b>,
    pub ends: Tensor<'b>,
    /// Each token's sequence, and its number in that. A token of no sequence has the sequence [`NOWHERE`].
    pub sequence: Tensor<'b>,
    pub offset: Tensor<'b>,
}

/// For each of `count` places, the last of the ascending `starts` that is not after it.
pub fn owners<'b>(starts: Tensor<'b>, count: &Expr) -> Tensor<'b> {
    let passed = starts.binary(ScalarOp::LessOrEqual, starts.b.counting(DType::I32, count).unsqueeze(1));
    passed.cast(DType::I32).reduce_last(Combine::Sum, 1) - 1
}

impl<'b> Ragged<'b> {
    /// `bounds` has each sequence's first token, and then the end of the last.
    pub fn new(bounds: Tensor<'b>, batch: &Expr, tokens: &Expr) -> Result<Self> {
        ensure!(bounds.dtype() == DType::I32, "the bounds of its sequences are {}", bounds.dtype());
        let bounds = bounds.expect_shape(&[batch + 1], "the bounds of the sequences");
        let owner = owners(bounds, tokens);
        let sequence = owner.at_least(0).and(owner.less(batch)).select(owner, NOWHERE).materialize();
        let starts = bounds.slice(0, 0, batch);
        let offset = (bounds.b.counting(DType::I32, tokens) - take(starts, 0, sequence)).materialize();
        Ok(Self { starts, ends: bounds.slice(0, 1, batch), sequence, offset })
    }

    /// For each token, the element of `x` that belongs to its sequence.
    pub fn spread(self, x: Tensor<'b>) -> Tensor<'b> {
        take(x, 0, self.sequence)
    }
}
