"""Fetches hiprtc for a machine without ROCm, into the folder where the library looks for it."""

import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGES = Path(__file__).with_name("rocm.conda.txt")
STAMP = "installed-rocm.conda.txt"


class FetchError(Exception):
    pass


def destination() -> Path:
    data = Path(os.environ.get("XDG_DATA_HOME") or Path(os.environ.get("HOME", "")) / ".local/share")
    if not data.is_absolute():
        raise FetchError("set HOME or XDG_DATA_HOME to the full path of a folder that you can write")
    return data / "hip-ep" / "rocm"


def fetch() -> Path:
    """Gives the folder, which appears whole or not at all."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise FetchError(
            "hiprtc can be fetched for x86-64 Linux only; "
            "install AMD's HIP SDK or TheRock, and set HIP_PATH or THEROCK_DIST to its folder"
        )
    folder, wanted = destination(), PACKAGES.read_bytes()
    if (folder / STAMP).is_file() and (folder / STAMP).read_bytes() == wanted:
        return folder
    if folder.exists() and not (folder / STAMP).is_file():
        raise FetchError(f"{folder} was not made by this command; move it away")
    if importlib.util.find_spec("rattler") is None:
        raise FetchError("fetching needs py-rattler: pip install py-rattler")
    folder.parent.mkdir(parents=True, exist_ok=True)
    print("Fetching hiprtc from conda-forge", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="fetching-", dir=folder.parent) as name:
        new, cache, old = (Path(name) / part for part in ("new", "cache", "old"))
        command = [sys.executable, "-m", f"{__package__}._conda", f"--prefix={new}", f"--cache={cache}", str(PACKAGES)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            cause = done.stderr.strip().splitlines()[-1:] or [f"exit status {done.returncode}"]
            raise FetchError(f"cannot fetch from conda-forge: {cause[0]}")
        (new / STAMP).write_bytes(wanted)
        if folder.exists():
            folder.rename(old)
        new.rename(folder)
    return folder
