"""Time the provider beside PyTorch on the same GPU, from a host array in to a host array out.

Each result is first checked against ONNX Runtime's CPU provider. Needs an installation of hip-ep, and PyTorch,
torchvision, transformers, onnx and onnxruntime; it needs neither Rust nor a network.
"""

import argparse
import copy
import dataclasses
import functools
import importlib
import io
import json
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np  # noqa: E402
import onnxruntime as ort  # noqa: E402
import torch  # noqa: E402
from numpy.typing import NDArray  # noqa: E402

from benchmarks.provider import register  # noqa: E402
from models import manifest  # noqa: E402

JSON_VERSION = 1
TOLERANCE = 1e-2
OURS = "hip-ep"
MODELS = {"resnet50": "resnet50-fp16", "bert": "bert-base-fp16", "swin": "swinv2-t-fp16"}
TINY: dict[str, dict[str, int]] = {
    "resnet50": {"depth": 18, "size": 32},
    "swin": {"size": 32},
    "bert": {"length": 16, "vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2},
}

Array = NDArray[Any]
Inputs = dict[str, Array]
Run = Callable[[], Array]


@dataclasses.dataclass
class Measurement:
    model: str
    batch: int
    runner: str
    # From the model file, or from the module, to the first result.
    first_result_s: float
    median_ms: float
    p90_ms: float
    relative_l2: float


def provider_runs(path: Path, inputs: Inputs, device: Any, dynamic: bool) -> list[Run]:
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices([device], {})
    if not dynamic:
        shape = next(iter(inputs.values())).shape
        options.add_free_dimension_override_by_name("batch_size", shape[0])
        options.add_free_dimension_override_by_name("sequence_length", shape[1])
    session = ort.InferenceSession(str(path), options, enable_fallback=False)
    return [lambda: session.run(None, inputs)[0]]


def torch_runs(module: torch.nn.Module, inputs: Inputs, graph: bool, compiled: bool) -> list[Run]:
    """PyTorch's ways to run: with plain copies of the inputs and, on a GPU, with copies through pinned memory."""
    where = "cuda" if torch.cuda.is_available() else "cpu"
    module = copy.deepcopy(module).to(where).to(memory_format=torch.channels_last)

    def forward(*tensors: torch.Tensor) -> torch.Tensor:
        return module(*(x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in tensors))

    if compiled:
        torch.compiler.reset()
        # Set for the process: as an option of one compilation it comes too late, after tracing.
        importlib.import_module("torch._inductor.config").freezing = True  # type: ignore[attr-defined]
    call = torch.compile(forward, dynamic=False) if compiled else forward
    hosts = [torch.from_numpy(array) for array in inputs.values()]
    resident = [host.to(where, copy=True) for host in hosts]
    compute = capture(lambda: call(*resident)) if graph else lambda: call(*resident)

    def run(stages: list[torch.Tensor] | None) -> Array:
        for position, host in enumerate(hosts):
            resident[position].copy_(stages[position].copy_(host) if stages else host, non_blocking=True)
        result: Array = compute().cpu().numpy()
        return result

    pinned = [host.pin_memory() for host in hosts] if where == "cuda" else None
    return [lambda: run(None), lambda: run(pinned)] if pinned else [lambda: run(None)]


def capture(compute: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Records `compute` as a device graph, after the runs that compile and tune it."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            compute()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = compute()

    # The graph holds the addresses of the weights, so it must keep `compute`, which owns them, alive.
    def replay(_owner: object = compute) -> torch.Tensor:
        graph.replay()
        return output

    return replay


def sample(run: Run, seconds: float) -> list[float]:
    """Sorted milliseconds of the runs in about `seconds`, after a third as long of warming up."""
    times: list[float] = []
    for budget, least in [(seconds / 3, 2), (seconds, 5)]:
        times, deadline = [], time.perf_counter() + budget
        while len(times) < least or time.perf_counter() < deadline:
            start = time.perf_counter()
            run()
            times.append((time.perf_counter() - start) * 1e3)
    return sorted(times)


def measure(prepare: Callable[[], list[Run]], expected: Array, seconds: float) -> tuple[float, float, float, float]:
    """Times the fastest of a runner's ways to run. Results are checked before and after, since replays may differ."""
    start = time.perf_counter()
    runs = prepare()
    results = [runs[0]()]
    first_result = time.perf_counter() - start
    times = min((sample(run, seconds / len(runs)) for run in runs), key=statistics.median)
    results += [run() for run in runs]
    if results[0].shape != expected.shape:
        raise ValueError(f"the output has shape {results[0].shape}, not {expected.shape}")
    errors = [np.linalg.norm(result.astype(np.float64) - expected) / np.linalg.norm(expected) for result in results]
    return first_result, statistics.median(times), times[len(times) * 9 // 10], float(np.max(errors))


def benchmark(args: argparse.Namespace, key: str, device: Any, results: list[Measurement]) -> bool:
    """Measures one model at each batch size, going on after a failure. Returns whether all went well."""
    model = manifest.load()[MODELS[key]]
    if args.tiny:
        model = dataclasses.replace(model, name=f"tiny-{key}", options=model.options | TINY[key])
    path = model.make(args.models_dir)
    network = model.network()
    quiet = ort.SessionOptions()
    quiet.add_session_config_entry("session.intra_op.allow_spinning", "0")
    cpu = ort.InferenceSession(str(path), quiet, providers=["CPUExecutionProvider"])

    has_gpu, sound = torch.cuda.is_available(), True
    for batch in args.batch:
        inputs = {name: tensor.numpy() for name, tensor in network.inputs(batch).items()}
        expected = cpu.run(None, inputs)[0].astype(np.float64)
        runners: list[tuple[str, Callable[..., list[Run]], tuple[Any, ...]]] = [
            (OURS, provider_runs, (path, inputs, device, args.dynamic))
        ]
        if not args.no_torch:
            runners.append(("eager", torch_runs, (network.module, inputs, False, False)))
        if has_gpu and not args.no_torch:
            runners.append(("graph", torch_runs, (network.module, inputs, True, False)))
        if args.compile:
            runners.append(("compile", torch_runs, (network.module, inputs, has_gpu, True)))
        for runner, prepare, arguments in runners:
            try:
                figures = measure(functools.partial(prepare, *arguments), expected, args.seconds)
            except Exception:
                print(f"{model.name} batch {batch} {runner}: FAILED\n{traceback.format_exc(limit=-3)[-1500:]}")
                sound = False
                continue
            result = Measurement(model.name, batch, runner, *figures)
            matches = result.relative_l2 <= TOLERANCE
            print(
                f"{model.name} batch {batch} {runner}: {result.median_ms:.3f} ms (p90 {result.p90_ms:.3f}),",
                f"first result {result.first_result_s:.2f} s, relative L2 {result.relative_l2:.1e}",
                *([] if matches else ["MISMATCH"]),
            )
            results.append(result)
            sound &= matches
    return sound


def print_table(results: list[Measurement]) -> None:
    """Median milliseconds; beside each of PyTorch's, our speed over its speed."""
    runners = list(dict.fromkeys(result.runner for result in results))
    found = {(result.model, result.batch, result.runner): result for result in results}
    rows = [["Model", "Batch", *(f"{name if name == OURS else 'PyTorch ' + name}, ms" for name in runners)]]
    for model, batch in dict.fromkeys((result.model, result.batch) for result in results):
        ours, cells = found.get((model, batch, OURS)), []
        for result in (found.get((model, batch, runner)) for runner in runners):
            if result is None or not result.relative_l2 <= TOLERANCE:
                cells.append("failed" if result is None else "wrong")
            elif ours is None or result is ours or not ours.relative_l2 <= TOLERANCE:
                cells.append(f"{result.median_ms:.3f}")
            else:
                cells.append(f"{result.median_ms:.3f} ({result.median_ms / ours.median_ms:.2f}x)")
        rows.append([model, str(batch), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)), "|")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--install-dir", type=Path, default=ROOT / "install", help="the installation of hip-ep")
    parser.add_argument("--models-dir", type=Path, default=ROOT / ".deps" / "models", help="where exports are kept")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--device", choices=["auto", "hip", "cuda", "sim"], help="default: $HIP_EP_DEVICE, else auto")
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument("--compile", action="store_true", help="add torch.compile: frozen weights, replayed as a graph")
    peers.add_argument("--no-torch", action="store_true", help="time the provider alone")
    parser.add_argument("--dynamic", action="store_true", help="leave our batch size and length dynamic")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to time each runner (default: 1)")
    parser.add_argument("--tiny", action="store_true", help="shrink the models, to try the script without a GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the measurements here")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    if args.device:
        os.environ["HIP_EP_DEVICE"] = args.device
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    results: list[Measurement] = []
    with tempfile.TemporaryDirectory() as scratch:
        # An empty cache, so that the time to the first result includes compiling.
        os.environ.setdefault("HIP_EP_CACHE_DIR", scratch)
        args.models_dir = Path(scratch) / "models" if args.tiny else args.models_dir.resolve()
        device = register(args.install_dir)
        sound = all([benchmark(args, key, device, results) for key in args.models])

    about = device.ep_metadata
    peer = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    machine = (
        f"hip-ep on {about['name']}, compiled for {about['arch']}, through ONNX Runtime {ort.__version__}, "
        f"{'dynamic' if args.dynamic else 'fixed'} shapes; PyTorch {torch.__version__} on {peer}."
    )
    print(f"\n{machine}\nMedians. In brackets, our speed over PyTorch's.")
    if about["device"] == "sim":
        print("These are the simulator's times, which say nothing of a GPU's.")
    print_table(results)
    if args.json:
        record = {"version": JSON_VERSION, "machine": machine, "results": list(map(dataclasses.asdict, results))}
        args.json.write_text(json.dumps(record, indent=2) + "\n")
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
