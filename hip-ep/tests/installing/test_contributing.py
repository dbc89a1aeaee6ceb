"""The contributing page's operator and the workflow's commands are those of today's project."""

import re
import subprocess

import pytest

from harness import F16, F32, ROOT, Graph, check
from harness.pages import blocks


def test_the_operator_is_written_as_shown():
    source = (ROOT / "hip-ep/compiler/src/ops/activation.rs").read_text("utf-8")
    assert [block in source for block in blocks("CONTRIBUTING.md", "rust")] == [True] * 3


def test_its_test_passes():
    names = {"pytest": pytest, "F16": F16, "F32": F32, "Graph": Graph, "check": check}
    exec(blocks("CONTRIBUTING.md", "python")[0], names)
    names["test_leaky_relu"](F16)


def test_the_workflow_runs_what_ci_runs():
    def commands(name):
        return re.findall(r"cargo xtask [\w -]*\w", (ROOT / name).read_text("utf-8"))

    workflow = commands(".github/workflows/ci.yml")
    assert set(workflow) > set(commands(".ci/run")) != set()
    for command in workflow:
        subprocess.run([*command.split(), "--help"], cwd=ROOT, check=True, capture_output=True)
