//! Seeded damage to MLIR text and to manifests. The crate in `fuzz` searches further with the same properties.

mod properties;

const MANIFEST: &str = include_str!("seeds/manifest.json");
const TEXTS: [&str; 2] =
    [include_str!("../../../../lit/tests/text/onnx.mlir"), include_str!("../../../../lit/tests/text/primitives.mlir")];
const EDGES: [&str; 8] =
    ["0", "1", "-1", "64", "16777216", "4294967296", "9223372036854775807", "18446744073709551615"];

/// Replaces one to three of the seed's tokens, with others of its own or with numbers at the edge of a type.
fn assail(seed: &str, rounds: usize, property: fn(&[u8]) -> bool) -> usize {
    let rounds = if std::env::var_os("HIP_EP_TEST_FULL").is_some() { 20 * rounds } else { rounds };
    let tokens: Vec<&[u8]> =
        seed.as_bytes().chunk_by(|a, b| a.is_ascii_alphanumeric() && b.is_ascii_alphanumeric()).collect();
    let mut random = fastrand::Rng::with_seed(1);
    assert!(property(seed.as_bytes()), "the seed is refused");
    let mut accepted = || {
        let mut damaged = tokens.clone();
        for _ in 0..random.usize(1..=3) {
            let at = random.usize(..tokens.len());
            damaged[at] = match random.u8(..4) {
                0 => b"",
                1 | 2 if tokens[at][0].is_ascii_digit() => EDGES[random.usize(..EDGES.len())].as_bytes(),
                _ => tokens[random.usize(..tokens.len())],
            };
        }
        property(&damaged.concat())
    };
    (0..rounds).filter(|_| accepted()).count()
}

#[test]
fn damaged_text_is_refused_or_prints_stably() {
    let samples = TEXTS.into_iter().flat_map(|text| text.split("// -----"));
    let printed = samples.map(|sample| hip_ep_ir::mlir::print(&hip_ep_ir::mlir::parse(sample).unwrap()));
    assert!(printed.map(|seed| assail(&seed, 300, properties::text)).sum::<usize>() > 20);
}

#[test]
fn a_damaged_manifest_is_refused_or_can_be_written_again() {
    assert!(assail(MANIFEST, 2000, properties::manifest) > 20);
}
