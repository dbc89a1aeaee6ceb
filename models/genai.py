"""Makes a model folder with onnxruntime-genai's own builder, and has it select this provider."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from models.manifest import ModelError


def build(source: Path, folder: Path, precision: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        # The builder has no AMDGPU target. Its CUDA target gives the fp16 graph, and needs no GPU.
        flags = ["-i", str(source), "-o", str(folder), "-c", cache, "-p", precision, "-e", "cuda"]
        command = [sys.executable, "-s", "-m", "onnxruntime_genai.models.builder", *flags]
        done = subprocess.run([*command, "--extra_options", "hf_token=false"], capture_output=True, text=True)
    if done.returncode != 0:
        raise ModelError(f"onnxruntime-genai's builder failed:\n{done.stderr[-2000:]}")
    path = folder / "genai_config.json"
    config = json.loads(path.read_text("utf-8"))
    config["model"]["decoder"]["session_options"]["provider_options"] = [{"AMDGPU": {"profile": "hip"}}]
    path.write_text(json.dumps(config, indent=4) + "\n", "utf-8")
