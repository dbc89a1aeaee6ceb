//! Text to syntax tree: generic operations, and the custom forms of `module`, `func.func` and `return`.

use std::collections::HashSet;

use super::dense;
use super::diagnostic::{Fault, Result, fault};
use super::scanner::Scanner;
use super::syntax::{Argument, Attr, Dictionary, Function, Module, Operation, Region, TypeText, Use};
use super::syntax::{FOREIGN, element_named};
use crate::{DType, Scalar};

/// Regions and attributes nest no deeper, which bounds the stack of everything that walks them.
const MAX_NESTING: usize = 64;
const MAX_RANK: usize = 32;

pub fn module(text: &str) -> Result<Module<'_>> {
    let mut parser = Parser { s: Scanner::new(text), depth: 0 };
    let mut module = Module::default();
    while !parser.s.rest().is_empty() {
        parser.item(&mut module)?;
    }
    Ok(module)
}

struct Parser<'a> {
    s: Scanner<'a>,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn nested<T>(&mut self, inner: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_NESTING {
            return fault(self.s.here(), format!("this is nested more than {MAX_NESTING} levels deep"));
        }
        self.depth += 1;
        let value = inner(self)?;
        self.depth -= 1;
        Ok(value)
    }

    fn separated<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.s.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn between<T>(&mut self, open: &str, close: &str, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.s.expect(open)?;
        let items = if self.s.sees(close) { Vec::new() } else { self.separated(item)? };
        if self.s.eat(close) { Ok(items) } else { self.s.expected(&format!("',' or '{close}'")) }
    }

    fn item(&mut self, module: &mut Module<'a>) -> Result<()> {
        let at = self.s.here();
        if self.s.eat_word("module") || self.s.eat_word("builtin.module") {
            if self.s.sees("@") {
                self.symbol()?;
            }
            self.keyword_attributes()?;
            self.s.expect("{")?;
            while !self.s.eat("}") {
                self.nested(|parser| parser.item(module))?;
            }
            self.location()?;
        } else if self.s.eat_word("func.func") {
            module.functions.extend(self.function(at)?);
        } else if self.s.sees("#loc") {
            // An alias for a location, as `--mlir-print-debuginfo` writes them.
            self.s.marked_name("#", "an alias")?;
            self.s.expect("=")?;
            self.location()?;
        } else if self.s.sees("\"") {
            module.operations.push(self.operation()?);
        } else {
            return self.s.expected(if self.depth == 0 { "'module' or 'func.func'" } else { "'func.func' or '}'" });
        }
        Ok(())
    }

    /// `None` for a declaration.
    fn function(&mut self, at: usize) -> Result<Option<Function<'a>>> {
        let _visibility = self.s.eat_word("private") || self.s.eat_word("public");
        let name = self.symbol()?;
        let arguments = self.between("(", ")", |parser| {
            if parser.s.sees("%") { parser.argument().map(Some) } else { parser.attributed_type().map(|_| None) }
        })?;
        let results = match self.s.eat("->") {
            true if self.s.sees("(") => self.between("(", ")", Self::attributed_type)?,
            true => vec![(self.ty()?, Dictionary::default())],
            false => Vec::new(),
        };
        let attributes = self.keyword_attributes()?;
        let mut body = if self.s.sees("{") { Some(self.region()?) } else { None };
        self.location()?;
        if let Some(body) = &mut body {
            body.arguments.extend(arguments.into_iter().flatten());
        }
        Ok(body.map(|body| Function { at, name, results, attributes, body }))
    }

    fn argument(&mut self) -> Result<Argument<'a>> {
        let at = self.s.here();
        let name = self.s.marked_name("%", "an argument")?;
        self.s.expect(":")?;
        let (ty, attributes) = self.attributed_type()?;
        self.location()?;
        Ok(Argument { at, name, ty, attributes })
    }

    fn attributed_type(&mut self) -> Result<(TypeText, Dictionary)> {
        Ok((self.ty()?, self.optional_dictionary()?))
    }

    fn region(&mut self) -> Result<Region<'a>> {
        let mut region = Region { at: self.s.here(), arguments: Vec::new(), operations: Vec::new() };
        self.s.expect("{")?;
        if self.s.sees("^") {
            self.s.marked_name("^", "a block's name")?;
            if self.s.sees("(") {
                region.arguments = self.between("(", ")", Self::argument)?;
            }
            self.s.expect(":")?;
        }
        while !self.s.eat("}") {
            if self.s.sees("^") {
                return fault(self.s.here(), "a region may hold only one block");
            }
            region.operations.push(self.nested(Self::operation)?);
        }
        Ok(region)
    }

    fn operation(&mut self) -> Result<Operation<'a>> {
        let mut op = Operation::default();
        if self.s.sees("%") {
            op.results = self.separated(|parser| {
                let name = parser.s.marked_name("%", "a result's name")?;
                Ok((name, if parser.s.eat(":") { parser.s.count("the number of results")? } else { 1 }))
            })?;
            self.s.expect("=")?;
        }
        op.at = self.s.here();
        if self.s.eat_word("return") || self.s.eat_word("func.return") {
            op.name = "func.return".to_owned();
            if self.s.sees("%") {
                op.operands = self.separated(Self::value)?;
                self.s.expect(":")?;
                op.operand_types = self.separated(Self::ty)?;
            }
        } else if self.s.sees("\"") {
            self.generic_form(&mut op)?;
        } else {
            return self.s.expected("an operation in generic form, such as \"onnx.Add\"(...)");
        }
        op.location = self.location()?;

        let (operands, types) = (op.operands.len(), op.operand_types.len());
        if operands != types {
            return fault(op.at, format!("'{}' has {operands} operand(s) but {types} operand type(s)", op.name));
        }
        let named = op.results.iter().fold(0, |sum: usize, (_, count)| sum.saturating_add(*count));
        if !op.results.is_empty() && named != op.result_types.len() {
            let types = op.result_types.len();
            return fault(op.at, format!("'{}' has {named} result name(s) but {types} result type(s)", op.name));
        }
        Ok(op)
    }

    fn generic_form(&mut self, op: &mut Operation<'a>) -> Result<()> {
        op.name = self.s.string()?;
        op.operands = self.between("(", ")", Self::value)?;
        if self.s.eat("<") {
            op.attributes = self.dictionary()?;
            self.s.expect(">")?;
        }
        if self.s.sees("(") {
            op.regions = self.between("(", ")", Self::region)?;
        }
        op.attributes.0.extend(self.optional_dictionary()?.0);
        self.s.expect(":")?;
        op.operand_types = self.between("(", ")", Self::ty)?;
        self.s.expect("->")?;
        op.result_types = if self.s.sees("(") { self.between("(", ")", Self::ty)? } else { vec![self.ty()?] };
        Ok(())
    }

    fn value(&mut self) -> Result<Use<'a>> {
        let at = self.s.here();
        let name = self.s.marked_name("%", "a value")?;
        Ok(Use { at, name, index: if self.s.eat("#") { self.s.count("a result's number")? } else { 0 } })
    }

    /// Skips any `loc(...)`, and gives the name if it is `loc("name")`.
    fn location(&mut self) -> Result<Option<String>> {
        if !self.s.eat_word("loc") {
            return Ok(None);
        }
        let mut inside = self.s.clone();
        inside.expect("(")?;
        self.s.skip_brackets()?;
        Ok(inside.string().ok().filter(|_| inside.sees(")")))
    }

    fn symbol(&mut self) -> Result<String> {
        self.s.expect("@")?;
        self.name("a symbol's name")
    }

    fn name(&mut self, what: &str) -> Result<String> {
        if self.s.sees("\"") {
            return self.s.string();
        }
        match self.s.word() {
            "" => self.s.expected(what),
            word => Ok(word.to_owned()),
        }
    }

    fn ty(&mut self) -> Result<TypeText> {
        let start = self.s.here();
        if self.s.eat_word("tensor") {
            return self.tensor(start);
        }
        if self.s.eat_word("none") {
            return Ok(TypeText::None);
        }
        let name = self.s.peek_word();
        if let Some(dtype) = element_named(name) {
            self.s.word();
            return Ok(TypeText::Element(dtype));
        }
        let width = name.trim_start_matches(['s', 'u']).strip_prefix(['i', 'f']);
        let is_builtin = width.is_some_and(|width| width.starts_with(|c: char| c.is_ascii_digit()))
            || ["complex", "index", "memref", "tuple", "vector"].contains(&name);
        if is_builtin || self.s.eat("!") {
            self.foreign(start).map(TypeText::Foreign)
        } else {
            self.s.expected("a type")
        }
    }

    /// The description of a type or an attribute that we do not model: a name, and anything in angle brackets.
    fn foreign(&mut self, start: usize) -> Result<String> {
        if self.s.word() == FOREIGN {
            return Ok(self.between("<", ">", |parser| parser.s.string())?.concat());
        }
        if self.s.sees("<") {
            self.s.skip_brackets()?;
        }
        Ok(self.s.since(start).to_owned())
    }

    fn tensor(&mut self, start: usize) -> Result<TypeText> {
        self.s.expect("<")?;
        let unranked = self.s.eat("*x");
        let mut dims = Vec::new();
        while !unranked && self.s.rest().starts_with(|c: char| c == '?' || c.is_ascii_digit()) {
            dims.push(if self.s.eat("?") { None } else { Some(self.s.count("a dimension")?) });
            self.s.expect("x")?;
        }
        if dims.len() > MAX_RANK {
            return fault(start, format!("a tensor may have at most {MAX_RANK} dimensions"));
        }
        // In bits, and leaving out empty dimensions, so that no size or stride can overflow later.
        if dims.iter().flatten().try_fold(64_i64, |bits, &size: &i64| bits.checked_mul(size.max(1))).is_none() {
            return fault(start, "this tensor has too many elements");
        }
        let element = self.nested(Self::ty)?;
        let encoding = if self.s.eat(",") { Some(self.s.string()?) } else { None };
        self.s.expect(">")?;
        Ok(match element {
            TypeText::Element(dtype) if unranked => TypeText::Unranked(dtype),
            TypeText::Element(dtype) => TypeText::Tensor { dtype, dims, encoding },
            _ => TypeText::Foreign(self.s.since(start).to_owned()),
        })
    }

    fn keyword_attributes(&mut self) -> Result<Dictionary> {
        if self.s.eat_word("attributes") { self.dictionary() } else { Ok(Dictionary::default()) }
    }

    fn optional_dictionary(&mut self) -> Result<Dictionary> {
        if self.s.sees("{") { self.dictionary() } else { Ok(Dictionary::default()) }
    }

    fn dictionary(&mut self) -> Result<Dictionary> {
        let mut seen = HashSet::new();
        let entries = self.between("{", "}", |parser| {
            let at = parser.s.here();
            let name = parser.name("an attribute's name")?;
            if !seen.insert(name.clone()) {
                return fault(at, format!("attribute '{name}' is given twice"));
            }
            Ok((name, if parser.s.eat("=") { parser.nested(Self::attribute)? } else { Attr::Unit }))
        })?;
        Ok(Dictionary(entries))
    }

    fn attribute(&mut self) -> Result<Attr> {
        let start = self.s.here();
        match (self.s.rest().chars().next(), self.s.peek_word()) {
            (Some('"'), _) => self.s.string().map(Attr::String),
            (Some('@'), _) => self.symbol().map(Attr::Symbol),
            (Some('['), _) => self.between("[", "]", |parser| parser.nested(Self::attribute)).map(Attr::List),
            (Some('{'), _) => self.dictionary().map(Attr::Dictionary),
            (Some('#'), _) => self.s.expect("#").and_then(|()| self.foreign(start)).map(Attr::Foreign),
            (Some('-' | '0'..='9'), _) | (_, "true" | "false") => self.number(None),
            (_, "unit") => self.s.expect("unit").map(|()| Attr::Unit),
            (_, "dense" | "dense_resource") => self.dense(),
            (_, "array") => self.array(),
            (Some('!'), _) => self.ty().map(Attr::Type),
            (_, "") => self.s.expected("an attribute's value"),
            _ => self.ty().map(Attr::Type),
        }
    }

    fn element_type(&mut self) -> Result<DType> {
        let at = self.s.here();
        match self.ty()? {
            TypeText::Element(dtype) => Ok(dtype),
            TypeText::Foreign(name) if name == "index" => Ok(DType::I64),
            _ => fault(at, "expected an integer or float type"),
        }
    }

    fn number(&mut self, known: Option<DType>) -> Result<Attr> {
        let at = self.s.here();
        let text = self.s.literal()?;
        let dtype = match known {
            Some(dtype) => dtype,
            None if self.s.eat(":") => self.element_type()?,
            None if text.contains('.') => DType::F32,
            None => DType::I64,
        };
        Ok(match dense::scalar(text, dtype).map_err(|message| Fault { at, message })? {
            Scalar::Int(value) => Attr::Int(value),
            Scalar::Float(value) => Attr::Float(value as f32),
        })
    }

    /// `array<i64: 1, 2>`.
    fn array(&mut self) -> Result<Attr> {
        self.s.word();
        self.s.expect("<")?;
        let dtype = self.element_type()?;
        let items = if self.s.eat(":") { self.separated(|parser| parser.number(Some(dtype)))? } else { Vec::new() };
        self.s.expect(">")?;
        Ok(Attr::List(items))
    }

    /// The elements come before the type that gives them a meaning, so they are skipped and then read.
    fn dense(&mut self) -> Result<Attr> {
        let start = self.s.here();
        let is_resource = self.s.word() == "dense_resource";
        let mut elements = self.s.clone();
        elements.expect("<")?;
        self.s.skip_brackets()?;
        self.s.expect(":")?;
        let at = self.s.here();
        let (dtype, shape) = match self.ty()? {
            TypeText::Tensor { dtype, dims, .. } if !dims.contains(&None) => (dtype, dims.into_iter().flatten()),
            TypeText::Foreign(what) => return Ok(Attr::Foreign(what)),
            _ => return fault(at, "a constant needs a tensor type with a fixed shape"),
        };
        let shape: Vec<i64> = shape.collect();
        let data = match is_resource {
            false => dense::parse(&mut elements, dtype, &shape)?,
            true if elements.eat_word("__elided__") => dense::elided(dtype.bytes(dense::count(&shape))),
            true => return fault(start, "resource constants are not supported; use dense<...> or an external file"),
        };
        Ok(Attr::dense(dtype, shape, data))
    }
}
