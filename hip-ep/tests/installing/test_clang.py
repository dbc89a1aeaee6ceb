"""The kernels as Debian's clang 22 compiles them, by default, since users' ROCm is newer than the one we can fetch."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT, run_tool
from harness.install import require
from harness.processes import run_python
from harness.samples import matrix_work

pytestmark = [pytest.mark.full, pytest.mark.simulator]

HERE = Path(__file__).parent


@pytest.fixture
def clang(tmp_path):
    """The variables of a process whose ROCm is clang_rocm.c."""
    assert shutil.which("clang-22") and shutil.which("ld.lld-22"), "install Debian's clang-22 and lld-22"
    math = require(ROOT / ".deps/device-libs/lib/amdgcn/bitcode", "test --full")
    library = tmp_path / "lib/libhiprtc.so"
    library.parent.mkdir()
    flags = ["-std=c23", "-O2", "-shared", "-fPIC", "-l:libLLVM.so.22.1"]
    subprocess.run(["clang-22", HERE / "clang_rocm.c", *flags, "-o", library], check=True)
    library.with_name("libamd_comgr.so").symlink_to(library)
    command = "clang-22 -x hip --offload-device-only --no-gpu-bundle-output -nogpuinc --rocm-device-lib-path="
    return {
        "THEROCK_DIST": str(tmp_path),
        "HIP_EP_CACHE_DIR": str(tmp_path / "cache"),
        "CLANG_ROCM_COMMAND": command + shlex.quote(str(math)),
    }


def run_numeric(variables, *arguments):
    """Runs numeric tests, and gives the kernels that they compiled."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-n", "auto", *arguments]
    environment = {**os.environ, "HIP_EP_TEST_FULL": "0", **variables}
    done = subprocess.run(command, cwd=HERE.parent / "numeric", env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    files = (path.read_bytes() for path in Path(variables["HIP_EP_CACHE_DIR"]).rglob("*") if path.is_file())
    kernels = [code for code in files if b"\x7fELF" in code]
    assert all(b"clang version 22" in code for code in kernels)
    print(f"{len(kernels)} kernels; {done.stdout.splitlines()[-1]}")
    return kernels


def test_the_numeric_suite(clang):
    assert len(run_numeric(clang, ".")) > 1000


def test_the_fetched_comgr_reads_its_code(clang, tmp_path):
    (tmp_path / "lib/libamd_comgr.so").unlink()
    assert run_numeric(clang, "test_activations.py")


def test_gfx1153(clang):
    run_python("assert check(matrix_work()).count('wmma')", HIP_EP_SIM_ARCH="gfx1153", **clang)


def test_rdna4_compiles(clang, tmp_path):
    artifact, model = tmp_path / "artifact", matrix_work().save(tmp_path / "model.onnx")
    run_tool("hip-compiler", model, "-o", artifact, "--mode", "NATIVE", "--hip-arch", "gfx1200,gfx1201", env=clang)
    assert b"clang version 22" in artifact.read_bytes()


def test_rdna4s_tile_computes_with_its_instruction_emulated(clang):
    clang["CLANG_ROCM_COMMAND"] += f" -include {shlex.quote(str(HERE / 'rdna4_on_rdna3.hip'))}"
    tests = ["test_contraction.py", "test_attention.py", "test_block_quantized.py"]
    chosen = "(test_tiles and float16) or (test_head_sizes and (1-64-64 or 0-20-36)) or use_matrix_cores"
    assert run_numeric(clang, *tests, "-k", chosen)
