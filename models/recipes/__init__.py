"""Models exported from PyTorch. Each module has `build(weights, **options)`, which returns a `Network`."""
