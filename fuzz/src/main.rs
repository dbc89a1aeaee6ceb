//! Takes an input that starts with a brace for an artifact's manifest, and any other for MLIR text.

#![no_main]

#[path = "../../hip-ep/program/tests/damage/properties.rs"]
mod properties;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = if bytes.starts_with(b"{") { properties::manifest(bytes) } else { properties::text(bytes) };
});
