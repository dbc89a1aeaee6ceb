"""Time the host's share of a decode step: a `Run` on the simulator with its kernels left out.

It includes ONNX Runtime, its Python binding and the simulator's bookkeeping, and leaves out a real driver's cost.
"""

import argparse
import dataclasses
import os
import statistics
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
os.environ.update(ORT_DISABLE_TELEMETRY="1", HIP_EP_DEVICE="sim", HIP_EP_SIM_DRY="1")

import numpy as np  # noqa: E402
import onnxruntime as ort  # noqa: E402

from benchmarks.provider import register  # noqa: E402
from models.decoders import SHAPES, write  # noqa: E402
from models.decoders.context import Context  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--install-dir", type=Path, default=os.environ.get("HIP_EP_INSTALL_DIR", ROOT / "install"))
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices([register(args.install_dir)], {})
    shape = dataclasses.replace(SHAPES["llama-3.1-8b"].small(), layers=args.layers)
    with tempfile.TemporaryDirectory() as folder:
        path = write(shape, Path(folder) / "model.onnx", last_logits=True)
        session = ort.InferenceSession(str(path), options, enable_fallback=False)

    print(f"{args.layers} layers, {len(session.get_inputs())} inputs, {len(session.get_outputs())} outputs")
    for padded, mask in [(True, "a mask of fixed length"), (False, "a mask that grows")]:
        context, times = Context(session, capacity=1024, padded=padded), []
        for step in range(args.steps):
            context.length = 512 + step % 256
            context.feed(np.zeros((1, 1), np.int64))
            times.append(context.seconds * 1e6)
        print(f"{mask}: median {statistics.median(times):.1f} us")


if __name__ == "__main__":
    main()
