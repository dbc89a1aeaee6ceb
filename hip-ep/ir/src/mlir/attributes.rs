//! Converts between attributes and the values that operators hold.

use std::cell::Cell;

use super::syntax::{Attr, Dictionary, expression_list};
use crate::{Expr, Symbol};

/// Far more than any graph uses. Passes keep tables with a row for each symbol.
const MAX_SYMBOLS: u32 = 1 << 24;

pub type Result<T> = std::result::Result<T, String>;

/// Parses expressions, and notes the highest symbol that they name.
#[derive(Default)]
pub struct Expressions {
    pub symbol_count: Cell<u32>,
}

impl Expressions {
    /// Reads expressions separated by commas, whose coordinates range over `extents`.
    pub fn parse(&self, text: &str, extents: &[Expr]) -> Result<Vec<Expr>> {
        if text.trim().is_empty() {
            return Ok(Vec::new());
        }
        let mut depth = 0;
        let separates = |c| {
            depth += i32::from(c == '(') - i32::from(c == ')');
            c == ',' && depth == 0
        };
        let exprs = text.split(separates).map(|part| Expr::parse(part, extents).map_err(|error| error.to_string()));
        let exprs = exprs.collect::<Result<Vec<_>>>()?;
        for symbol in exprs.iter().flat_map(Expr::symbols) {
            if symbol.id >= MAX_SYMBOLS {
                return Err(format!("the number of symbol {symbol} is too large"));
            }
            self.symbol_count.set(self.symbol_count.get().max(symbol.id + 1));
        }
        Ok(exprs)
    }
}

/// The attributes of an operation that have not been read yet.
pub struct Attributes<'a> {
    unread: Vec<&'a (String, Attr)>,
    expressions: &'a Expressions,
}

impl<'a> Attributes<'a> {
    pub fn new(dictionary: &'a Dictionary, expressions: &'a Expressions) -> Self {
        Self { unread: dictionary.0.iter().collect(), expressions }
    }

