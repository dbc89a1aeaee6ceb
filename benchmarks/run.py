"""Run every benchmark, and print one table of our speed beside torch.compile's and the GPU's ceiling.

`encoders` is latency.py, `decoders` is decode.py and steps.py, and `networks` is families.py; they need a PyTorch that
drives the GPU. `gfx1151` is counters.py, estimates.py and triton_race.py, which need hiprtc, Triton and no GPU.
`families` estimates the networks there, and needs PyTorch and diffusers to export them. None needs Rust or a network.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks import torch_device  # noqa: E402

JSON_VERSION = 1
PARTS = ["encoders", "decoders", "networks", "gfx1151", "families"]
# By the name of its record: each script, and its part.
SCRIPTS = {
    "encoders": ("latency.py", "encoders"),
    "decoders": ("decode.py", "decoders"),
    "steps": ("steps.py", "decoders"),
    "networks": ("families.py", "networks"),
    "gfx1151": ("counters.py", "gfx1151"),
    "estimates": ("estimates.py", "gfx1151"),
    "triton": ("triton_race.py", "gfx1151"),
    "families": ("estimates.py", "families"),
}

Record = dict[str, Any]


class Row(NamedTuple):
    workload: str
    unit: str
    ours: float
    peer: float | None
    # The work that any implementation must do.
    flops: float = 0
    bytes: float = 0


def encoder_rows(results: list[Record]) -> list[Row]:
    found = {(result["model"], result["batch"], result["runner"]): result for result in results if result["matches"]}
    times, openings = [], []
    for (model, batch, runner), ours in found.items():
        if runner.startswith("hip-ep"):
            peer, name = found.get((model, batch, "compile"), {}), f"{model}, batch {batch}"
            dynamic = runner.removeprefix("hip-ep")
            times.append(Row(name + dynamic, "ms", ours["median_ms"], peer.get("median_ms"), ours["flops"]))
            if batch == 1 and not dynamic:
                openings.append(Row(f"{model}, first result", "s", ours["first_result_s"], peer.get("first_result_s")))
                openings.append(Row(f"{model}, opened with a warm cache", "s", ours["warm_open_s"], None))
    return times + openings


def decoder_rows(record: Record) -> list[Row]:
    rows = []
    for result in (result for result in record["results"] if result["matches"]):
        model, context = result["model"], record["context"]
        step = result["decode_ms"], result["peer_decode_ms"]
        rows.append(Row(f"{model}, decode at {context}", "ms", *step, bytes=result["streamed_bytes"]))
        prompt = result["prefill_ms"], result["peer_prefill_ms"]
        rows.append(Row(f"{model}, prefill of {context}", "ms", *prompt, flops=result["prefill_flops"]))
    return rows


def step_rows(results: list[Record]) -> list[Row]:
    def row(result: Record) -> Row:
        name = f"{result['model']}, a step of {result['batch']} x {result['tokens']} tokens"
        return Row(name, "ms", result["median_ms"], None, result["flops"], result["bytes"])

    return [row(result) for result in results if result["matches"]]


def network_rows(results: list[Record]) -> list[Row]:
    matching = (result for result in results if result["matches"])
    return [Row(f"{it['workload']}, batch {it['batch']}", "ms", it["median_ms"], it["peer_ms"]) for it in matching]


def print_table(rows: list[Row], ceilings: tuple[float, float] | None) -> None:
    if ceilings:
        print(f"Ceilings, as PyTorch reaches them: {ceilings[0] / 1e9:.0f} GB/s, {ceilings[1] / 1e12:.0f} TFLOP/s.")
    print("\n| Workload | hip-ep | torch.compile | Our speed over its | Share of the ceiling |\n|---|---|---|---|---|")
    for row in rows:
        peer = [f"{row.peer:.3f} {row.unit}", f"{row.peer / row.ours:.2f}"] if row.peer else ["", ""]
        floor_ms = 1e3 * max(row.bytes / ceilings[0], row.flops / ceilings[1]) if ceilings else 0
        share = f"{floor_ms / row.ours:.0%} of {'bandwidth' if row.bytes else 'arithmetic'}" if floor_ms else ""
        print(f"| {' | '.join([row.workload, f'{row.ours:.3f} {row.unit}', *peer, share])} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--install-dir", type=Path, default=ROOT / "install", help="the installation of hip-ep")
    parser.add_argument("--device", choices=["auto", "hip", "cuda", "sim"], help="default: $HIP_EP_DEVICE, else auto")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tiny", action="store_true", help="shrink the models, to try the scripts without a GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the measurements here")
    args = parser.parse_args()
    if args.device:
        os.environ["HIP_EP_DEVICE"] = args.device

    has_gpu, tiny = torch_device.DEVICE != "cpu", ["--tiny"] * args.tiny
    flags = {"encoders": ["--peers", "compile" if has_gpu else "eager"], "decoders": ["--peer"]}
    flags["families"] = ["--parts", "--families"]
    records: dict[str, Record] = {}
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        # The peer starts with an empty cache too.
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor", "TRITON_CACHE_DIR": f"{scratch}/triton"}
        for name in (name for part in args.parts for name in SCRIPTS if SCRIPTS[name][1] == part):
            file, (script, _) = Path(scratch) / f"{name}.json", SCRIPTS[name]
            common: list[str | Path] = ["--install-dir", args.install_dir, "--json", file, *tiny]
            command = [sys.executable, ROOT / "benchmarks" / script, *common, *flags.get(name, [])]
            failed += [name] if subprocess.run(command, env=env).returncode else []
            records |= {name: json.loads(file.read_text())} if file.exists() else {}

    rows = encoder_rows(records["encoders"]["results"]) if "encoders" in records else []
    rows += decoder_rows(records["decoders"]) if "decoders" in records else []
    rows += step_rows(records["steps"]["results"]) if "steps" in records else []
    rows += network_rows(records["networks"]["results"]) if "networks" in records else []
    ceilings = torch_device.ceilings() if has_gpu and rows else None
    if rows:
        print(f"\n{next(record['machine'] for record in records.values() if 'machine' in record)}")
        print_table(rows, ceilings)
    if args.json:
        args.json.write_text(json.dumps({"version": JSON_VERSION, "ceilings": ceilings, **records}, indent=2) + "\n")
    if failed:
        print(f"error: not everything ran and matched in: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
