"""benchmarks/decode.py runs from end to end. No time is asserted."""

import json
import subprocess
import sys

from harness import ROOT
from harness.processes import run_python


def test_tiny_models_are_checked_and_timed(tmp_path, unchecked):
    flags = ["--tiny", "--models", "llama-3.1-8b", "gated-delta-4b", "--json", tmp_path / "b.json"]
    done = subprocess.run([sys.executable, ROOT / "benchmarks/decode.py", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "b.json").read_text())["results"]
    assert len(results) == 2 and all(result["long_decode_ms"] > 0 for result in results)


def test_growth_counts_filled_memory_and_not_a_mapped_file(tmp_path):
    """In a new process, since what earlier tests have freed would be filled without growth."""
    code = f"""
        import mmap
        from benchmarks.host_memory import Growth

        with open({str(tmp_path / "file")!r}, "w+b") as file:
            file.truncate(100 << 20)
            with Growth() as growth:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                assert mapped.find(b"x") == -1
                filled = b"x" * (50 << 20)
        print(growth.bytes / len(filled))
    """
    assert 0.9 < float(run_python(code).stdout) < 1.5
