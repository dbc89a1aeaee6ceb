//! `FileCheck`, with a diff after a failure.

use std::path::Path;
use std::{fs, io};

use litcheck_filecheck::litcheck::diagnostics::{FileName, SourceLanguage};
use litcheck_filecheck::litcheck::reporting::PrintDiagnostic;
use litcheck_filecheck::{Config, Dump, Options, Test};

use crate::diff;

pub fn run(checks_path: &Path, input_path: Option<&Path>, options: Options) -> Result<(), String> {
    let read = |path: &Path| fs::read_to_string(path).map_err(|error| format!("{}: {error}", path.display()));
    let checks = read(checks_path)?;
    let input = match input_path {
        Some(path) => read(path)?,
        None => io::read_to_string(io::stdin()).map_err(|error| format!("standard input: {error}"))?,
    };

    let mut prefixes: Vec<_> = options.check_prefixes.iter().map(ToString::to_string).collect();
    if prefixes.is_empty() {
        prefixes.push("CHECK".to_owned());
    }
    let config = Config { options: Options { dump_input: Dump::Never, ..options }, ..Config::default() };
    let load = |name: String, text: &str| {
        config.source_manager().load(SourceLanguage::Unknown, FileName::from(name), text.to_owned())
    };
    let mut test = Test::new(load(checks_path.display().to_string(), &checks), &config);
    match test.verify(load("<output>".to_owned(), &input)) {
        Ok(_) => Ok(()),
        Err(error) => Err(format!("{}\n{}", PrintDiagnostic::new(error), diff::render(&checks, &prefixes, &input))),
    }
}
