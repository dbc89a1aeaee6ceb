//! The runner must be able to fail: on a wrong output, on a failing command in a pipe, and on finding no test.

use std::path::Path;
use std::process::Command;
use std::{fs, str};

#[test]
fn failures_are_counted_and_shown_as_diffs() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("lit-runner");
    fs::create_dir_all(&folder).unwrap();
    for (name, text) in [
        ("lit.suite.toml", include_str!("lit.suite.toml")),
        ("right.mlir", "// RUN: echo apple | FileCheck %s\n// RUN: not false\n// CHECK: apple\n"),
        ("wrong.mlir", "// RUN: echo apple | FileCheck %s\n// CHECK: pear\n"),
        ("piped.mlir", "// RUN: false | cat\n"),
        ("succeeds.mlir", "// RUN: not true\n"),
    ] {
        fs::write(folder.join(name), text).unwrap();
    }
    let lit = |arguments: &[&str]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_litcheck"));
        let output = command.arg("lit").args(arguments).current_dir(&folder).output().unwrap();
        (output.status.success(), str::from_utf8(&output.stdout).unwrap().to_owned())
    };

    let (ok, printed) = lit(&["-j2", "."]);
    assert!(!ok && printed.ends_with("lit: 1 passed, 3 failed\n"), "{printed}");
    assert!(printed.contains("- | pear\n+ | apple\n"), "{printed}");
    assert_eq!(lit(&["right.mlir"]), (true, "lit: 1 passed, 0 failed\n".to_owned()));
    assert_eq!(lit(&["--filter=right", "."]), (true, "lit: 1 passed, 0 failed\n".to_owned()));
    assert!(!lit(&["--filter=nothing", "."]).0);
}
