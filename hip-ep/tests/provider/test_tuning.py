"""Tuning, and the file that keeps its results. The simulator's times are arbitrary, so no test asks what wins."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest

from harness import F16, F32, I32, Graph, assert_close, check, cpu_session, provider_session, random_inputs, run_tool
from harness.processes import run_python

TUNE = {"tune": "1"}


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("HIP_EP_TUNING_FILE", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


def tangent(rows=16):
    g = Graph()
    return g.output(g.Tanh(g.input(F32, [rows, 512], name="x")))


def results(file):
    return json.loads(file.read_text())["results"]


def edit(file, **fields):
    contents = json.loads(file.read_text())
    for result in contents["results"]:
        result.update(fields)
    file.write_text(json.dumps(contents))


def tuned_to(file, model, case=None, threads=64):
    """Tunes, then puts a config that no rule gives in place of the winner."""
    check(model, case or {}, options=TUNE)
    edit(file, config={"vector": 1, "threads": threads})


def threads_of(model, case=None, **session):
    return [launch["block"][0] for launch in check(model, case or {}, **session).launches]


def test_it_is_off_by_default(file, capfd):
    check(tangent())
    assert not file.exists() and "[tune]" not in capfd.readouterr().err


def test_results_go_to_the_cache_and_are_not_searched_again(tmp_path, monkeypatch, capfd):
    monkeypatch.delenv("HIP_EP_TUNING_FILE")
    monkeypatch.setenv("HIP_EP_CACHE_DIR", str(tmp_path / "cache"))
    check(tangent(), {}, {}, options=TUNE)
    assert capfd.readouterr().err.count("[tune] 1/1 pointwise elements=8192") == 1
    contents = json.loads((tmp_path / "cache" / "tuning.json").read_text())
    assert (contents["format"], contents["version"]) == ("hip-ep-tuning", 1)
    assert [set(result["config"]) for result in contents["results"]] == [{"vector", "threads"}]
    monkeypatch.setenv("HIP_EP_FORBID_COMPILE", "1")
    for options in ({}, TUNE):
        check(tangent(), options=options)
        assert capfd.readouterr().err == ""


@pytest.mark.simulator
def test_a_later_session_uses_the_file_even_from_another_machine(file, tmp_path):
    assert threads_of(tangent()) == [256]
    tuned_to(file, tangent())
    assert threads_of(tangent()) == [64]
    edit(file, gpu="another of its kind", compiler="another")
    copy = tmp_path / "saved by an editor.json"
    copy.write_bytes(
        b"\xef\xbb\xbf" + json.dumps(json.loads(file.read_text()), indent=2).replace("\n", "\r\n").encode()
    )
    file.unlink()
    assert threads_of(tangent(), options={"tuning_file": str(copy)}) == [64]


@pytest.mark.simulator
def test_a_result_serves_sizes_near_its_own_and_a_new_shape_compiles_nothing(file, monkeypatch):
    model = tangent("n")
    tuned_to(file, model, {"n": 12})
    provider_session(model)
    monkeypatch.setenv("HIP_EP_FORBID_COMPILE", "1")
    assert [threads_of(model, {"n": n}) for n in (8, 9, 16, 17, 0)] == [[256], [64], [64], [256], []]


def test_each_new_size_is_tuned_once(file, capfd):
    check(tangent("n"), *({"n": n} for n in (3, 4, 0, 30, 3)), options=TUNE)
    assert [result["bucket"] for result in results(file)] == [[2048], [16384]]
    assert capfd.readouterr().err.count("[tune] 1/1") == 2


@pytest.mark.simulator
def test_contexts_and_artifacts_carry_the_choices(file, tmp_path, capfd):
    model = tangent()
    tuned_to(file, model)
    path = model.save(tmp_path / "m.onnx")
    provider_session(path, config={"ep.context_enable": "1"})
    given = file.rename(tmp_path / "given.json")
    run_tool("hip-compiler", path, "-o", tmp_path / "m.hipep", "--tuning-file", given)
    assert "config: threads=64 vector=1" in run_tool("hip-inspect", tmp_path / "m.hipep").stdout
    assert threads_of(tmp_path / "m_ctx.onnx", reference=model, options=TUNE, log_severity_level=2) == [64]
    assert "tune has no effect on an EPContext" in capfd.readouterr().err


def test_an_export_is_tuned_before_it_is_written(file, tmp_path):
    provider_session(tangent().save(tmp_path / "m.onnx"), config={"ep.context_enable": "1"}, options=TUNE)
    (result,) = results(file)
    spelled = " ".join(f"{name}={value}" for name, value in sorted(result["config"].items()))
    assert f"config: {spelled}" in run_tool("hip-inspect", tmp_path / "m_ctx.onnx").stdout
    check(tmp_path / "m_ctx.onnx", reference=tangent())


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"format": "hip-ep-tuning", "vers', "it is damaged"),
        ('{"format": "hip-ep-tuning", "version": 1, "results": [{}]}', "it is damaged"),
        ('{"format": "hip-ep-tuning", "version": 2}', "its format is version 2"),
        ('{"name": "a package"}', "it is not a tuning file"),
    ],
)
def test_a_file_that_cannot_be_used_costs_a_warning_and_is_kept(file, text, reason, capfd):
    file.write_text(text)
    check(tangent())
    assert f"ignoring the tuning file {file}: {reason}" in capfd.readouterr().err
    check(tangent(), options=TUNE)
    assert text in [path.read_text() for path in file.parent.glob("tuning.json*")]


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"arch": "gfx1100"}, "is for other GPUs"),
        ({"config": {"vector": 3, "threads": 64}}, "not legal"),
        ({"config": {"vector": 1, "threads": 0}}, "not legal"),
        ({"config": {"tile": "64"}}, "not legal"),
        ({"bucket": [8]}, "not legal"),
    ],
)
def test_results_that_do_not_fit_cost_a_warning(file, fields, warning, capfd):
    check(tangent(), options=TUNE)
    edit(file, **fields)
    check(tangent())
    assert warning in capfd.readouterr().err


def test_with_no_budget_nothing_is_searched(file):
    check(tangent(), options=TUNE | {"tune_budget_s": "0"})
    assert not file.exists()


@pytest.mark.simulator
def test_the_budget_goes_to_the_costliest_kernel(file, capfd):
    g = Graph()
    g.output(g.Neg(g.input(F32, [7])), g.MatMul(g.input(F16, [128, 256]), g.weight(F16, [256, 128])))
    check(g, options=TUNE | {"tune_budget_s": "2"})
    assert [(result["problem"].split()[0], result["complete"]) for result in results(file)] == [("gemm", False)]
    assert "tune_budget_s is spent" in capfd.readouterr().err


@pytest.mark.simulator
def test_a_fast_candidate_with_wrong_results_is_dropped(file, monkeypatch, capfd):
    # Only workgroups of the default's size find any work to do.
    position = "__builtin_amdgcn_workgroup_id_x()"
    fault = f"-D{position}=(__builtin_amdgcn_workgroup_size_x()==256?{position}:99999)"
    monkeypatch.setenv("HIPRTC_COMPILE_OPTIONS_APPEND", fault)
    monkeypatch.setenv("HIPDNN_EP_DEBUG", "1")
    check(tangent(256), options=TUNE)
    assert "its results differ" in capfd.readouterr().err
    assert [result["config"]["threads"] for result in results(file)] == [256]


def test_a_tensor_that_is_updated_in_place_is_updated_once(file):
    g = Graph()
    g.output(g.Add(g.input(I32, [4, 64], name="x"), g.weight(I32, [64])))
    inputs, session = random_inputs(g), provider_session(g, options=TUNE)
    (expected,) = cpu_session(g).run(None, inputs)
    value, binding = ort.OrtValue.ortvalue_from_numpy(inputs["x"], "gpu", 0, 0x1002), session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output(session.get_outputs()[0].name, value)
    session.run_with_iobinding(binding)
    assert_close(value.numpy(), expected)
    assert results(file)


@pytest.mark.full
def test_a_state_that_is_updated_in_place_is_updated_once(file):
    g = Graph()
    inputs = [g.input(F32, [1, 3, 8]) for _ in range(3)] + [g.input(F32, [1, 1, 8, 8], name="past")]
    form = {"update_rule": "linear", "q_num_heads": 1, "kv_num_heads": 1, "domain": "com.microsoft"}
    g.output(g.LinearAttention(*inputs, outputs=2, **form)[1])
    inputs, session = random_inputs(g), provider_session(g, options=TUNE)
    state, binding = ort.OrtValue.ortvalue_from_numpy(inputs["past"], "gpu", 0, 0x1002), session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    binding.bind_ortvalue_input("past", state)
    binding.bind_ortvalue_output(session.get_outputs()[0].name, state)
    session.run_with_iobinding(binding)
    assert_close(state.numpy(), cpu_session(g).run(None, inputs)[0])
    assert results(file)


def test_seeded_random_numbers_are_those_of_an_untuned_session(file):
    g = Graph()
    g.output(g.RandomUniformLike(g.input(F32, [300]), seed=5.0))
    inputs, sessions = random_inputs(g), [provider_session(g), provider_session(g, options=TUNE)]
    np.testing.assert_array_equal(*([session.run(None, inputs) for _ in range(2)] for session in sessions))
    assert results(file)


def test_several_processes_tune_at_once(file):
    code = "g = Graph(); check(g.output(g.Tanh(g.input(F32, [{}, 512]))), options=dict(tune='1'))"
    with ThreadPoolExecutor() as pool:
        list(pool.map(run_python, map(code.format, (1, 2, 3))))
    assert len(results(file)) == 3


def test_the_runner_tunes(file, tmp_path):
    done = run_tool("hip-onnx-runner", "-m", tangent().save(tmp_path / "m.onnx"), "--tune")
    assert "[tune] 1 problems" in done.stderr and len(results(file)) == 1


@pytest.mark.full
def test_choices_of_structure_are_tuned(file):
    g = Graph()
    y = g.MatMul(g.input(F16, [1, 16, 1024]), g.weight(F16, [1024, 32], (-0.1, 0.1)))
    g.output(g.LayerNormalization(y, g.weight(F16, [32])))
    check(g, options=TUNE)
    assert {result["problem"].split()[0] for result in results(file)} == {"gemm", "rows", "split_k"}
    check(g)


@pytest.mark.stand_in
def test_on_the_modelled_clock_a_search_ends_no_slower(file, monkeypatch):
    monkeypatch.setenv("HIP_EP_SIM_CLOCK", "model")
    (before,) = check(tangent()).launches
    check(tangent(), options=TUNE)
    (after,) = check(tangent()).launches
    assert results(file)[0]["complete"] and after["estimated_ns"] <= before["estimated_ns"]


def test_choices_that_rest_on_large_weights_hold_while_tuning(file, capfd):
    """Only the first weights fit halves, and the mask hides nothing."""
    g = Graph()
    x = g.MatMul(g.input(F32, [2, 160]), g.weight(F32, [160, 160]))
    x = g.MatMul(x, g.weight(F32, [160, 160], (-1e-6, 1e-6)))
    g.output(g.Where(g.const(np.ones((256, 2, 160), bool)), x, np.float32(0)))
    check(g, options=TUNE | {"precision": "fp16", "tune_budget_s": "1"}, tolerance=2e-3, optimize=False)
    assert results(file) and "ended early" not in capfd.readouterr().err
