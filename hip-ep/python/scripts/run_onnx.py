#!/usr/bin/env python3
"""Run a model on random inputs through the onnxruntime_ep_hip wheel, or start a script that uses onnxruntime-genai."""

import argparse
import os
import subprocess
import sys
import time
from typing import Any

try:
    import numpy as np

    import onnxruntime_ep_hip as hip
except ImportError as error:
    sys.exit(f"error: {error}; install the wheel in wheels/ first")


def random_input(value: Any, rng: np.random.Generator) -> Any:
    """Dynamic dimensions are 1. Integers are valid as indices and as masks: ones in a mask, else zeros."""
    element = value.type.removeprefix("tensor(").removesuffix(")")
    try:
        dtype = np.dtype({"float": "float32"}.get(element, element))
    except TypeError:
        raise ValueError(f"input '{value.name}' is {value.type}, which NumPy cannot hold") from None
    shape = [size if isinstance(size, int) else 1 for size in value.shape]
    if dtype.kind == "f":
        return rng.uniform(-1, 1, shape).astype(dtype)
    return np.full(shape, "mask" in value.name.lower(), dtype)


def run(model: str) -> None:
    session, rng = hip.create_session(model, cpu_fallback=False), np.random.default_rng(42)
    inputs = {value.name: random_input(value, rng) for value in session.get_inputs()}
    start = time.perf_counter()
    outputs = session.run(None, inputs)
    print(f"Inference: {(time.perf_counter() - start) * 1e6:.0f} us")
    for value, output in zip(session.get_outputs(), outputs, strict=True):
        print(f"{value.name}: {value.type} {list(np.shape(output))}")
    print(f"OK - {len(outputs)} output tensor(s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="an .onnx file")
    parser.add_argument("--benchmark", nargs=argparse.REMAINDER, help="a Python script, and its arguments")
    args = parser.parse_args()
    if bool(args.model) == bool(args.benchmark):
        parser.error("give either a model, or --benchmark and a script")
    if args.benchmark:
        environment = {**os.environ, "AMDGPU_EP_PATH": hip.get_library_path()}
        sys.exit(subprocess.call([sys.executable, *args.benchmark], env=environment))
    try:
        run(args.model)
    except Exception as error:  # ONNX Runtime's errors have no narrower base.
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
