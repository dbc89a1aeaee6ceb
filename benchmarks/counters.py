"""Report how tight the gfx1151 code is, from the simulator's counters. It needs no GPU, and times nothing.

A main loop's figures are the difference between two runs that differ only in the length of the summed axis.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "hip-ep" / "tests")]
os.environ.update(ORT_DISABLE_TELEMETRY="1", HIP_EP_DEVICE="sim", HIP_EP_SIM_ARCH="gfx1151")

import numpy as np  # noqa: E402

from harness import F16, Graph, Launch, check, provider_session, record_launches  # noqa: E402
from harness.quantize import quantized  # noqa: E402
from models.decoders import SHAPES, write  # noqa: E402
from models.decoders.context import Context  # noqa: E402

BESIDE_WMMA = ("valu", "dot", "lds", "global_load", "global_store", "scratch")


def launch_of(stem: str, graph: Graph) -> Launch:
    """Checks a model against the CPU, and gives the counters of its kernel of one kind."""
    return next(launch for launch in check(graph).launches if launch["kernel"].startswith(stem))


def product(depth: int) -> Graph:
    g = Graph()
    return g.output(g.MatMul(g.input(F16, [1024, depth]), g.weight(F16, [depth, 1024])))


def convolution(depth: int) -> Graph:
    g = Graph()
    x, weights = g.input(F16, [5, depth // 4, 28, 28]), g.weight(F16, [256, depth // 4, 3, 3])
    return g.output(g.Conv(x, weights, pads=[1, 1, 1, 1]))


def int4_product(depth: int, rows: int = 1024, columns: int = 1024) -> Graph:
    g = Graph()
    weights, scales, _, _ = quantized(F16, columns, depth, 4, 32, None)
    inputs = g.input(F16, [rows, depth]), weights.reshape(columns, -1, 16), scales
    return g.output(g.MatMulNBits(*inputs, K=depth, N=columns, block_size=32, domain="com.microsoft"))


def main_loop(title: str, build: Callable[[int], Graph]) -> None:
    short, long = (launch_of("mma", build(depth)) for depth in (512, 1024))
    wmma, *others = (long["instructions"][name] - short["instructions"][name] for name in ("wmma", *BESIDE_WMMA))
    conflicts, hidden = (long[key] - short[key] for key in ("lds_bank_conflicts", "wmma_during_loads"))
    figures = [f"{sum(others) / wmma:.2f}", conflicts, f"{hidden / wmma:.0%}", long["vgprs"], long["spills"]]
    print(f"| {title} | {' | '.join(map(str, figures))} |")


def decode_projection(depth: int, columns: int) -> None:
    launch = launch_of("gemv", int4_product(depth, rows=1, columns=columns))
    dots = launch["instructions"]["dot"] * 32 / (depth * columns)
    figures = [launch["grid"][0], f"{dots:.2f}", launch["vgprs"], launch["spills"]]
    print(f"| {depth} to {columns} | {' | '.join(map(str, figures))} |")


def decode_step(name: str, layers: int, folder: Path) -> list[Launch]:
    path = write(SHAPES[name].small().cut(layers), folder / f"{name}-{layers}.onnx")
    context = Context(provider_session(path), capacity=64)
    context.feed(np.ones((1, 8), np.int64))
    with record_launches() as launches:
        context.feed(np.ones((1, 1), np.int64))
    return launches


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HIP_EP_SIM_STATS"] = str(Path(scratch) / "launches.jsonl")
        print("| Main loop | Other instructions per WMMA | LDS conflicts | WMMAs under loads | VGPRs | Spills |")
        print("|---|---|---|---|---|---|")
        main_loop("fp16 MatMul", product)
        main_loop("fp16 3x3 Conv", convolution)
        main_loop("int4 prefill", int4_product)
        print("\n| int4 decode | Workgroups | Dot instructions per weight | VGPRs | Spills |\n|---|---|---|---|---|")
        decode_projection(2048, 2048)
        decode_projection(4096, 1024)
        fewer, more = (decode_step("llama-3.1-8b", layers, Path(scratch)) for layers in (2, 3))
        print(f"\nA Llama layer takes {len(more) - len(fewer)} launches in a decode step.")


if __name__ == "__main__":
    main()
