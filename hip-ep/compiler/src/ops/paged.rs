//! `PagedAttention`: sequences without padding, over a cache in pages that a table deals out to them.
//!
//! Each sequence's tokens are cut into tiles, and a tile is one batch entry of ordinary attention, whose kernel looks
//! up the page of each key. The host knows only how many tokens and sequences there are, and never waits.

use hip_ep_ir::{DType, Expr, Op};

use super::attend::{Attend, merge_heads};
use super::group_query::projections;
use super::indexing::take;
use super::ragged::{NOWHERE, Ragged, owners};
use super::rotary::rotate;
use super::{Family, Lowered};
use crate::lower::{Onnx, Result, Tensor, decline, ensure};
use crate::plan::attention::USUAL_BLOCK_M;

pub const OPERATORS: Family = &[("com.microsoft::PagedAttention", paged_attention)];

/// All of it is `int32`.
struct Tiles<'b> {
    /// The sequence of each tile.
    sequence: Tensor<'b>,
    /// The token of each row, `[tiles, height]`, and whether it is one of the tile's own.
    tokens: Tensor<'b>,
    is_filled: Tensor<'b>,
    /// The row of each token.
    rows: Tensor<'b>,
}

impl<'b> Tiles<'b> {
    fn new(ragged: Ragged<'b>, tallest: i64) -> Self {
        let (b, batch, tokens) = (ragged.starts.b, ragged.starts.count(), ragged.sequence.count());
        let height = b.named((&tokens - &batch + 1).minimum(tallest).maximum(1));
        // One spare tile for each sequence lets each start on a tile of its own, with no running sum.
        let spare = height.differs(1);
        let count = b.named(tokens.div_floor(&height) + &batch * &spare);
        let firsts = (ragged.starts / &height + b.counting(DType::I32, &batch) * &spare).materialize();
        let sequence = owners(firsts, &count).max(0).materialize();
        let skipped = (b.counting(DType::I32, &count) - take(firsts, 0, sequence)) * &height;
        let wanted = (take(ragged.starts, 0, sequence) + skipped).unsqueeze(1) + b.counting(DType::I32, &height);
        let is_filled = wanted.less(take(ragged.ends, 0, sequence).unsqueeze(1));
        let rows = (ragged.spread(firsts) * &height + ragged.offset).materialize();
        Self { sequence, tokens: is_filled.select(wanted, 0).materialize(), is_filled, rows }
    }
}

/// One of the two caches, `[pages, page size, key heads, size]`.
#[derive(Clone, Copy)]
struct Cache<'b> {
    pages: Tensor<'b>,
    /// If it is quantised. It broadcasts to `[key heads, 1, size]`.
    scale: Option<Tensor<'b>>,
}

impl<'b> Cache<'b> {
    /// `which` is 0 for the keys and 1 for the values. `new` is `[1, key heads, tokens, size]`.
    fn new(n: &Onnx<'_, 'b>, which: usize, new: Tensor<'b>) -> Result<Self> {
        let (letter, [count, page_size, ..]) = (["k", "v"][which], n.input(3)?.dims::<4>()?);
        let (pages, stated) = (n.input(3 + which)?, n.string(&format!("{letter}_cache_dtype"), "")?);
        ensure!(!["int4", "float4e2m1"].contains(&stated), "a cache of {stated} is not supported");
        let pages = pages.expect_shape(&[count, page_size, new.dim(1), new.dim(3)], "the cache");
        let shape = match n.choice(&format!("{letter}_quant_type"), &["NONE", "PER_TENSOR", "PER_CHANNEL"])? {
            "NONE" => return Ok(Self { pages, scale: None }),
            "PER_TENSOR" => Vec::new(),
            _ => vec![new.dim(1), 1.into(), new.dim(3)],
        };
        ensure!([DType::I8, DType::F8E4M3].contains(&pages.dtype()), "a quantised cache holds {}", pages.dtype());
        let scale = n.input(14 + which)?;
        n.b.same(&scale.count(), &Expr::product(&shape), "the given and the needed number of a cache's scales");
        Ok(Self { pages, scale: Some(scale.reshape(&shape)) })
    }

