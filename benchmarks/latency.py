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
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from benchmarks.provider import register  # noqa: E402
from benchmarks.torch_device import DEVICE, capture  # noqa: E402
from models import manifest  # noqa: E402

JSON_VERSION = 1
TOLERANCE = 1e-2
OURS, DYNAMIC = "hip-ep", "hip-ep, dynamic"
# Whether each of PyTorch's runners replays a graph, and whether it compiles.
PEERS = {"eager": (False, False), "graph": (True, False), "compile": (True, True)}
BATCHES = {"resnet50": [1, 32], "bert": [1, 32], "swin": [1]}
MODELS = {"resnet50": "resnet50-fp16", "bert": "bert-base-fp16", "swin": "swinv2-t-fp16"}
TINY: dict[str, dict[str, Any]] = {
    "resnet50": {"depth": 18, "size": 32},
    "swin": {"name": "swin_t", "size": 32},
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
    matches: bool
    flops: int
    # The median of later sessions, whose kernels are in the cache.
    warm_open_s: float | None = None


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
    module = copy.deepcopy(module).to(DEVICE).to(memory_format=torch.channels_last)

    def forward(*tensors: torch.Tensor) -> torch.Tensor:
        return module(*(x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in tensors))

    if compiled:
        torch.compiler.reset()
        # Set for the process: as an option of one compilation it comes too late, after tracing.
        importlib.import_module("torch._inductor.config").freezing = True  # type: ignore[attr-defined]
    call = torch.compile(forward, dynamic=False) if compiled else forward
    hosts = [torch.from_numpy(array) for array in inputs.values()]
    resident = [host.to(DEVICE, copy=True) for host in hosts]
    compute = capture(lambda: call(*resident)) if graph and DEVICE == "cuda" else lambda: call(*resident)

    def run(stages: list[torch.Tensor] | None) -> Array:
        for position, host in enumerate(hosts):
            resident[position].copy_(stages[position].copy_(host) if stages else host, non_blocking=True)
        result: Array = compute().cpu().numpy()
        return result

    pinned = [host.pin_memory() for host in hosts] if DEVICE == "cuda" else None
    return [lambda: run(None), lambda: run(pinned)] if pinned else [lambda: run(None)]


def sample(run: Callable[[], object], seconds: float) -> list[float]:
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


def time_opening(prepare: Callable[[], list[Run]]) -> float:
    start = time.perf_counter()
    session = prepare()
    seconds = time.perf_counter() - start
    del session
    return seconds


def count_flops(module: torch.nn.Module, inputs: Inputs) -> int:
    """The operations in the products and convolutions."""
    with FlopCounterMode(display=False) as counter:
        copy.deepcopy(module).float()(
            *(torch.tensor(x, dtype=torch.float32 if x.dtype.kind == "f" else None) for x in inputs.values())
        )
    return int(counter.get_total_flops())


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

    sound = True
    flops = count_flops(network.module, {name: tensor.numpy() for name, tensor in network.inputs(1).items()})
    for batch in args.batch or ([2] if args.tiny else BATCHES[key]):
        inputs = {name: tensor.numpy() for name, tensor in network.inputs(batch).items()}
        expected = cpu.run(None, inputs)[0].astype(np.float64)
        runners = {OURS: functools.partial(provider_runs, path, inputs, device, False)}
        if key == "bert":
            runners[DYNAMIC] = functools.partial(provider_runs, path, inputs, device, True)
        runners |= {peer: functools.partial(torch_runs, network.module, inputs, *PEERS[peer]) for peer in args.peers}
        for runner, prepare in runners.items():
            try:
                figures = measure(prepare, expected, args.seconds)
            except Exception:
                print(f"{model.name} batch {batch} {runner}: FAILED\n{traceback.format_exc(limit=-3)[-1500:]}")
                sound = False
                continue
            result = Measurement(model.name, batch, runner, *figures, figures[-1] <= TOLERANCE, flops * batch)
            if runner == OURS:
                result.warm_open_s = statistics.median(time_opening(prepare) for _ in range(1 if args.tiny else 5))
            print(
                f"{model.name} batch {batch} {runner}: {result.median_ms:.3f} ms (p90 {result.p90_ms:.3f}),",
                f"first result {result.first_result_s:.2f} s, relative L2 {result.relative_l2:.1e}",
                *([f"warm open {result.warm_open_s:.2f} s"] if result.warm_open_s else []),
                *([] if result.matches else ["MISMATCH"]),
            )
            results.append(result)
            sound &= result.matches
    return sound


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--install-dir", type=Path, default=ROOT / "install", help="the installation of hip-ep")
    parser.add_argument("--models-dir", type=Path, default=ROOT / ".deps" / "models", help="where exports are kept")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batch", nargs="+", type=int, help="default: 1, and but for swin, 32")
    parser.add_argument("--device", choices=["auto", "hip", "cuda", "sim"], help="default: $HIP_EP_DEVICE, else auto")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["eager", "graph"], help="how to run PyTorch")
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
        f"hip-ep on {about['name']}, compiled for {about['arch']}, through ONNX Runtime {ort.__version__}; "
        f"PyTorch {torch.__version__} on {peer}."
    )
    print(machine)
    if about["device"] == "sim":
        print("These are the simulator's times, which say nothing of a GPU's.")
    if args.json:
        record = {"version": JSON_VERSION, "machine": machine, "results": list(map(dataclasses.asdict, results))}
        args.json.write_text(json.dumps(record, indent=2) + "\n")
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
