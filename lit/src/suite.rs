//! Finds the tests, runs them in parallel and reports.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use litcheck_filecheck::litcheck::reporting::PrintDiagnostic;
use litcheck_lit::{Config, DefaultTestSuiteRegistry, Options, Test, TestFormat, TestStatus};
use litcheck_lit::{TestSuiteRegistry, TestSuiteRegistryExt};

pub fn run(options: Options) -> Result<(), String> {
    if let Some(missing) = options.tests.iter().find(|path| !std::path::Path::new(path).exists()) {
        return Err(format!("there is no test or folder {missing}"));
    }
    let config = &Config { options, ..Config::default() };
    let mut registry = DefaultTestSuiteRegistry::default();
    registry.load(config).map_err(|error| PrintDiagnostic::new(error).to_string())?;
    let mut tests: Vec<Arc<Test>> = registry.tests().filter(|test| config.is_selected(test.name())).collect();
    if tests.is_empty() {
        return Err(format!("no test was selected, of {} found", registry.num_tests()));
    }
    tests.sort_by(|a, b| a.name().cmp(b.name()));

    let (next, failed) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let workers = config.options.workers.unwrap_or_else(|| thread::available_parallelism().map_or(1, usize::from));
    thread::scope(|scope| {
        for _ in 0..workers.max(1) {
            scope.spawn(|| {
                while let Some(test) = tests.get(next.fetch_add(1, Ordering::Relaxed)) {
                    match execute(test, config) {
                        Ok(()) if config.options.verbose => println!("PASS {}", test.path.display()),
                        Ok(()) => {}
                        Err(log) => {
                            failed.fetch_add(1, Ordering::Relaxed);
                            println!("FAIL {}\n{}\n", test.source_path().display(), log.trim_end());
                        }
                    }
                }
            });
        }
    });
    let failed = failed.into_inner();
    println!("lit: {} passed, {failed} failed", tests.len() - failed);
    if failed == 0 { Ok(()) } else { Err("LIT tests failed".to_owned()) }
}

/// Anything but a plain pass is a failure: no test may be skipped or expected to fail.
fn execute(test: &Test, config: &Config) -> Result<(), String> {
    let result = test.config.format.execute(test, config).map_err(|error| PrintDiagnostic::new(error).to_string())?;
    if result.status() == TestStatus::Pass {
        return Ok(());
    }
    // The shell's trace repeats the RUN lines.
    let is_trace = |line: &&str| line.starts_with("+ ") && !line.starts_with("+ |");
    let stderr = result.stderr();
    let log: Vec<_> = stderr.lines().filter(|line| !is_trace(line)).collect();
    Err(format!("{}{}", result.stdout(), log.join("\n")))
}
