"""benchmarks/latency.py runs from end to end. No time is asserted."""

import json
import os
import subprocess

import pytest

from harness import INSTALL, ROOT
from harness.install import require


@pytest.mark.full
@pytest.mark.simulator
def test_tiny_models_are_checked_and_timed(tmp_path):
    torch = require(ROOT / ".deps/torch", "models")
    script = [torch / "bin/python", ROOT / "benchmarks/latency.py", "--install-dir", INSTALL]
    flags = ["--tiny", "--batch", "2", "--seconds", "0", "--json", tmp_path / "b.json"]
    env = os.environ | {"LD_LIBRARY_PATH": str(torch / "lib")}
    done = subprocess.run([*script, *flags], env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "simulator's times" in done.stdout, done.stdout + done.stderr
    results = json.loads((tmp_path / "b.json").read_text())["results"]
    assert [result["runner"] for result in results] == ["hip-ep", "eager"] * 3
    assert all(0 < result["relative_l2"] <= 1e-2 for result in results)
