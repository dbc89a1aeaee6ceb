//! Shows a failed check as a diff: `-` for a pattern that found no line, `+` for a line that no pattern covers.
//!
//! The pairing is loose (regular expressions and variables match anything). It explains a verdict and never makes one.

use similar::{Algorithm, ChangeTag, capture_diff_slices};

pub fn render(checks: &str, prefixes: &[String], output: &str) -> String {
    let patterns: Vec<&str> = checks.lines().filter_map(|line| pattern(line, prefixes)).collect();
    let lines: Vec<&str> = output.lines().collect();
    // A line stands for the pattern that it matches, the next unmatched one first, so that the two compare equal.
    let mut next = 0;
    let mut key = |line: &str| {
        let mut candidates = (next..patterns.len()).chain(0..next);
        let found = candidates.find(|&index| matches(patterns[index], line))?;
        next = found + 1;
        Some(patterns[found])
    };
    let actual: Vec<Option<&str>> = lines.iter().map(|line| key(line)).collect();
    let expected: Vec<Option<&str>> = patterns.iter().copied().map(Some).collect();

    let mut diff = "--- expected\n+++ output\n".to_owned();
    for operation in capture_diff_slices(Algorithm::Myers, &expected, &actual) {
        for change in operation.iter_changes(&expected, &actual) {
            let line = match (change.tag(), change.new_index()) {
                (ChangeTag::Delete, _) | (_, None) => change.value().unwrap_or_default(),
                (_, Some(index)) => lines[index],
            };
            diff += &format!("{} | {line}\n", change.tag());
        }
    }
    diff
}

/// The pattern of a directive that asks for a line.
fn pattern<'a>(line: &'a str, prefixes: &[String]) -> Option<&'a str> {
    let (directive, pattern) = line.split_once("//")?.1.trim_start().split_once(':')?;
    let suffix = prefixes.iter().find_map(|prefix| directive.strip_prefix(prefix.as_str()))?;
    let asks = ["", "-NEXT", "-LABEL", "-DAG"].contains(&suffix) || suffix.starts_with("-COUNT-");
    asks.then(|| pattern.trim())
}

/// Whether the literal words of `pattern` appear in `line` in order.
fn matches(mut pattern: &str, mut line: &str) -> bool {
    while !pattern.is_empty() {
        let holes = [("{{", "}}"), ("[[", "]]")];
        let hole = holes.iter().filter_map(|(open, close)| Some((pattern.find(open)?, *close))).min();
        let (literal, rest) = match hole {
            Some((start, close)) => {
                (&pattern[..start], pattern[start..].split_once(close).map_or("", |(_, rest)| rest))
            }
            None => (pattern, ""),
        };
        for word in literal.split_whitespace() {
            let Some((_, after)) = line.split_once(word) else { return false };
            line = after;
        }
        pattern = rest;
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_the_lost_pattern_and_the_stray_line() {
        let checks = "// CHECK: %[[A:.*]] = add\n// CHECK-NOT: div\n// CHECK-NEXT: mul {{.*}} done\n// CHECK: return\n";
        let diff = render(checks, &["CHECK".to_owned()], "%0 = add\n%1 = sub\nreturn %1\n");
        let expected = "--- expected\n+++ output\n  | %0 = add\n- | mul {{.*}} done\n+ | %1 = sub\n  | return %1\n";
        assert_eq!(diff, expected);
    }
}
