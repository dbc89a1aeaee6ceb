"""The models that the tests and benchmarks run: a manifest, and the recipes that make them."""
