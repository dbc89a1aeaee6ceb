//! Reads tokens from text on request. Each method skips the space and comments before its token.

use super::diagnostic::{Result, fault};

#[derive(Clone)]
pub struct Scanner<'a> {
    text: &'a str,
    at: usize,
}

fn continues_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '$' | '.')
}

/// Whether `text` can stand without quotes as the name of an attribute or a symbol.
pub fn is_word(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') && text.chars().all(continues_word)
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, at: 0 }
    }

    /// The text from the next token on.
    pub fn rest(&mut self) -> &'a str {
        loop {
            let rest = self.text[self.at..].trim_start();
            let comment = if rest.starts_with("//") { rest.find(['\n', '\r']).unwrap_or(rest.len()) } else { 0 };
            self.at = self.text.len() - rest.len() + comment;
            if comment == 0 {
                return rest;
            }
        }
    }

    /// The offset of the next token.
    pub fn here(&mut self) -> usize {
        self.rest();
        self.at
    }

    /// The text read since `start`.
    pub fn since(&self, start: usize) -> &'a str {
        self.text[start..self.at].trim_end()
    }

    pub fn expected<T>(&mut self, what: &str) -> Result<T> {
        let found = match self.rest().split_whitespace().next() {
            Some(token) => format!("'{}'", token.chars().take(24).collect::<String>().escape_debug()),
            None => "the end of the text".to_owned(),
        };
        fault(self.at, format!("expected {what}, found {}", found.replace("\\\"", "\"")))
    }

    pub fn sees(&mut self, token: &str) -> bool {
        self.rest().starts_with(token)
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let found = self.sees(token);
        self.at += if found { token.len() } else { 0 };
        found
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { self.expected(&format!("'{token}'")) }
    }

    pub fn take_while(&mut self, accept: impl Fn(char) -> bool) -> &'a str {
        let rest = self.rest();
        let token = &rest[..rest.find(|c| !accept(c)).unwrap_or(rest.len())];
        self.at += token.len();
        token
    }

    /// A bare name, which may hold dots; empty if there is none.
    pub fn word(&mut self) -> &'a str {
        if self.rest().starts_with(|c: char| c.is_ascii_digit()) { "" } else { self.take_while(continues_word) }
    }

    pub fn peek_word(&mut self) -> &'a str {
        self.clone().word()
    }

    pub fn eat_word(&mut self, word: &str) -> bool {
        self.peek_word() == word && self.eat(word)
    }

    /// A name after `%` or `^`, with that mark.
    pub fn marked_name(&mut self, mark: &str, what: &str) -> Result<&'a str> {
        let start = self.here();
        let Some(rest) = self.rest().strip_prefix(mark) else { return self.expected(what) };
        match rest.find(|c| !continues_word(c) && c != '-').unwrap_or(rest.len()) {
            0 => self.expected(what),
            length => {
                self.at += mark.len() + length;
                Ok(self.since(start))
            }
        }
    }

    /// A number that counts something.
    pub fn count<T: std::str::FromStr>(&mut self, what: &str) -> Result<T> {
        let start = self.here();
        match self.take_while(|c| c.is_ascii_digit()) {
            "" => self.expected(what),
            digits => digits.parse().or_else(|_| fault(start, format!("{what} is too large"))),
        }
    }

    /// The text of an integer, a float, `true` or `false`.
    pub fn literal(&mut self) -> Result<&'a str> {
        match self.take_while(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '+')) {
            "" => self.expected("a number"),
            literal => Ok(literal),
        }
    }

    /// The text between a string's quotes, with its escapes as written.
    pub fn raw_string(&mut self) -> Result<&'a str> {
        let start = self.here();
        if !self.eat("\"") {
            return self.expected("a string");
        }
        let bytes = self.text.as_bytes();
        let mut end = self.at;
        loop {
            match bytes.get(end) {
                Some(b'"') => break,
                Some(b'\\') => end += 2,
                Some(b'\n') | None => return fault(start, "this string has no closing quote"),
                Some(_) => end += 1,
            }
        }
        self.at = end + 1;
        Ok(&self.text[start + 1..end])
    }

    pub fn string(&mut self) -> Result<String> {
        let start = self.here();
        let mut raw = self.raw_string()?.bytes();
        let mut bytes = Vec::new();
        while let Some(byte) = raw.next() {
            bytes.push(match (byte, if byte == b'\\' { raw.next() } else { None }) {
                (_, None) => byte,
                (_, Some(b'n')) => b'\n',
                (_, Some(b't')) => b'\t',
                (_, Some(escaped @ (b'"' | b'\\'))) => escaped,
                (_, Some(high)) => match raw.next().and_then(|low| hex_byte(high, low)) {
                    Some(byte) => byte,
                    None => return fault(start, "this string has an unknown escape; write a backslash as \\\\"),
                },
            });
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Skips from the opening bracket that comes next to the one that closes it.
    pub fn skip_brackets(&mut self) -> Result<()> {
        let start = self.here();
        let mut depth = 0_usize;
        loop {
            match self.rest().chars().next() {
                None => return fault(start, "this bracket is never closed"),
                Some('"') => drop(self.raw_string()?),
                Some('-') if self.eat("->") => {}
                Some(c) => {
                    self.at += c.len_utf8();
                    depth += usize::from(matches!(c, '(' | '<' | '[' | '{'));
                    depth = depth.saturating_sub(usize::from(matches!(c, ')' | '>' | ']' | '}')));
                }
            }
            if depth == 0 {
                return Ok(());
            }
        }
    }
}

pub fn hex_byte(high: u8, low: u8) -> Option<u8> {
    let digit = |byte: u8| char::from(byte).to_digit(16);
    Some((digit(high)? * 16 + digit(low)?) as u8)
}
