//! The state of one kernel's text while it is written: lines, scopes, and the names of index variables.
//!
//! A thread may handle a few neighbouring elements at once, a *vector*. The element's place in it is one more index
//! variable, so the simplifier shows which accesses are contiguous, and which values are the same for all elements.

use std::collections::BTreeSet;

use hip_ep_ir::{DType, Expr, ValueId};
use rustc_hash::FxHashMap;

use super::Fused;
use super::lookups::Lookups;
use super::scalar::compute_type;
use super::sharing::{MARK, Number};

/// A value in generated code.
#[derive(Clone)]
pub struct Local {
    /// An expression; if it varies, in terms of the vector's element `e`.
    pub text: String,
    pub varies: bool,
}

#[derive(Clone, Copy)]
struct Vector {
    variable: usize,
    width: i64,
}

/// A load or a store.
pub struct Access {
    pub address: Expr,
    pub stores: bool,
    /// Whether its elements had to go to memory one by one.
    pub scattered: bool,
}

pub struct Emitter<'k, 'g> {
    pub fused: &'k Fused<'g>,
    pub(super) text: String,
    /// What goes before the kernel.
    pub(super) declarations: String,
    indent: usize,
    temporaries: usize,
    /// The name of each index variable in scope.
    pub(super) variables: Vec<String>,
    /// What has been computed, by scope.
    computed: Vec<FxHashMap<(ValueId, Vec<Expr>), Local>>,
    /// The results of reductions and contractions, which the kernel's own structure computes.
    pub bound: FxHashMap<ValueId, Local>,
    /// Absent where a thread handles one element, and inside a loop over a vector.
    vector: Option<Vector>,
    pub(super) in_element: bool,
    /// The values that the host computes for the kernel.
    pub(super) sizes: Vec<Expr>,
    /// What the marks in the text stand for.
    pub(super) numbers: Vec<Number>,
    /// Upper bounds on intermediate indices.
    pub(super) magnitudes: BTreeSet<Expr>,
    pub(super) faults: bool,
    /// Checks that wait for the stores, since their branches would keep loads apart, and the depth that those are at.
    deferred: Option<(usize, Vec<String>)>,
    pub(super) lookups: Lookups,
    /// How often it is launched in a row, if it has a `turn`, and a `workspace` that lasts through them.
    pub(super) turns: Option<Expr>,
    pub accesses: Vec<Access>,
    /// How many values it has computed or loaded.
    pub(super) values: usize,
    /// The kernel that this one calls to compute an operand.
    pub(super) callee: Option<Box<Emitter<'k, 'g>>>,
}

impl<'k, 'g> Emitter<'k, 'g> {
    pub fn new(fused: &'k Fused<'g>) -> Self {
        Self {
            fused,
            text: String::new(),
            declarations: String::new(),
            indent: 1,
            temporaries: 0,
            variables: Vec::new(),
            computed: vec![FxHashMap::default()],
            bound: FxHashMap::default(),
            vector: None,
            in_element: false,
            sizes: Vec::new(),
            numbers: Vec::new(),
            magnitudes: BTreeSet::new(),
            faults: false,
            deferred: None,
            lookups: Lookups::default(),
            turns: None,
            accesses: Vec::new(),
            values: 0,
            callee: None,
        }
    }

    pub fn line(&mut self, line: impl AsRef<str>) {
        self.text.extend(std::iter::repeat_n("  ", self.indent).chain([line.as_ref(), "\n"]));
    }

    /// Writes a line that may wait until the values being computed are stored.
    pub fn defer(&mut self, line: String) {
        match &mut self.deferred {
            Some((indent, lines)) if *indent == self.indent => lines.push(line),
            _ => self.line(line),
        }
    }

    /// Also returns the lines that `body` defers.
    pub fn deferring<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> (T, Vec<String>) {
        let outer = self.deferred.replace((self.indent, Vec::new()));
        let result = body(self);
        (result, std::mem::replace(&mut self.deferred, outer).map(|(_, lines)| lines).unwrap_or_default())
    }

    /// Writes `head {`, the body, and `}tail`.
    pub fn braces<T>(&mut self, head: &str, tail: &str, body: impl FnOnce(&mut Self) -> T) -> T {
        self.line(format!("{head} {{").trim_start());
        self.indent += 1;
        let result = self.scope(body);
        self.indent -= 1;
        self.line(format!("}}{tail}"));
        result
    }

    /// Forgets afterwards the variables, vector and values that `body` introduces.
    pub fn scope<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> T {
        let (variables, vector) = (self.variables.len(), self.vector);
        self.computed.push(FxHashMap::default());
        let result = body(self);
        self.computed.pop();
        self.variables.truncate(variables);
        self.vector = vector;
        result
    }

