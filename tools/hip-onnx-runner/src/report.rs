//! Standard output: lines as things happen, or with `--json` one object at the end.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;
use hip_ep_tools::Tensor;
use serde_json::{Map, Value, json};

const JSON_VERSION: u32 = 1;

pub struct Report {
    json: bool,
    fields: Map<String, Value>,
}

impl Report {
    pub fn new(json: bool) -> Self {
        Self { json, fields: Map::new() }
    }

    pub fn line(&self, line: impl Display) {
        if !self.json {
            print(line);
        }
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.fields.insert(key.to_owned(), value.into());
    }

    pub fn set_tensors(&mut self, key: &str, tensors: &[(String, Tensor)]) {
        let describe =
            |(name, it): &(String, Tensor)| json!({"name": name, "type": it.element.tag(), "shape": it.shape});
        self.set(key, tensors.iter().map(describe).collect::<Value>());
    }

    pub fn finish(mut self, result: &Result<()>) {
        self.set("version", JSON_VERSION);
        self.set("ok", result.is_ok());
        self.set("error", result.as_ref().err().map(|error| format!("{error:#}")));
        if self.json {
            print(format_args!("{:#}", Value::Object(self.fields)));
        }
    }
}

/// A reader that has seen enough, as `head` does, must not stop the dumps or change the exit status.
fn print(line: impl Display) {
    if let Err(error) = writeln!(io::stdout(), "{line}")
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        eprintln!("Cannot write to standard output: {error}");
        std::process::exit(1);
    }
}
