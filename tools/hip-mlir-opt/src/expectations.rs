//! `--verify-diagnostics`: matches errors with comments such as `// expected-error @+1 {{part of the message}}`.

use hip_ep_ir::mlir::{Diagnostic, Position};

const KINDS: [&str; 4] = ["error", "warning", "remark", "note"];

/// The errors that no comment of `text` announces, and one for each comment that no error answers.
pub fn unmet(text: &str, mut errors: Vec<Diagnostic>) -> Vec<Diagnostic> {
    let lines: Vec<&str> = text.lines().collect();
    let mut unmet = Vec::new();
    for (index, line) in lines.iter().enumerate() {
        let Some((column, kind, rest)) = comment(line) else { continue };
        let position = Position { line: index + 1, column };
        let Some((target, wanted)) = expectation(rest, index, &lines) else {
            let message = format!("write this as `expected-{kind} @+1 {{{{text}}}}`, with @above, @below or no place");
            unmet.push(Diagnostic { position, message });
            continue;
        };
        let answers = |error: &Diagnostic| error.position.line == target + 1 && error.message.contains(wanted);
        match errors.iter().position(answers).filter(|_| kind == "error") {
            Some(answer) => drop(errors.remove(answer)),
            None => {
                unmet.push(Diagnostic { position, message: format!("expected {kind} \"{wanted}\" was not produced") })
            }
        }
    }
    let unexpected =
        |error: Diagnostic| Diagnostic { message: format!("unexpected error: {}", error.message), ..error };
    errors.into_iter().map(unexpected).chain(unmet).collect()
}

/// The column of a line's expectation, its kind, and the text after that.
fn comment(line: &str) -> Option<(usize, &'static str, &str)> {
    let (before, rest) = line.split_once("expected-").filter(|(before, _)| before.trim_end().ends_with("//"))?;
    KINDS.into_iter().find_map(|kind| Some((before.len() + 1, kind, rest.strip_prefix(kind)?)))
}

/// The index of the line that an expectation points at, and its text.
fn expectation<'a>(rest: &'a str, index: usize, lines: &[&str]) -> Option<(usize, &'a str)> {
    let (place, wanted) = rest.split_once("{{")?;
    let is_code = |other: &usize| comment(lines[*other]).is_none();
    let target = match place.trim() {
        "" => index,
        "@above" => (0..index).rfind(is_code)?,
        "@below" => (index + 1..lines.len()).find(is_code)?,
        offset => index.checked_add_signed(offset.strip_prefix('@')?.parse().ok()?)?,
    };
    Some((target, wanted.rsplit_once("}}")?.0))
}
