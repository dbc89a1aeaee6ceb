//! Functions of scalars that a primitive applies inside its own loop.

use std::fmt;

use crate::{DType, Scalar, ScalarOp};

/// Terms in an order in which they can be computed. They and the results name earlier terms by position.
///
/// As text: `float32 argument; float32 0.5; float32 mul 0 1; yield 2 0`.
#[derive(Clone, Debug, PartialEq)]
pub struct Formula {
    pub terms: Vec<(DType, Term)>,
    pub results: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Term {
    /// The next of the formula's arguments.
    Argument,
    Literal(Scalar),
    Map(ScalarOp, Vec<usize>),
}

impl Formula {
    pub fn arguments(&self) -> impl Iterator<Item = DType> {
        self.terms.iter().filter(|(_, term)| *term == Term::Argument).map(|(dtype, _)| *dtype)
    }

    pub fn parse(text: &str) -> Option<Self> {
        let positions = |words: &[&str]| words.iter().map(|word| word.parse().ok()).collect::<Option<Vec<usize>>>();
        let term = |text: &str| {
            let words: Vec<&str> = text.split_whitespace().collect();
            let dtype = DType::from_name(words.first()?)?;
            let term = match words[1..] {
                ["argument"] => Term::Argument,
                [number] if dtype.is_float() => Term::Literal(Scalar::Float(number.parse().ok()?)),
                [number] => Term::Literal(Scalar::Int(number.parse().ok()?)),
                _ => Term::Map(ScalarOp::from_name(words.get(1)?)?, positions(&words[2..])?),
            };
            Some((dtype, term))
        };
        let (terms, results) = text.split_once("yield")?;
        Some(Self {
            terms: terms.trim_end().split_terminator(';').map(term).collect::<Option<_>>()?,
            results: positions(&results.split_whitespace().collect::<Vec<_>>())?,
        })
    }
}

impl fmt::Display for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |positions: &[usize]| positions.iter().map(|at| format!(" {at}")).collect::<String>();
        for (dtype, term) in &self.terms {
            match term {
                Term::Argument => write!(f, "{dtype} argument; "),
                Term::Literal(Scalar::Float(number)) => write!(f, "{dtype} {number:?}; "),
                Term::Literal(Scalar::Int(number)) => write!(f, "{dtype} {number}; "),
                Term::Map(op, operands) => write!(f, "{dtype} {op}{}; ", list(operands)),
            }?;
        }
        write!(f, "yield{}", list(&self.results))
    }
}

#[test]
fn text_is_read_back() {
    let text = "float32 argument; float32 -inf; int32 -3; float32 0.1; float32 max 0 1; yield 4 0";
    assert_eq!(Formula::parse(text).map(|formula| formula.to_string()).as_deref(), Some(text));
    for broken in ["float32 argument", "float32; yield 0", "int32 0.5; yield 0", "float32 add 0 x; yield 0"] {
        assert_eq!(Formula::parse(broken), None, "{broken}");
    }
}
