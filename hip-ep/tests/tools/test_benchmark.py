"""The benchmarks run from end to end, and the gfx1151 code stays tight. No time is asserted."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from harness import F32, INSTALL, ROOT, Graph, random_inputs
from harness.install import require

pytestmark = pytest.mark.simulator


def run(python, script, folder, *flags, **env):
    command = [python, ROOT / "benchmarks" / script, "--install-dir", INSTALL, "--tiny", "--json", folder / "b.json"]
    variables = {key: value for key, value in os.environ.items() if key != "HIP_EP_SIM_CHECK"} | env
    done = subprocess.run([*command, *flags], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, json.loads((folder / "b.json").read_text())


@pytest.mark.full
def test_tiny_models_are_checked_and_timed(tmp_path):
    torch = require(ROOT / ".deps/torch", "models")
    flags = ["--parts", "encoders", "decoders"]
    output, record = run(torch / "bin/python", "run.py", tmp_path, *flags, LD_LIBRARY_PATH=str(torch / "lib"))
    assert "simulator's times" in output and "| llama-3.1-8b, decode at 16 |" in output
    assert [result["runner"] for result in record["encoders"]["results"]].count("hip-ep") == 3
    assert all(0 < result["relative_l2"] <= 1e-2 for result in record["encoders"]["results"])
    assert [0 < result["reference_l2"] <= 1e-2 for result in record["decoders"]["results"]] == [True, True]
    assert [result["matches"] for result in record["steps"]["results"]] == [True] * 9


@pytest.mark.full
def test_every_family_is_checked_and_timed(tmp_path):
    torch = require(ROOT / ".deps/torch", "models")
    _, record = run(torch / "bin/python", "run.py", tmp_path, "--parts", "networks", LD_LIBRARY_PATH=str(torch / "lib"))
    assert [result["relative_l2"] > 0 for result in record["networks"]["results"]] == [True] * 15


@pytest.mark.full
@pytest.mark.stand_in
def test_every_family_is_estimated(tmp_path):
    torch = require(ROOT / ".deps/torch", "models")
    _, record = run(torch / "bin/python", "run.py", tmp_path, "--parts", "families", LD_LIBRARY_PATH=str(torch / "lib"))
    assert [row["ms"] > 0 for row in record["families"]["workloads"]] == [True] * 15


def test_the_gfx1151_code_is_tight(tmp_path):
    _, record = run(sys.executable, "counters.py", tmp_path)
    for loop, most in zip(record["main_loops"], [3, 3, 6], strict=True):
        assert loop["Other instructions per WMMA"] <= most and loop["LDS conflicts"] == 0
        assert loop["Share of WMMAs under loads"] == 1
    for projection in record["projections"]:
        assert projection["Workgroups"] >= 80 and projection["Dot instructions per weight"] >= 0.25
        assert projection["Loads per 16 bytes of weights and their scale"] == 2
        assert projection["Reads of each weight"] == 1
    (layer,) = record["layers"]
    assert layer["Launches per layer"] <= 7 and layer["Reads of each filled cache entry"] == 1
    assert [model["With spills or scratch"] for model in record["models"]] == [0]
    assert all(model["Arena over the peak of live tensors"] <= 1.1 for model in record["models"])


def test_tuning_is_measured_from_both_rules(tmp_path):
    g = Graph()
    g.output(g.Tanh(g.input(F32, [4, 512]))).save(tmp_path / "m.onnx")
    np.savez(tmp_path / "m.npz", **random_inputs(g))
    flags = ["--install-dir", INSTALL, "--seconds", "0.01", "--json", tmp_path / "b.json"]
    subprocess.run([sys.executable, ROOT / "benchmarks/tuning.py", tmp_path / "m.onnx", *flags], check=True)
    results = json.loads((tmp_path / "b.json").read_text())["results"]
    tuned = {result["variant"]: result["tuning_s"] is not None for result in results}
    assert tuned == {"untuned": False, "tuned": True, "plain": False, "plain, tuned": True}


@pytest.mark.full
@pytest.mark.stand_in
def test_every_workload_is_estimated(tmp_path):
    _, record = run(sys.executable, "estimates.py", tmp_path)
    assert len(record["workloads"]) == 12 and all(row["ms"] > 0 for row in record["workloads"])


@pytest.mark.full
@pytest.mark.stand_in
def test_both_sides_of_the_race_are_right(tmp_path):
    _, record = run(sys.executable, "triton_race.py", tmp_path, TRITON_CACHE_DIR=str(tmp_path))
    assert [row["Both right"] for row in record["cases"]] == [True] * 9
