//! Errors in text, and their lines and columns.

use std::fmt;

/// A line and a column in bytes, both from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub line: usize,
    pub column: usize,
}

impl Position {
    pub const START: Self = Self { line: 1, column: 1 };

    /// The label of an unnamed node that stands here.
    pub(super) fn label(self) -> String {
        format!("line {self}")
    }

    pub(super) fn is_label(label: &str) -> bool {
        let numbers = label.strip_prefix("line ").and_then(|rest| rest.split_once(':'));
        numbers.is_some_and(|(line, column)| line.parse::<usize>().is_ok() && column.parse::<usize>().is_ok())
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.line, self.column)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    pub position: Position,
    pub message: String,
}

impl Diagnostic {
    /// `file:line:column: error: message`, then the line of `text` with a mark under the column.
    pub fn render(&self, file: &str, text: &str) -> String {
        const LONGEST_QUOTE: usize = 400;
        let head = format!("{file}:{}: error: {}", self.position, self.message);
        let line = text.trim_start_matches('\u{feff}').lines().nth(self.position.line.saturating_sub(1)).unwrap_or("");
        match line.get(..self.position.column.saturating_sub(1)) {
            Some(before) if !line.trim().is_empty() && line.len() <= LONGEST_QUOTE => {
                let indent: String = before.chars().map(|c| if c == '\t' { c } else { ' ' }).collect();
                format!("{head}\n{line}\n{indent}^")
            }
            _ => head,
        }
    }
}

/// What is wrong with a text: one syntax error, or every fault that the verifier found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(pub Vec<Diagnostic>);

impl Error {
    /// Each diagnostic, as [`Diagnostic::render`] gives it.
    pub fn render(&self, file: &str, text: &str) -> String {
        self.0.iter().map(|diagnostic| diagnostic.render(file, text)).collect::<Vec<_>>().join("\n")
    }
}

impl From<Diagnostic> for Error {
    fn from(diagnostic: Diagnostic) -> Self {
        Self(vec![diagnostic])
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<_> = self.0.iter().map(|each| format!("{}: {}", each.position, each.message)).collect();
        f.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for Error {}

/// An error at a byte offset.
#[derive(Debug)]
pub(super) struct Fault {
    pub at: usize,
    pub message: String,
}

pub(super) type Result<T> = std::result::Result<T, Fault>;

pub(super) fn fault<T>(at: usize, message: impl Into<String>) -> Result<T> {
    Err(Fault { at, message: message.into() })
}

/// The offset at which each line starts.
pub(super) struct Lines(Vec<usize>);

impl Lines {
    pub fn new(text: &str) -> Self {
        Self([0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect())
    }

    pub fn position(&self, at: usize) -> Position {
        let line = self.0.partition_point(|&start| start <= at);
        Position { line, column: at - self.0[line - 1] + 1 }
    }

    pub fn error(&self, fault: Fault) -> Error {
        Diagnostic { position: self.position(fault.at), message: fault.message }.into()
    }
}
