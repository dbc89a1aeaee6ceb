//! Keeps the lists in `docs/operators.md` equal to the operators that the compiler lowers.

use std::path::Path;
use std::{env, fs};

use hip_ep_compiler::{NEWEST_OPSET, operators};

const BEGIN: &str = "<!-- Generated from the compiler's tables. -->\n";
const END: &str = "<!-- End of the generated part. -->\n";
const UPDATE: &str = "HIP_EP_UPDATE_DOCS";

fn lists() -> String {
    let mut text = format!("\nOpsets 7 to {NEWEST_OPSET} of `ai.onnx` are supported.\n\n");
    for domain in operators().chunk_by(|a, b| a.0 == b.0) {
        text += &format!("### `{}` ({})\n\n| | Operators |\n|---|---|\n", domain[0].0, domain.len());
        for row in domain.chunk_by(|a, b| a.1[..1] == b.1[..1]) {
            let names: Vec<&str> = row.iter().map(|&(_, name)| name).collect();
            text += &format!("| {} | {} |\n", &names[0][..1], names.join(", "));
        }
        text += "\n";
    }
    text
}

#[test]
fn the_page_is_current() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/operators.md");
    let page = fs::read_to_string(&path).unwrap();
    let (before, after) = (page.split_once(BEGIN).unwrap().0, page.split_once(END).unwrap().1);
    let current = [before, BEGIN, &lists(), END, after].concat();
    if env::var_os(UPDATE).is_some() {
        return fs::write(&path, current).unwrap();
    }
    assert!(page == current, "docs/operators.md is stale; run `{UPDATE}=1 cargo test -p hip-ep-compiler`");
}
