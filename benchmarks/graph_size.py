"""Time the opening of graphs of several forms and sizes, each in a process of its own, on the simulator.

The provider's seconds are the phases that HIPDNN_EP_TIMING logs, less compiling kernels, whose number is printed. The
session's seconds and the peak memory include ONNX Runtime's own.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "hip-ep" / "tests"))
os.environ.update(ORT_DISABLE_TELEMETRY="1", HIP_EP_DEVICE="sim", HIPDNN_EP_TIMING="1", HIPDNN_EP_DEBUG="1")

from harness import F32, Graph, assert_close, cpu_session, provider_session, random_inputs  # noqa: E402
from harness.resources import status_bytes  # noqa: E402


def layers(g: Graph, x: str, nodes: int) -> str:
    """Residual blocks, each with its own weights."""
    for _ in range(nodes // 5):
        hidden = g.Tanh(g.Add(g.MatMul(x, g.weight(F32, [16, 16], (-0.01, 0.01))), g.weight(F32, [16])))
        x = g.LayerNormalization(g.Add(x, hidden), g.weight(F32, [16], (0.99, 1.01)))
    return x


def chain(g: Graph, x: str, nodes: int) -> str:
    """Elementwise operators, any of which could fuse with the next."""
    start = x
    for _ in range(nodes // 2):
        x = g.Add(g.Tanh(x), start)
    return x


def branches(g: Graph, x: str, nodes: int) -> str:
    """One value with thousands of users, whose results are summed in pairs."""
    parts = [g.Tanh(g.MatMul(x, g.weight(F32, [16, 16], (-0.3, 0.3)))) for _ in range(nodes // 3)]
    for first in range(0, 2 * len(parts) - 2, 2):
        parts.append(g.Add(parts[first], parts[first + 1]))
    return str(parts[-1])


def shapes(g: Graph, x: str, nodes: int) -> str:
    """Arithmetic on dynamic shapes, as exporters write it."""
    for _ in range(nodes // 7):
        rows = g.Slice(g.Shape(x), [0], [1])
        heads = g.Softmax(g.Reshape(x, g.Concat(rows, [4, 4], axis=0)))
        x = g.Reshape(g.Transpose(heads, perm=[0, 2, 1]), [-1, 16])
    return x


FORMS: dict[str, Callable[[Graph, str, int], str]] = {form.__name__: form for form in (layers, chain, branches, shapes)}


def open_once(path: Path, check: bool) -> None:
    Path("/proc/self/clear_refs").write_text("5")
    before, start = status_bytes("VmRSS"), time.perf_counter()
    session = provider_session(path, optimize=False)
    print(time.perf_counter() - start, status_bytes("VmHWM") - before)
    if check:
        inputs = random_inputs(path, {"n": 3})
        assert_close(session.run(None, inputs)[0], cpu_session(path).run(None, inputs)[0], tolerance=1e-4)


def measure(form: str, nodes: int, folder: Path, flags: list[str]) -> str:
    g = Graph()
    path = g.output(FORMS[form](g, g.input(F32, ["n", 16]), nodes)).save(folder / "model.onnx")
    done = subprocess.run([sys.executable, __file__, "--open", path, *flags], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    seconds, peak = map(float, done.stdout.split())
    phases = {name: float(time) for name, time in re.findall(r"\[Session\] (.*): (.*)s", done.stderr)}
    compiling, (kernels,) = phases.pop("compile kernels"), re.findall(r" kernels=(\d+)", done.stderr)
    detail = ", ".join(f"{name} {time:.2f}" for name, time in phases.items())
    return (
        f"{form} {nodes}: provider {sum(phases.values()):.2f} s ({detail}), session {seconds - compiling:.2f} s, "
        f"peak {peak / 1e6:.0f} MB, {kernels} kernels"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--nodes", nargs="+", type=int, default=[5000, 50000])
    parser.add_argument("--check", action="store_true", help="also compare one run with the CPU provider's")
    parser.add_argument("--open", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.open:
        return open_once(args.open, args.check)
    with tempfile.TemporaryDirectory() as folder:
        for form in args.forms:
            for nodes in args.nodes:
                print(measure(form, nodes, Path(folder), ["--check"] * args.check), flush=True)


if __name__ == "__main__":
    main()
