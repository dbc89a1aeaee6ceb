"""The commands that pip installs for the native tools."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NoReturn


def launch(name: str) -> NoReturn:
    command = [str(Path(__file__).parent / "bin" / name), *sys.argv[1:]]
    # ONNX Runtime's and TheRock's wheels may be in other folders than ours.
    environment = {"HIP_EP_PYTHON_PATH": os.pathsep.join(sys.path), **os.environ}
    if sys.platform == "win32":
        # Windows cannot replace a process.
        sys.exit(subprocess.call([f"{command[0]}.exe", *command[1:]], env=environment))
    os.execve(command[0], command, environment)


compiler = partial(launch, "hip-compiler")
inspect = partial(launch, "hip-inspect")
mlir_opt = partial(launch, "hip-mlir-opt")
onnx_runner = partial(launch, "hip-onnx-runner")
test = partial(launch, "hip-test")
