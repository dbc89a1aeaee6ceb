//! The primitives that every ONNX operator lowers to.
//!
//! In index expressions, variable `i<k>` is coordinate `k` of the result unless an operator says otherwise.

use crate::names::named_enum;
use crate::{DType, Data, Expr, Formula, OnnxOp, Scalar, Symbol};

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    Onnx(OnnxOp),
    Constant(Data),
    /// A tensor whose every element is this expression of its coordinates.
    Iota(Expr),
    /// Applies a scalar function to operands that all have the result's shape.
    Map(ScalarOp),

    /// The operand's elements in row-major order, in a new shape.
    Reshape,
    /// Result dimension `k` is operand dimension `permutation[k]`.
    Transpose(Vec<usize>),
    /// The operand itself, with dimensions restated as others that an earlier check has shown equal.
    Refine,
    /// `result[i] = operand[index(i)]`: slices, broadcasts and windows.
    View(Vec<Expr>),
    /// One piece per operand; each element comes from the first piece whose condition holds, else from the last.
    Join(Vec<Piece>),
    /// A view of operand 0 whose index also uses data. The other operands are integers in the result's shape;
    /// the value of operand `1 + k` is variable `i<rank + k>`, and ranges over `limits[k]`. A negative value counts
    /// from the end, and one out of range fails the run.
    Gather {
        index: Vec<Expr>,
        limits: Vec<Expr>,
    },
    /// The operand, held in memory in row-major order. On constants this packs weights once, at load.
    Materialize,

    /// Folds the last `axes` dimensions away.
    Reduce {
        combine: Combine,
        axes: usize,
    },
    /// Folds each element of a matrix with all before it in its row.
    Scan(Combine),
    /// For each row of a matrix, the `int32` positions of its elements in sorted order. Equal elements keep their
    /// order, and NaN counts as the largest.
    Sort {
        descending: bool,
    },
    /// The same for rows whose stretches of `run` elements are sorted already. Only each two of them are merged.
    Merge {
        descending: bool,
        run: Expr,
    },
    /// From `candidates[g, n]` and `conflicts[g, n, n]`, which of the candidates are kept. One at `j` is, unless one
    /// at `i < j` is kept and `conflicts[g, i, j]` holds. All are `bool`, and `n` is at most [`Op::MOST_CANDIDATES`].
    Suppress,
    /// `result[g, m, n] = Σ a[g, m, k] · b[g, n, k]`. With two results, the columns are dealt out to them in turn.
    /// Halves may yield `float32`. Bytes, each operand signed or not, yield `int32`.
    Contract,
    /// A contraction of `a[g, m, k]` with the weights `(q - zeros[g, n, k / block]) · scales[g, n, k / block]`.
    /// The operands are `a`, `words`, `scales` and `zeros`. `words[g, n, ·]` is `uint32` and holds the `q` of
    /// `bits` bits each: the even ones of a word in its low half and the odd ones in its high half, lowest first.
    /// A row of words is a multiple of 16 bytes. `zeros` is `uint8`, or of the type of `a`.
    QuantizedContract {
        bits: u32,
        block: u32,
        /// Whether the model lets a `float32` `a` be rounded to a half type.
        relaxed: bool,
        /// Whether each `q` is a `float4e2m1` and not an integer. The zero points are then 0.
        floats: bool,
    },
    /// `result[n, y, x, c] = Σ image[n, p, q, c] · weights[i, j, c]`, where the two windows give `p` from `y` and `i`,
    /// and `q` from `x` and `j`. Outside the image are zeros. The weights have a fixed shape.
    Depthwise([Window; 2]),
    /// Softmax attention. The operands are `q[g, m, d]`, `k[g, n, d]` and `v[g, n, e]` of a half type or `float32`;
    /// a `float32` `bias[g, m, n]`; and per query, in `[g, m]`, the `int32` first key and end of the keys that it sees, and a
    /// `float32` logit that takes part in the softmax without a value. A query that sees no key yields zeros.
    ///
    /// The keys are dealt out to `s` parts. The results are each part's output, `[g·s, m, e]`, and the logarithm
    /// of its softmax's denominator, `[g·s, m]`.
    Attention {
        scale: f32,
        /// If not zero, scaled scores become `softcap · tanh(score / softcap)` before the bias.
        softcap: f32,
        /// Whether a softmax that is NaN, as when the bias hides every key, yields zeros.
        zero_nan: bool,
        /// The most keys that a group's queries see between them, if the host knows. Only counts of work use it.
        seen: Option<Expr>,
    },
    /// Linear attention, computed in `float32`. The operands are `q[h, t·r, k]`, `key[h, t, k]`, `value[h, t, v]`, the
    /// `float32` logarithm of the decay `[h, t, k or 1]` and rate `[h, t, 1]`, and the first states `[g, k, v]`. For
    /// each token a state decays and gains `key ⊗ value`, or with `delta`, `key ⊗ rate · (value - keyᵀ · state)`; then
    /// each of the token's `r` queries reads it. The results are those readings, `[h, t·r, v]`, and the last states,
    /// in any shape that holds them.
    ///
    /// Without a seventh operand `g` is `h`. That one holds the `int32` bounds of `s` sequences among the tokens,
    /// `[s + 1]`, and then `g` is `s·h`.
    Recurrence {
        delta: bool,
        /// Whether the states are `[g, v, k]` instead.
        transposed: bool,
    },
    /// A recurrent layer of a fixed number of units, `h`. The operands are `weights[d, gates, h, h]`, the first
    /// `float32` states, each `[d, b, h]`, and any number of givens, each `[t, d, b, h]`. The results are the `float32`
    /// output of every step, `[t, d, b, h]`, and the last states.
    Rnn {
        /// The directions from this one on go from the last step to the first.
        first_backward: usize,
        /// What a step does, in order.
        phases: Vec<Phase>,
    },
    /// Copies of tensors with some elements replaced, or combined with new ones. The operands are one tensor for
    /// each result, as many updates, which all have one shape, and integers in that shape. The update at `i` goes
    /// to `index(i)`, which uses the integers as a gather does; one that is out of range goes nowhere.
    Scatter {
        index: Vec<Expr>,
        limits: Vec<Expr>,
        combine: Option<Combine>,
    },

    /// Fails the run with `message` unless `condition` is non-zero. Each `{}` shows the next of `values`.
    Check {
        condition: Expr,
        message: String,
        values: Vec<Expr>,
    },
    /// Binds one symbol to each element of an integer or boolean operand, which makes the host wait for it.
    Read(Vec<Symbol>),
    /// Names an expression, to keep those built on it short.
    Define(Symbol, Expr),
    /// Binds the symbol to the next of this node's own stream of random 64-bit numbers. With a seed, the stream is
    /// the same each time that the model is opened.
    Draw {
        symbol: Symbol,
        seed: Option<i64>,
    },
    /// Runs region 0 if `condition` is non-zero, else region 1, and yields that region's results.
    If {
        condition: Expr,
        symbols: Vec<MergedSymbol>,
    },
    /// Runs its region while `condition` is non-zero. Operands start the region's arguments, and the region's
    /// results replace them. The results are their last values; `symbols` keep theirs too.
    While {
        condition: Expr,
        symbols: Vec<LoopSymbol>,
    },

    /// Fused primitives. The region's arguments stand for the operands and it uses no other outer value.
    Kernel(Kernel),
}

