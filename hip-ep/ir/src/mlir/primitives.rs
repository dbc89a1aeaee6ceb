//! The attributes of the `hip` dialect. A primitive needs an arm in [`write`] and one in [`read`].
//!
//! Expressions are strings, and a list of them with the same coordinates is one string: `index = "i0, 2*i1"`.

use super::attributes::{Attributes, Result};
use super::syntax::{Attr, Commas, Dictionary};
use crate::{
    Combine, Expr, Formula, Kernel, KernelKind, LoopSymbol, MergedSymbol, Op, Phase, Piece, ScalarOp, Store, Window,
};

/// A dictionary from `name = value` pairs.
macro_rules! attrs {
    ($($name:ident = $value:expr),* $(,)?) => {
        Dictionary::default()$(.with(stringify!($name), $value))*
    };
}

pub fn write(op: &Op) -> Dictionary {
    match op {
        // These two have their own spelling, in `onnx`.
        Op::Onnx(_) | Op::Constant(_) => attrs![],
        Op::Reshape | Op::Refine | Op::Materialize | Op::Contract | Op::Suppress => attrs![],
        Op::Iota(value) => attrs![value = value],
        Op::Map(function) => attrs![fn = function.name()],
        Op::Transpose(permutation) => attrs![permutation = Attr::list(permutation)],
        Op::View(index) => attrs![index = index],
        Op::Join(pieces) => {
            attrs![
                pieces = Attr::list(pieces.iter().map(|piece| attrs![when = &piece.condition, index = &piece.index]))
            ]
        }
        Op::Gather { index, limits } => attrs![index = index, limits = limits],
        Op::Reduce { combine, axes } => attrs![combine = combine.name(), axes = axes],
        Op::Scan(combine) => attrs![combine = combine.name()],
        Op::Sort { descending } => attrs![descending = descending],
        Op::Merge { descending, run } => attrs![descending = descending, run = run],
        Op::Recurrence { delta, transposed: false } => attrs![delta = delta],
        Op::Recurrence { delta, transposed } => attrs![delta = delta, transposed = transposed],
        Op::Depthwise(windows) => {
            let window = |it: &Window| attrs![stride = &it.stride, dilation = &it.dilation, before = &it.before];
            attrs![windows = Attr::list(windows.iter().map(window))]
        }
        Op::Rnn { first_backward, phases } => {
            let phases = phases.iter().map(|phase| attrs![gates = &phase.gates, update = &phase.update.to_string()]);
            attrs![first_backward = first_backward, phases = Attr::list(phases)]
        }
        Op::QuantizedContract { bits, block, relaxed: false, floats: false } => attrs![bits = bits, block = block],
        Op::QuantizedContract { bits, block, relaxed, floats: false } => {
            attrs![bits = bits, block = block, relaxed = relaxed]
        }
        Op::QuantizedContract { bits, block, relaxed, floats } => {
            attrs![bits = bits, block = block, relaxed = relaxed, floats = floats]
        }
        Op::Attention { scale, softcap, zero_nan, seen } => {
            let always = attrs![scale = scale, softcap = softcap, zero_nan = zero_nan];
            seen.iter().fold(always, |attributes, seen| attributes.with("seen", seen))
        }
        Op::Scatter { index, limits, combine } => {
            attrs![index = index, limits = limits, combine = combine.map_or("replace", Combine::name)]
        }
        Op::Check { condition, message, values } => attrs![condition = condition, message = message, values = values],
        Op::Read(symbols) => attrs![symbols = &Commas(symbols).to_string()],
        Op::Define(symbol, value) => attrs![symbol = symbol, value = value],
        Op::Draw { symbol, seed: None } => attrs![symbol = symbol],
        Op::Draw { symbol, seed: Some(seed) } => attrs![symbol = symbol, seed = seed],
        Op::If { condition, symbols } => {
            let symbols = symbols.iter().map(|merged| attrs![symbol = &merged.symbol, values = &merged.values[..]]);
            attrs![condition = condition, symbols = Attr::list(symbols)]
        }
        Op::While { condition, symbols } => {
            let symbols = symbols.iter().map(|it| attrs![symbol = &it.symbol, first = &it.first, next = &it.next]);
            attrs![condition = condition, symbols = Attr::list(symbols)]
        }
        Op::Kernel(Kernel { kind, space, layouts, stores }) => attrs![
            kind = kind.name(),
            space = space,
            layouts = Attr::list(layouts),
            stores = Attr::list(stores.iter().map(|store| attrs![home = &store.home, layout = &store.layout])),
        ],
    }
}

