"""Runs Python in a process of its own, for what the provider settles once in each process."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

from harness.install import INSTALL, ROOT

PRELUDE = "import numpy as np, onnxruntime as ort\nfrom harness import *\nfrom harness.samples import *\n"


def run_python(code: str, status: int = 0, **variables: object) -> subprocess.CompletedProcess[str]:
    """Runs `code` with the harness imported, and checks its exit status. A variable that is `None` is unset."""
    folders = os.pathsep.join(str(ROOT / folder) for folder in ("hip-ep/tests", "hip-ep/python", "."))
    merged = {**os.environ, "PYTHONPATH": folders, **variables}
    environment = {key: str(value) for key, value in merged.items() if value is not None}
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, f"Python exited with {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def partial_install(root: Path, *names: str) -> Path:
    """Makes an installation of only these files and folders, such as `lib/libhipgpu.so`."""
    for name in names:
        source, target = INSTALL / name, root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            target.symlink_to(source)
        else:
            shutil.copy(source, target)
    return root