    fn encoded(self, x: Tensor<'b>) -> Tensor<'b> {
        match self.scale.map(|scale| x.cast(DType::F32) / scale) {
            Some(steps) if self.pages.dtype() == DType::I8 => steps.round().clamp(-128, 127).cast(DType::I8),
            Some(steps) => steps.cast(self.pages.dtype()),
            None => x,
        }
    }

    /// What each row of `table` lists, as `[rows, key heads, keys, size]`.
    fn listed(self, table: Tensor<'b>, dtype: DType) -> Result<Tensor<'b>> {
        let ([count, page_size, heads, size], [rows, columns]) = (self.pages.dims()?, table.dims()?);
        let shape = [rows, heads, table.b.named(columns * &page_size), size];
        let page = table.view(&shape, |at| vec![at[0].clone(), at[2].div_floor(&page_size)]);
        let stored = self.pages.gather(&shape, &[(page, count)], |at, page| {
            vec![page[0].clone(), at[2].modulo(&page_size), at[1].clone(), at[3].clone()]
        });
        Ok(self.scale.map_or(stored, |scale| (stored.cast(DType::F32) * scale).narrowed(dtype)))
    }
}

/// `x` with the rotary embedding of each token's position.
fn embedded<'b>(n: &Onnx<'_, 'b>, x: Tensor<'b>, positions: Tensor<'b>) -> Result<Tensor<'b>> {
    let (tables, interleaved) = ([n.optional(8), n.optional(9)], n.flag("rotary_interleaved", false)?);
    ensure!(n.int("rotary_offset", 0)? == 0, "an offset of the rotary embedding is not supported");
    match tables {
        _ if !n.flag("do_rotary", false)? => Ok(x),
        [Some(cos), Some(sin)] => rotate(x, [cos, sin].map(|all| take(all, 0, positions.unsqueeze(0))), interleaved),
        _ => decline!("its rotary embedding lacks a cache"),
    }
}

fn paged_attention<'b>(n: &Onnx<'_, 'b>) -> Lowered<'b> {
    let is_latent = n.string("kv_cache_layout", "SEPARATE")? != "SEPARATE" || n.int("v_head_size", 0)? != 0;
    ensure!(!is_latent, "a latent cache is not supported");
    ensure!(n.optional(10).is_none(), "slot_mapping is not supported");
    // It only bounds the lengths, for a host that must size its launches by them.
    n.optional(16);
    let [q, k, v] = projections(n, [0, 1, 2].map(|position| Some(n.optional(position)?.unsqueeze(0))), 12)?;
    let ([_, heads, tokens, size], [batch, _]) = (q.dims()?, n.input(7)?.dims()?);
    let widest = Op::widest_head(DType::F32);
    ensure!(size.as_const().is_some_and(|size| size <= widest), "its heads need a fixed size of up to {widest}");
    let [k, v] = [k, v].map(|x| x.expect_shape(&[1.into(), k.dim(1), tokens.clone(), size.clone()], "the keys"));

    let ragged = Ragged::new(n.input(5)?, &batch, &tokens)?;
    let pasts = n.input(6)?.expect_shape(std::slice::from_ref(&batch), "the past lengths");
    let past = ragged.spread(pasts);
    let positions = past.at_least(0).select(past + ragged.offset, NOWHERE).materialize();
    let (q, k) = (embedded(n, q, positions)?, embedded(n, k, positions)?);

    let caches = [Cache::new(n, 0, k)?, Cache::new(n, 1, v)?];
    let [count, page_size, ..] = caches[0].pages.dims::<4>()?;
    let table = n.input(7)?.at_least(0).select(n.input(7)?, NOWHERE);
    let entry = [(ragged.sequence, batch), (positions / &page_size, table.dim(1))];
    let pages = table.gather(&positions.shape(), &entry, |_, entry| entry.to_vec()).materialize();
    let places = (positions - positions / &page_size * &page_size).materialize();
    let written = Tensor::scatter(
        &caches.map(|cache| cache.pages),
        &[caches[0].encoded(k), caches[1].encoded(v)],
        None,
        &[(pages.unsqueeze(1), count), (places.unsqueeze(1), page_size)],
        |at, slot| vec![slot[0].clone(), slot[1].clone(), at[1].clone(), at[3].clone()],
    );

    let tiles = Tiles::new(ragged, USUAL_BLOCK_M / heads.div_floor(k.dim(1)).eval(&[]).max(1));
    let table = take(table, 0, tiles.sequence).materialize();
    let listed = |which: usize| Cache { pages: written[which], ..caches[which] }.listed(table, q.dtype());
    let queries = take(q.pick(0, 0), 1, tiles.tokens).move_axis(1, 0);
    let mut attend = Attend::new(n, queries, listed(0)?, listed(1)?)?;
    (attend.softcap, attend.cached, attend.zero_hidden) = (n.float("softcap", 0.0)?, true, true);
    attend.sink = n.optional(11).map(|sink| sink.expect_shape(std::slice::from_ref(&heads), "the sinks"));
    let ends = match n.flag("is_causal", true)? {
        true => positions + 1,
        false => ragged.spread(pasts + ragged.ends - ragged.starts),
    };
    attend.hide_from(tiles.is_filled.select(take(ends, 0, tiles.tokens), 0).materialize());
    if let window @ 1.. = n.int("local_window_size", -1)?.min(1 << 30) {
        attend.hide_before(take(positions, 0, tiles.tokens).materialize() + (1 - window));
    }
    let y = merge_heads(attend.output()?);
    Ok(vec![take(y.reshape(&[tiles.tokens.count(), y.dim(2)]), 0, tiles.rows), written[0], written[1]])
}
