"""Finds the installation and the models, and runs the installed tools."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
INSTALL = Path(os.environ.get("HIP_EP_INSTALL_DIR", ROOT / "install")).absolute()


def require(path: Path, command: str) -> Path:
    assert path.exists(), f"{path} is missing; run `cargo xtask {command}`"
    return path


def provider_library() -> Path:
    return require(INSTALL / ("bin/hipgpu.dll" if sys.platform == "win32" else "lib/libhipgpu.so"), "build")


def model_path(name: str) -> Path:
    """A model of models/manifest.toml."""
    return require(ROOT / ".deps" / "models" / f"{name}.onnx", f"models {name}")


def genai_folder(name: str) -> Path:
    return require(ROOT / ".deps" / "models" / name, f"models {name}")


def run_tool(
    name: str,
    *arguments: object,
    cwd: Path | None = None,
    env: dict[str, str | None] | None = None,
    stdin: str = "",
    status: int = 0,
    install: Path = INSTALL,
) -> subprocess.CompletedProcess[str]:
    """Runs an installed tool and checks its exit status. In `env`, `None` unsets a variable."""
    program = require(install / "bin" / (name + (".exe" if sys.platform == "win32" else "")), "build")
    variables = {**os.environ, "HIP_EP_SIM_STATS": None, **(env or {})}
    done = subprocess.run(
        [program, *map(str, arguments)],
        cwd=cwd,
        env={key: value for key, value in variables.items() if value is not None},
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=900,
    )
    assert done.returncode == status, f"{name} exited with {done.returncode}\n{done.stdout}\n{done.stderr}"
    assert "panicked" not in done.stderr, done.stderr
    return done