    pub fn optional(&mut self, name: &str) -> Option<&'a Attr> {
        let position = self.unread.iter().position(|(key, _)| key == name)?;
        Some(&self.unread.remove(position).1)
    }

    pub fn has(&self, name: &str) -> bool {
        self.unread.iter().any(|(key, _)| key == name)
    }

    /// Reads a required attribute with `convert`, which gives `None` unless it is `kind`.
    pub fn take<T>(&mut self, name: &str, kind: &str, convert: impl FnOnce(&'a Attr) -> Option<T>) -> Result<T> {
        self.optional(name).and_then(convert).ok_or_else(|| format!("needs attribute '{name}' to be {kind}"))
    }

    pub fn text(&mut self, name: &str) -> Result<&'a str> {
        self.take(name, "a string", text)
    }

    pub fn integer<T: TryFrom<i64>>(&mut self, name: &str) -> Result<T> {
        self.take(name, "an integer in range", integer)
    }

    pub fn flag(&mut self, name: &str) -> Result<bool> {
        self.take(name, "0 or 1", |attr| integer::<u8>(attr).filter(|&value| value < 2).map(|value| value == 1))
    }

    pub fn float(&mut self, name: &str) -> Result<f32> {
        self.take(name, "a float", |attr| if let Attr::Float(value) = attr { Some(*value) } else { None })
    }

    pub fn integers<T: TryFrom<i64>>(&mut self, name: &str) -> Result<Vec<T>> {
        self.take(name, "a list of integers in range", |attr| list(attr, integer))
    }

    /// A variant of an enumeration, by its `from_name`.
    pub fn named<T>(&mut self, name: &str, from_name: fn(&str) -> Option<T>) -> Result<T> {
        let text = self.text(name)?;
        from_name(text).ok_or_else(|| format!("has the unknown {name} '{text}'"))
    }

    pub fn exprs(&mut self, name: &str, extents: &[Expr]) -> Result<Vec<Expr>> {
        let text = self.text(name)?;
        self.expressions.parse(text, extents).map_err(|error| format!("attribute '{name}': {error}"))
    }

    /// Exactly `N` expressions.
    pub fn array<const N: usize>(&mut self, name: &str, extents: &[Expr]) -> Result<[Expr; N]> {
        self.exprs(name, extents)?.try_into().map_err(|_| format!("needs {N} expression(s) in attribute '{name}'"))
    }

    pub fn expr(&mut self, name: &str, extents: &[Expr]) -> Result<Expr> {
        self.array(name, extents).map(|[expr]| expr)
    }

    /// One expression for each of `shapes`, in that shape's coordinates.
    pub fn expr_for_each(&mut self, name: &str, shapes: &[&[Expr]]) -> Result<Vec<Expr>> {
        let kind = format!("a list of {} expression(s)", shapes.len());
        let texts = self.take(name, &kind, |attr| list(attr, text).filter(|texts| texts.len() == shapes.len()))?;
        let one = |(text, shape): (&&str, &&[Expr])| match self.expressions.parse(text, shape).as_deref() {
            Ok([expr]) => Ok(expr.clone()),
            Ok(_) => Err(format!("needs attribute '{name}' to be {kind}")),
            Err(error) => Err(format!("attribute '{name}': {error}")),
        };
        texts.iter().zip(shapes).map(one).collect()
    }

    pub fn symbols(&mut self, name: &str) -> Result<Vec<Symbol>> {
        let symbols: Option<_> = self.exprs(name, &[])?.iter().map(Expr::as_symbol).collect();
        symbols.ok_or_else(|| format!("needs attribute '{name}' to name symbols, such as s0"))
    }

    pub fn symbol(&mut self, name: &str) -> Result<Symbol> {
        self.expr(name, &[])?.as_symbol().ok_or_else(|| format!("needs attribute '{name}' to be a symbol, such as s0"))
    }

    /// Reads each dictionary of a list with `read`, which is also given its position.
    pub fn records<T>(&mut self, name: &str, read: impl Fn(&mut Self, usize) -> Result<T>) -> Result<Vec<T>> {
        let dictionary = |attr: &'a Attr| match attr {
            Attr::Dictionary(dictionary) => Some(dictionary),
            _ => None,
        };
        let records = self.take(name, "a list of dictionaries", |attr| list(attr, dictionary))?;
        let one = |(position, dictionary)| {
            let mut record = Self::new(dictionary, self.expressions);
            let value = read(&mut record, position)?;
            record.finish().map(|()| value)
        };
        records.into_iter().enumerate().map(one).collect()
    }

    /// The unread attributes, but for those with a dot in their name, which MLIR lets anyone discard.
    pub fn rest(self) -> impl Iterator<Item = &'a (String, Attr)> {
        self.unread.into_iter().filter(|(name, _)| !name.contains('.'))
    }

    pub fn finish(self) -> Result<()> {
        self.rest().next().map_or(Ok(()), |(name, _)| Err(format!("has the unknown attribute '{name}'")))
    }
}

pub fn text(attr: &Attr) -> Option<&str> {
    match attr {
        Attr::String(text) => Some(text),
        _ => None,
    }
}

pub fn integer<T: TryFrom<i64>>(attr: &Attr) -> Option<T> {
    match attr {
        Attr::Int(value) => T::try_from(*value).ok(),
        _ => None,
    }
}

pub fn list<'a, T>(attr: &'a Attr, item: impl Fn(&'a Attr) -> Option<T>) -> Option<Vec<T>> {
    match attr {
        Attr::List(items) => items.iter().map(item).collect(),
        _ => None,
    }
}

impl Attr {
    pub fn list<T: Into<Attr>>(items: impl IntoIterator<Item = T>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}

macro_rules! conversions {
    ($($value:ident: $from:ty => $attr:expr,)*) => {
        $(impl From<$from> for Attr {
            fn from($value: $from) -> Self {
                $attr
            }
        })*
    };
}

conversions! {
    text: &str => Self::String(text.to_owned()),
    text: &String => Self::String(text.clone()),
    value: &i64 => Self::Int(*value),
    value: &u32 => Self::Int((*value).into()),
    value: &u64 => Self::Int(*value as i64),
    value: &usize => Self::Int(*value as i64),
    value: &bool => Self::Int((*value).into()),
    value: &f32 => Self::Float(*value),
    symbol: &Symbol => Self::String(symbol.to_string()),
    expr: &Expr => Self::String(expr.to_string()),
    exprs: &[Expr] => Self::String(expression_list(exprs)),
    exprs: &Vec<Expr> => Self::String(expression_list(exprs)),
    dictionary: Dictionary => Self::Dictionary(dictionary),
}
