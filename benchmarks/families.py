"""Time one model of each family beside PyTorch on the same GPU, with inputs and outputs on the device.

The peer is torch.compile, frozen and replayed as a graph; for a recurrent layer it is the module itself. It computes in
fp32 beside our fp32, and otherwise in fp16. Our result is checked against PyTorch's in fp32. Needs an installation of
hip-ep, and PyTorch, torchvision, transformers, diffusers, onnx and onnxruntime.
"""

import argparse
import importlib
import json
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort  # noqa: E402
import torch  # noqa: E402

from benchmarks.decode import distance  # noqa: E402
from benchmarks.latency import TOLERANCE, sample  # noqa: E402
from benchmarks.provider import register  # noqa: E402
from benchmarks.torch_device import DEVICE, capture  # noqa: E402
from benchmarks.tuning import bind  # noqa: E402
from models.families import WORKLOADS, Workload  # noqa: E402

JSON_VERSION = 1
# Of a model of bytes from the one that it was quantised from.
QUANTISED_TOLERANCE = 1e-1


def peer(module: torch.nn.Module, inputs: list[torch.Tensor]) -> Callable[[], object]:
    if any(tensor.dim() == 4 for tensor in inputs):
        module = module.to(memory_format=torch.channels_last)
    torch.compiler.reset()
    is_recurrent = any(isinstance(part, torch.nn.RNNBase) for part in module.modules())
    call = module if is_recurrent else torch.compile(module, dynamic=False)
    replay = capture(lambda: call(*inputs))

    def step() -> None:
        replay()
        torch.cuda.synchronize()

    return step


def measure(workload: Workload, device: Any, args: argparse.Namespace) -> dict[str, Any]:
    path, sizes = workload.make(args.models_dir)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices([device], workload.provider_options)
    for name, size in sizes.items():
        options.add_free_dimension_override_by_name(name, size)
    session = ort.InferenceSession(str(path), options, enable_fallback=False)

    network = workload.network("float16" if workload.kind == "fp16" else "float32")
    inputs = network.inputs(workload.batch)
    result, step = bind(session, {name: tensor.numpy() for name, tensor in inputs.items()})

    def in_type(dtype: torch.dtype) -> tuple[torch.nn.Module, list[torch.Tensor]]:
        tensors = [x.to(DEVICE, dtype if x.is_floating_point() else x.dtype) for x in inputs.values()]
        return network.module.to(DEVICE, dtype), tensors

    module, tensors = in_type(torch.float32)
    error = distance(result, module(*tensors).cpu().numpy())
    record: dict[str, Any] = {"workload": workload.name, "batch": workload.batch, "relative_l2": error}
    record["matches"] = error <= (QUANTISED_TOLERANCE if workload.kind in ("qdq", "dyn8") else TOLERANCE)
    record["median_ms"], record["peer_ms"] = statistics.median(sample(step, args.seconds)), None
    if DEVICE == "cuda":
        timed = peer(*in_type(torch.float32 if workload.kind == "fp32" else torch.float16))
        record["peer_ms"] = statistics.median(sample(timed, args.seconds))
    return record


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--install-dir", type=Path, default=ROOT / "install", help="the installation of hip-ep")
    kept = ROOT / ".deps" / "models" / "families"
    parser.add_argument("--models-dir", type=Path, default=kept, help="where exports are kept")
    parser.add_argument("--families", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=0.5, help="how long to time each side (default: 0.5)")
    parser.add_argument("--tiny", action="store_true", help="shrink the models, to try the script without a GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the measurements here")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    importlib.import_module("torch._inductor.config").freezing = True  # type: ignore[attr-defined]

    device, results = register(args.install_dir), []
    for name in args.families:
        record = measure(WORKLOADS[name].shrunk() if args.tiny else WORKLOADS[name], device, args)
        beside = f", PyTorch {record['peer_ms']:.3f} ms" if record["peer_ms"] else ""
        verdict = f"relative L2 {record['relative_l2']:.0e}{' MISMATCH' * (not record['matches'])}"
        print(f"{name}, batch {record['batch']}: {record['median_ms']:.3f} ms{beside}, {verdict}", flush=True)
        results.append(record)
    if args.json:
        machine = f"hip-ep on {device.ep_metadata['name']}, through ONNX Runtime {ort.__version__}."
        args.json.write_text(json.dumps({"version": JSON_VERSION, "machine": machine, "results": results}, indent=2))
    return 0 if all(record["matches"] for record in results) else 1


if __name__ == "__main__":
    sys.exit(main())