    /// Text that becomes the number, or a parameter in its place.
    pub fn number(&mut self, number: Number) -> String {
        self.numbers.push(number);
        format!("{MARK}{}{MARK}", self.numbers.len() - 1)
    }

    pub fn temporary(&mut self) -> String {
        self.temporaries += 1;
        format!("t{}", self.temporaries)
    }

    /// Makes the `Index` called `name`, which lies in `0..extent`, usable in expressions.
    pub fn variable(&mut self, name: impl Into<String>, extent: impl Into<Expr>) -> Expr {
        self.variables.push(name.into());
        Expr::var(self.variables.len() - 1, &extent.into())
    }

    /// Handles `width` elements at once for the rest of the scope, and returns the place among them.
    pub fn vector(&mut self, width: i64) -> Expr {
        self.vector = (width > 1).then_some(Vector { variable: self.variables.len(), width });
        self.variable("e", width)
    }

    pub fn width(&self) -> i64 {
        self.vector.map_or(1, |vector| vector.width)
    }

    /// Whether `expr` differs between elements that are being handled together.
    pub fn varies(&self, expr: &Expr) -> bool {
        self.vector.is_some_and(|vector| expr.uses_var(vector.variable))
    }

    /// The address of a vector, if it is contiguous in memory and aligned for one access.
    pub fn vector_start(&self, address: &Expr, dtype: DType) -> Option<Expr> {
        let Vector { variable, width } = self.vector?;
        let start = address - Expr::var(variable, &width.into());
        let alignment = width.min((128 / dtype.bits()).into());
        (!start.uses_var(variable) && super::divisible(&start, alignment)).then_some(start)
    }

    pub fn recall(&self, value: ValueId, at: &[Expr]) -> Option<Local> {
        let key = (value, at.to_vec());
        self.bound.get(&value).or_else(|| self.computed.iter().rev().find_map(|scope| scope.get(&key))).cloned()
    }

    pub fn remember(&mut self, value: ValueId, at: &[Expr], local: Local) {
        if let Some(scope) = self.computed.last_mut() {
            scope.insert((value, at.to_vec()), local);
        }
    }

    /// Writes a statement, once for each element if it `varies`.
    pub fn statement(&mut self, varies: bool, statement: &str) {
        match self.vector {
            Some(Vector { width, .. }) if varies => self.line(format!("UNROLLED({width}) {statement}")),
            _ => self.line(statement),
        }
    }

    /// Declares a local, with no value yet.
    pub fn declare(&mut self, dtype: DType, varies: bool) -> Local {
        let (name, ty) = (self.temporary(), compute_type(dtype));
        match self.vector {
            Some(Vector { width, .. }) if varies => {
                self.line(format!("{ty} {name}[{width}];"));
                Local { text: format!("{name}[e]"), varies }
            }
            _ => {
                self.line(format!("{ty} {name};"));
                Local { text: name, varies: false }
            }
        }
    }

    pub fn assign(&mut self, local: &Local, value: &str) {
        self.statement(local.varies, &format!("{} = {value};", local.text));
    }

    /// Declares a local that holds `value`.
    pub fn define(&mut self, dtype: DType, varies: bool, value: &str) -> Local {
        if varies && self.vector.is_some() {
            let local = self.declare(dtype, true);
            self.assign(&local, value);
            return local;
        }
        let name = self.temporary();
        self.line(format!("const {} {name} = {value};", compute_type(dtype)));
        Local { text: name, varies: false }
    }

    /// Computes a vector element by element, for control flow that differs between them.
    pub fn per_element(&mut self, dtype: DType, compute: impl FnOnce(&mut Self) -> Local) -> Local {
        let result = self.declare(dtype, true);
        self.braces(&format!("UNROLLED({})", self.width()), "", |e| {
            (e.vector, e.in_element) = (None, true);
            let value = compute(e);
            e.assign(&result, &value.text);
            e.in_element = false;
        });
        result
    }
}

impl Access {
    /// Whether a step of the coordinate `variable` goes to the next element in memory, for typical sizes.
    pub fn follows(&self, variable: &Expr) -> bool {
        let symbols = vec![48; self.address.symbols().last().map_or(0, |symbol| symbol.id as usize + 1)];
        let stepped: Vec<i64> = (0..64).map(|id| variable.uses_var(id).into()).collect();
        self.address.eval_at(&symbols, &stepped).abs_diff(self.address.eval(&symbols)) == 1
    }
}
