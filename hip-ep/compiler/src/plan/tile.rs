//! The parts of an LDS layout that products and attention share.

use serde::Serialize;

/// Tiles move in chunks of this many bytes.
pub const CHUNK_BYTES: i64 = 16;

/// One operand's tile, and how threads share its chunks.
#[derive(Clone, Copy, Serialize)]
pub struct Tile {
    pub rows: i64,
    pub row_bytes: i64,
    pub threads: i64,
    /// Whether neighbouring threads take neighbouring rows, not neighbouring chunks.
    pub across: bool,
    /// Unless zero, its rows lie in an order that gives a thread the sums of so many neighbouring columns.
    pub run: i64,
}

impl Tile {
    pub fn bytes(&self) -> i64 {
        self.rows * self.row_bytes
    }

    /// The chunks that each thread brings.
    pub fn turns(&self) -> i64 {
        self.bytes() / CHUNK_BYTES / self.threads
    }

    pub fn is_even(&self) -> bool {
        self.bytes() / CHUNK_BYTES % self.threads == 0 && self.threads % (self.row_bytes / CHUNK_BYTES) == 0
    }
}

/// How a finished tile passes through LDS.
#[derive(Clone, Copy, Serialize)]
pub struct Epilogue {
    /// Of one pass.
    pub rows: i64,
    pub columns: i64,
    /// The elements from one row to the next, which keeps rows in different banks.
    pub pitch: i64,
    pub passes: i64,
    /// The partial sums of each result, from waves that share the depth.
    pub slices: i64,
    pub threads: i64,
    /// The neighbouring results that make an item, and the items that a thread takes at once.
    pub vector: i64,
    pub batch: i64,
}

impl Epilogue {
    pub fn new([block_m, block_n]: [i64; 2], rows: i64, threads: i64, vector: i64) -> Self {
        Self {
            rows,
            columns: block_n,
            pitch: block_n + 8,
            passes: block_m / rows,
            slices: 1,
            threads,
            vector,
            batch: 1,
        }
    }

    /// The largest batch, up to `most`, that divides each thread's items.
    pub fn largest_batch(&self, most: i64) -> i64 {
        let items = self.rows * (self.columns / self.vector);
        (2..=most).rfind(|batch| items % (batch * self.threads) == 0).unwrap_or(1)
    }

    pub fn bytes(&self, accumulator_bytes: i64) -> i64 {
        self.slices * self.rows * self.pitch * accumulator_bytes
    }
}