impl Op {
    pub const MOST_CANDIDATES: i64 = 1024;

    /// The widest head that attention takes in this type. For some types there is none.
    pub fn widest_head(dtype: DType) -> i64 {
        match dtype {
            DType::F16 | DType::BF16 => 256,
            DType::F32 => 512,
            _ => 0,
        }
    }

    pub fn is_depthwise_type(dtype: DType) -> bool {
        matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64 | DType::I32)
    }

    /// The name in MLIR text, after the dialect's.
    pub fn name(&self) -> &str {
        match self {
            Self::Onnx(onnx) => &onnx.name,
            Self::Constant(_) => "constant",
            Self::Iota(_) => "iota",
            Self::Map(_) => "map",
            Self::Reshape => "reshape",
            Self::Transpose(_) => "transpose",
            Self::Refine => "refine",
            Self::View(_) => "view",
            Self::Join(_) => "join",
            Self::Gather { .. } => "gather",
            Self::Materialize => "materialize",
            Self::Reduce { .. } => "reduce",
            Self::Scan(_) => "scan",
            Self::Sort { .. } => "sort",
            Self::Merge { .. } => "merge",
            Self::Suppress => "suppress",
            Self::Contract => "contract",
            Self::QuantizedContract { .. } => "quantized_contract",
            Self::Depthwise(_) => "depthwise",
            Self::Attention { .. } => "attention",
            Self::Recurrence { .. } => "recurrence",
            Self::Rnn { .. } => "rnn",
            Self::Scatter { .. } => "scatter",
            Self::Check { .. } => "check",
            Self::Read(_) => "read",
            Self::Define(..) => "define",
            Self::Draw { .. } => "draw",
            Self::If { .. } => "if",
            Self::While { .. } => "while",
            Self::Kernel(_) => "kernel",
        }
    }

    /// Whether it has a loop of its own, around which a kernel of the kind [`KernelKind::Anchored`] is built.
    pub fn is_anchor(&self) -> bool {
        self.is_contraction()
            || matches!(self, Self::Attention { .. } | Self::Recurrence { .. } | Self::Scan(_))
            || matches!(self, Self::Depthwise(_) | Self::Rnn { .. })
            || self.is_sealed()
    }

    /// Whether it is an anchor whose results go straight to memory, with no epilogue.
    pub fn is_sealed(&self) -> bool {
        matches!(self, Self::Scatter { .. } | Self::Sort { .. } | Self::Merge { .. } | Self::Suppress)
    }

    pub fn is_contraction(&self) -> bool {
        matches!(self, Self::Contract | Self::QuantizedContract { .. })
    }

    /// Every expression that the operator holds.
    pub fn exprs_mut(&mut self) -> Vec<&mut Expr> {
        match self {
            Self::Iota(expr) | Self::Define(_, expr) | Self::Merge { run: expr, .. } => vec![expr],
            Self::Attention { seen, .. } => seen.iter_mut().collect(),
            Self::View(index) => index.iter_mut().collect(),
            Self::Join(pieces) => {
                pieces.iter_mut().flat_map(|piece| piece.index.iter_mut().chain([&mut piece.condition])).collect()
            }
            Self::Gather { index, limits } | Self::Scatter { index, limits, .. } => {
                index.iter_mut().chain(limits).collect()
            }
            Self::Depthwise(windows) => windows.iter_mut().map(|window| &mut window.before).collect(),
            Self::Check { condition, values, .. } => values.iter_mut().chain([condition]).collect(),
            Self::If { condition, symbols } => {
                symbols.iter_mut().flat_map(|merged| &mut merged.values).chain([condition]).collect()
            }
            Self::While { condition, symbols } => {
                symbols.iter_mut().flat_map(|state| [&mut state.first, &mut state.next]).chain([condition]).collect()
            }
            Self::Kernel(kernel) => {
                let stores =
                    kernel.stores.iter_mut().flat_map(|store| store.home.iter_mut().chain([&mut store.layout]));
                stores.chain(&mut kernel.space).chain(&mut kernel.layouts).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// One source of a [`Op::Join`]. Its index need only be in range where it is chosen.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    pub condition: Expr,
    pub index: Vec<Expr>,
}

/// Along one axis of an [`Op::Depthwise`], tap `i` of output `y` is at `y · stride + i · dilation - before`.
#[derive(Clone, Debug, PartialEq)]
pub struct Window {
    pub stride: i64,
    pub dilation: i64,
    pub before: Expr,
}

/// A part of a step of an [`Op::Rnn`].
#[derive(Clone, Debug, PartialEq)]
pub struct Phase {
    /// How many of the gates are its own. The sum of one, for unit `i`, is `Σ weights[d, gate, i, k] · state[d, b, k]`,
    /// with the first of the states.
    pub gates: usize,
    /// From a unit's givens, sums and states, the states for the next phase. The last also yields the output.
    pub update: Formula,
}

/// A size that depends on which branch ran.
#[derive(Clone, Debug, PartialEq)]
pub struct MergedSymbol {
    pub symbol: Symbol,
    /// Its value after each of the two regions.
    pub values: [Expr; 2],
}

/// A size that changes from one turn of a loop to the next.
#[derive(Clone, Debug, PartialEq)]
pub struct LoopSymbol {
    pub symbol: Symbol,
    pub first: Expr,
    /// Evaluated at the end of a turn, before any of the loop's symbols changes.
    pub next: Expr,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Kernel {
    pub kind: KernelKind,
    /// The extents of the kernel's variables.
    pub space: Vec<Expr>,
    /// For each operand, the offset in its buffer of the element at coordinates `i0, i1, …`.
    pub layouts: Vec<Expr>,
    /// How each result is written.
    pub stores: Vec<Store>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Store {
    /// The coordinates of the element that a point of the kernel's space writes; variables are the kernel's.
    pub home: Vec<Expr>,
    /// The offset in the result's buffer of the element at coordinates `i0, i1, …`.
    pub layout: Expr,
}

named_enum! {
    KernelKind {
        /// One variable, over all elements.
        Pointwise = "pointwise",
        /// Two variables, row and column; reductions run along the columns.
        Rows = "rows",
        /// Built around one primitive with a loop of its own; the variables are its first result's coordinates.
        Anchored = "anchored",
    }
}

named_enum! {
    /// An associative way to fold elements. `Max` and `Min` propagate NaN.
    Combine {
        Sum = "sum",
        Product = "product",
        Max = "max",
        Min = "min",
    }
}

impl Combine {
    pub fn op(self) -> ScalarOp {
        match self {
            Self::Sum => ScalarOp::Add,
            Self::Product => ScalarOp::Mul,
            Self::Max => ScalarOp::Max,
            Self::Min => ScalarOp::Min,
        }
    }

    /// The result of folding no elements.
    pub fn identity(self, dtype: DType) -> Scalar {
        let largest = (u64::MAX >> (64 - dtype.bits() + u32::from(dtype.is_signed_integer()))) as i64;
        match self {
            Self::Sum => 0.into(),
            Self::Product => 1.into(),
            Self::Max if dtype.is_float() => f64::NEG_INFINITY.into(),
            Self::Min if dtype.is_float() => f64::INFINITY.into(),
            Self::Max => if dtype.is_signed_integer() { !largest } else { 0 }.into(),
            Self::Min => largest.into(),
        }
    }
}

named_enum! {
    /// A function of scalars. Half floats compute in `float32` and round only when stored or cast. No two functions
    /// are contracted into one.
    ScalarOp {
        /// Converts to the result's type, rounding to it.
        Cast = "cast",
        /// Converts `float32` to a half type without asking for the rounding.
        Narrow = "narrow",
        /// Rounds `float32` to a half type, and fails the run if that is `float16` and the value is past its range.
        Demote = "demote",
        /// Reads the same bits as another type of the same width, or those of a 4-bit float as `uint8`.
        Bitcast = "bitcast",
        Neg = "neg",
        Abs = "abs",
        /// Logical on booleans, bitwise on integers, as are `And`, `Or` and `Xor`.
        Not = "not",
        Floor = "floor",
        Ceil = "ceil",
        /// To nearest, ties to even.
        Round = "round",
        Sqrt = "sqrt",
        Exp = "exp",
        Expm1 = "expm1",
        Log = "log",
        Log1p = "log1p",
        Sin = "sin",
        Cos = "cos",
        Tan = "tan",
        Asin = "asin",
        Acos = "acos",
        Atan = "atan",
        Sinh = "sinh",
        Cosh = "cosh",
        Tanh = "tanh",
        Asinh = "asinh",
        Acosh = "acosh",
        Atanh = "atanh",
        Erf = "erf",
        /// `erf(x) + 1` in `float32`, the heart of Gelu, which has a shorter formula than `erf`.
        ErfPlusOne = "erf_plus_one",
        Add = "add",
        Sub = "sub",
        Mul = "mul",
        /// Integers truncate towards zero.
        Div = "div",
        /// The remainder with the dividend's sign.
        Rem = "rem",
        Pow = "pow",
        /// Propagates NaN, as does `Min`.
        Max = "max",
        Min = "min",
        And = "and",
        Or = "or",
        Xor = "xor",
        /// Shifting by the type's width or more shifts every bit out.
        ShiftLeft = "shift_left",
        ShiftRight = "shift_right",
        Equal = "equal",
        Less = "less",
        LessOrEqual = "less_or_equal",
        /// `operand 0 ? operand 1 : operand 2`.
        Select = "select",
        /// The same, but a scatter that works in place on this leaves operand 1 as it is.
        SelectOrKeep = "select_or_keep",
        /// `round(operand 0 / operand 1) + operand 2`, clamped to the bytes of the result. The first two are `float32`,
        /// and NaN gives the lowest.
        Quantize = "quantize",
    }
}

impl ScalarOp {
    pub fn arity(self) -> usize {
        match self {
            Self::Select | Self::SelectOrKeep | Self::Quantize => 3,
            _ if self >= Self::Add => 2,
            _ => 1,
        }
    }

    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Equal | Self::Less | Self::LessOrEqual)
    }

    pub fn is_conversion(self) -> bool {
        matches!(self, Self::Cast | Self::Narrow | Self::Demote | Self::Bitcast)
    }

    /// Whether this is a function of the maths library, defined on floats alone.
    pub fn is_float_function(self) -> bool {
        (Self::Floor..=Self::ErfPlusOne).contains(&self)
    }
}