/// The primitive called `name`. The shapes of its operands and results give the ranges of its coordinates.
pub fn read(name: &str, a: &mut Attributes<'_>, operands: &[&[Expr]], results: &[&[Expr]]) -> Result<Op> {
    let result = |position: usize| results.get(position).copied().unwrap_or_default();
    let shape = result(0);
    Ok(match name {
        "reshape" => Op::Reshape,
        "refine" => Op::Refine,
        "materialize" => Op::Materialize,
        "contract" => Op::Contract,
        "iota" => Op::Iota(a.expr("value", shape)?),
        "map" => Op::Map(a.named("fn", ScalarOp::from_name)?),
        "transpose" => Op::Transpose(a.integers("permutation")?),
        "view" => Op::View(a.exprs("index", shape)?),
        "join" => Op::Join(a.records("pieces", |a, _| {
            Ok(Piece { condition: a.expr("when", shape)?, index: a.exprs("index", shape)? })
        })?),
        "gather" => {
            let limits = a.exprs("limits", &[])?;
            Op::Gather { index: a.exprs("index", &[shape, &limits].concat())?, limits }
        }
        "reduce" => Op::Reduce { combine: a.named("combine", Combine::from_name)?, axes: a.integer("axes")? },
        "scan" => Op::Scan(a.named("combine", Combine::from_name)?),
        "sort" => Op::Sort { descending: a.flag("descending")? },
        "merge" => Op::Merge { descending: a.flag("descending")?, run: a.expr("run", &[])? },
        "suppress" => Op::Suppress,
        "recurrence" => {
            Op::Recurrence { delta: a.flag("delta")?, transposed: a.has("transposed") && a.flag("transposed")? }
        }
        "depthwise" => {
            let windows = a.records("windows", |a, _| {
                Ok(Window {
                    stride: a.integer("stride")?,
                    dilation: a.integer("dilation")?,
                    before: a.expr("before", &[])?,
                })
            })?;
            Op::Depthwise(windows.try_into().map_err(|_| "needs two windows")?)
        }
        "rnn" => Op::Rnn {
            first_backward: a.integer("first_backward")?,
            phases: a.records("phases", |a, _| {
                Ok(Phase { gates: a.integer("gates")?, update: a.named("update", Formula::parse)? })
            })?,
        },
        "quantized_contract" => Op::QuantizedContract {
            bits: a.integer("bits")?,
            block: a.integer("block")?,
            relaxed: a.has("relaxed") && a.flag("relaxed")?,
            floats: a.has("floats") && a.flag("floats")?,
        },
        "attention" => Op::Attention {
            scale: a.float("scale")?,
            softcap: a.float("softcap")?,
            zero_nan: a.flag("zero_nan")?,
            seen: a.has("seen").then(|| a.expr("seen", &[])).transpose()?,
        },
        "scatter" => {
            let updates = operands.get(results.len()).copied().unwrap_or_default();
            let limits = a.exprs("limits", &[])?;
            let combine = |name: &str| if name == "replace" { Some(None) } else { Combine::from_name(name).map(Some) };
            let combine = a.named("combine", combine)?;
            Op::Scatter { index: a.exprs("index", &[updates, &limits].concat())?, limits, combine }
        }
        "check" => Op::Check {
            condition: a.expr("condition", &[])?,
            message: a.text("message")?.to_owned(),
            values: a.exprs("values", &[])?,
        },
        "read" => Op::Read(a.symbols("symbols")?),
        "define" => Op::Define(a.symbol("symbol")?, a.expr("value", &[])?),
        "draw" => Op::Draw { symbol: a.symbol("symbol")?, seed: a.has("seed").then(|| a.integer("seed")).transpose()? },
        "if" => Op::If {
            condition: a.expr("condition", &[])?,
            symbols: a.records("symbols", |a, _| {
                Ok(MergedSymbol { symbol: a.symbol("symbol")?, values: a.array("values", &[])? })
            })?,
        },
        "while" => Op::While {
            condition: a.expr("condition", &[])?,
            symbols: a.records("symbols", |a, _| {
                Ok(LoopSymbol { symbol: a.symbol("symbol")?, first: a.expr("first", &[])?, next: a.expr("next", &[])? })
            })?,
        },
        "kernel" => {
            let space = a.exprs("space", &[])?;
            let stores = a.records("stores", |a, position| {
                Ok(Store { home: a.exprs("home", &space)?, layout: a.expr("layout", result(position))? })
            })?;
            let layouts = a.expr_for_each("layouts", operands)?;
            Op::Kernel(Kernel { kind: a.named("kind", KernelKind::from_name)?, space, layouts, stores })
        }
        _ => return Err("is not a primitive".to_owned()),
    })
}
