"""Time the steps that serving a decoder takes: a token, a draft of several, a batch, and a prompt of 2,048.

The models have seeded int4 weights. A time is the median of a `Run` with the cache bound on the device, and a context
of 512; its logits stay there too. Needs an installation of hip-ep, onnx and onnxruntime, and room for one model in the
temporary folder.
"""

import argparse
import dataclasses
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np  # noqa: E402
import onnxruntime as ort  # noqa: E402

from benchmarks.decode import TOLERANCE, distance  # noqa: E402
from benchmarks.provider import register  # noqa: E402
from benchmarks.work import layer_weights, streamed_bytes  # noqa: E402
from models.decoders import SHAPES, Shape, write  # noqa: E402
from models.decoders.context import Array, Context  # noqa: E402

JSON_VERSION = 1
MODELS = ["llama-3.1-8b", "gpt-oss-20b", "gated-delta-4b"]
# The sequences in each step, and the tokens that it adds to each.
STEPS = [(1, 1), (1, 2), (1, 8), (8, 1)]


@dataclasses.dataclass
class Measurement:
    model: str
    batch: int
    tokens: int
    median_ms: float
    # The weights that a step of one token must read, or two operations for each active weight and token of a prompt.
    bytes: int = 0
    flops: int = 0
    # Of its logits from those of a prompt that ends with the same tokens.
    relative_l2: float = 0

    @property
    def matches(self) -> bool:
        return self.relative_l2 <= TOLERANCE


def open_session(path: Path, device: Any) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices([device], {})
    return ort.InferenceSession(str(path), options, enable_fallback=False)


def median_ms(context: Context, tokens: Array, repeats: int) -> float:
    """Feeds the same tokens at the same place again and again."""
    length, times = context.length, []
    for _ in range(repeats):
        context.length = length
        context.feed(tokens, on_device=True)
        times.append(1e3 * context.seconds)
    return statistics.median(times)


def measure(name: str, shape: Shape, device: Any, folder: Path, args: argparse.Namespace) -> list[Measurement]:
    rng, results = np.random.default_rng(0), []
    path = write(shape, folder / "model.onnx", last_logits=True)
    session, streamed = open_session(path, device), streamed_bytes(path, shape)
    prompt = rng.integers(0, shape.vocabulary, (1, args.prompt))
    milliseconds = median_ms(Context(session, args.prompt), prompt, args.repeats // 6 + 1)
    results.append(Measurement(name, 1, args.prompt, milliseconds, flops=2 * args.prompt * layer_weights(path, shape)))

    del session
    session = open_session(write(shape, path), device)
    # Drafts and batches route their tokens to further experts, so a single step is no measure for them.
    for batch, count in STEPS if shape.pattern == ("attention",) else STEPS[:1]:
        tokens = rng.integers(0, shape.vocabulary, (batch, args.context + count))
        expected = Context(session, tokens.shape[1], batch).feed(tokens)[:, -count:]
        context = Context(session, tokens.shape[1], batch)
        context.feed(tokens[:, : args.context], on_device=True)
        error = distance(context.feed(tokens[:, -count:]), expected)
        context.length = args.context
        milliseconds = median_ms(context, tokens[:, -count:], args.repeats)
        results.append(Measurement(name, batch, count, milliseconds, bytes=streamed, relative_l2=error))
    return results


def report(results: list[Measurement]) -> None:
    single = next(result.median_ms for result in results if (result.batch, result.tokens) == (1, 1))
    for result in results:
        if result.flops:
            rate = f"{result.flops / result.median_ms / 1e9:.0f} TFLOP/s"
        else:
            rate = f"{result.bytes / result.median_ms / 1e6:.0f} GB/s, {result.median_ms / single:.2f} single steps"
        step = f"{result.model}, {result.batch} x {result.tokens} tokens"
        print(f"{step}: {result.median_ms:.3f} ms, {rate}{' MISMATCH' * (not result.matches)}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--install-dir", type=Path, default=ROOT / "install", help="the installation of hip-ep")
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=MODELS)
    parser.add_argument("--tiny", action="store_true", help="shrink everything, to try the script without a GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the measurements here")
    args = parser.parse_args()
    args.context, args.prompt, args.repeats = (16, 32, 1) if args.tiny else (512, 2048, 48)

    device, results = register(args.install_dir), []
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            measured = measure(name, SHAPES[name].small() if args.tiny else SHAPES[name], device, Path(scratch), args)
        report(measured)
        results += measured
    if args.json:
        records = [dataclasses.asdict(result) | {"matches": result.matches} for result in results]
        machine = f"hip-ep on {device.ep_metadata['name']}, through ONNX Runtime {ort.__version__}."
        args.json.write_text(json.dumps({"version": JSON_VERSION, "machine": machine, "results": records}, indent=2))
    return 0 if all(result.matches for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
