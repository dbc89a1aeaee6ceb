"""Options, dumps, timing and profiles."""

import gc
import json
import re

import pytest

from harness import F32, I32, I64, Graph, check, provider_session, random_inputs
from harness.samples import perceptron, split_by_foreign

INIT_ONLY = '\ufeff{"passes": [{"name": "init", "plugin": "vaip-pass_init"},],\r\n"target": "VAIML",\r\n' + (
    "/* Comments too. */"
    '"targets": [{"name": "VAIML", "pass": ["init"], "provider_options": {"pass.init.enable_dump": "1"}}]}\r\n'
)


def test_an_init_only_config_dumps_the_graph_and_claims_nothing(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("HIPDNN_EP_DEBUG", "1")
    (tmp_path / "config.json").write_text(INIT_ONLY, newline="")
    options = {"config_file": str(tmp_path / "config.json"), "dump_dir": str(tmp_path / "dumps")}
    check(perceptron(), {"n": 2}, fallback=True, options=options)
    assert "] run" not in capfd.readouterr().err
    assert '"onnx.Tanh"' in (tmp_path / "dumps/morphizen_mlir_init/init-graph-for-mlir.mlir").read_text()
    with pytest.raises(Exception, match="needs CPU fallback"):
        provider_session(perceptron(), options=options)


def test_the_caller_beats_the_config_file(tmp_path):
    (tmp_path / "config.json").write_text(INIT_ONLY)
    options = {"config_file": str(tmp_path / "config.json"), "dump_dir": str(tmp_path / "dumps")}
    provider_session(perceptron(), fallback=True, options={**options, "pass.init.enable_dump": "0"})
    assert not (tmp_path / "dumps").exists()


def test_a_malformed_config_is_an_error_and_a_missing_one_is_not(tmp_path):
    config = tmp_path / "config.json"
    check(perceptron(), {"n": 1}, options={"config_file": str(config)})
    config.write_text('{\n"passes": [}')
    with pytest.raises(Exception, match=r"config\.json: .* line 2"):
        provider_session(perceptron(), options={"config_file": str(config)})
    with pytest.raises(Exception, match="there is no target 'other'"):
        provider_session(perceptron(), options={"target": "other"})


def test_a_low_optimization_level_is_right_too():
    check(perceptron(), {"n": 5}, options={"optimization_level": "0"})


def test_compiler_dumps_replace_older_ones(tmp_path):
    options = {"dump_compiler_mlir": "1", "dump_dir": str(tmp_path)}
    (tmp_path / "morphizen.notes.mlir").touch()
    provider_session(split_by_foreign(), fallback=True, options=options)
    assert (tmp_path / "mlir_bytecode_dump.part1.mlir").exists()
    provider_session(perceptron(), options=options)
    names = {path.name for path in tmp_path.iterdir()}
    assert {"mlir_bytecode_dump.mlir", "morphizen.01.convert-onnx-to-hip.mlir", "morphizen.notes.mlir"} <= names
    assert not [name for name in names if "part" in name]


def test_ir_dumps(tmp_path, monkeypatch):
    monkeypatch.setenv("HIPDNN_EP_IR_DUMP_PATH", str(tmp_path / "ir.mlir"))
    provider_session(split_by_foreign(), fallback=True)
    assert [bool(re.fullmatch(r"ir\.\d+\.mlir", path.name)) for path in tmp_path.iterdir()] == [True, True]
    monkeypatch.setenv("HIPDNN_EP_IR_DUMP_SINGLE", "1")
    provider_session(split_by_foreign(), fallback=True)
    text = (tmp_path / "ir.mlir").read_text()
    assert text.count("IR Dump Before the first pass") == text.count("IR Dump After hip-fuse") == 2


def test_a_pipeline_replaces_the_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("HIPDNN_EP_IR_DUMP_PATH", str(tmp_path / "ir.mlir"))
    monkeypatch.setenv("HIPDNN_EP_PIPELINE", "builtin.module(convert-onnx-to-hip, canonicalize, dce, hip-fuse)")
    check(perceptron(), {"n": 3})
    passes = re.findall(r"IR Dump After (\S+)", next(tmp_path.iterdir()).read_text())
    assert passes == ["convert-onnx-to-hip", "canonicalize", "dce", "hip-fuse"]
    monkeypatch.setenv("HIPDNN_EP_PIPELINE", "cse,nonsense")
    with pytest.raises(Exception, match="HIPDNN_EP_PIPELINE: unknown pass 'nonsense'"):
        provider_session(perceptron())


def test_timing_and_version_logs(monkeypatch, capfd):
    monkeypatch.setenv("HIPDNN_EP_DEBUG", "off")
    check(perceptron(), {"n": 1})
    assert capfd.readouterr().err == ""
    monkeypatch.setenv("HIPDNN_EP_TIMING", "1")
    monkeypatch.setenv("HIP_EP_VERBOSE", "1")
    provider_session(perceptron())
    log = capfd.readouterr().err
    phases = re.findall(r"^\[Session\] (.+): \d+\.\d+s$", log, re.M)
    assert phases == ["partition", "import", "compile graph", "compile kernels", "load"]
    assert "version 0.1.0 as hipgpu" in log


def test_the_profile_and_the_trace(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("HIPDNN_EP_TRACE_FILE", str(tmp_path / "trace.json"))
    result = check(perceptron(), {"n": 1000}, {"n": 1000})
    events = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    first = [event for event in events if "first" in event["args"].get("nodes", [])]
    assert len(events) == 6 and len(first) == 2 and first[0]["ts"] + first[0]["dur"] <= first[1]["ts"]
    assert first[0]["args"]["flops"] >= 2 * 1000 * 16 * 32
    assert first[0]["args"]["bytes"] >= 4 * 1000 * (16 + 32)
    del result
    gc.collect()
    log = capfd.readouterr().err
    assert re.findall(r"^\[PERF\] #(\d) wall=[\d.]+ gpu=[\d.]+ launches=2$", log, re.M) == ["1", "2"]
    assert re.search(r"^\[PERF SUMMARY\] \w+ +2 .*%.* second$", log, re.M)


@pytest.mark.stand_in
def test_on_the_modelled_clock_the_profile_shows_the_estimates(tmp_path, monkeypatch):
    monkeypatch.setenv("HIPDNN_EP_TRACE_FILE", str(tmp_path / "trace.json"))
    monkeypatch.setenv("HIP_EP_SIM_CLOCK", "model")
    result = check(perceptron(), {"n": 1000})
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    shown = [1e3 * event["dur"] for event in events if event.get("args", {}).get("nodes")]
    assert shown == pytest.approx([launch["estimated_ns"] for launch in result.launches], abs=2)


def test_the_profile_counts_the_filled_part_of_a_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HIPDNN_EP_TRACE_FILE", str(tmp_path / "trace.json"))
    g = Graph()
    inputs = [g.input(F32, [1, 1, 64]) for _ in range(3)] + [g.input(F32, [1, 2, 500, 32]) for _ in range(2)]
    inputs += [g.input(I32, [1], name="last"), g.input(I32, [], name="total")]
    g.output(*g.GroupQueryAttention(*inputs, num_heads=2, kv_num_heads=2, outputs=3, domain="com.microsoft"))
    session = provider_session(g)
    for total in (10, 400):
        session.run(None, random_inputs(g, {"last": [total - 1], "total": total}))
    del session
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    short, long = (event["args"]["bytes"] for event in events if "attention" in event["name"].split("_"))
    assert long - short == 390 * 2 * 64 * 4


def test_the_profile_counts_only_the_bytes_that_a_lookup_or_an_update_touches(tmp_path, monkeypatch):
    monkeypatch.setenv("HIPDNN_EP_TRACE_FILE", str(tmp_path / "trace.json"))
    g = Graph()
    table, rows = g.input(F32, [1000, 64]), g.input(I64, ["n", 1], name="rows")
    check(
        g.output(g.Gather(table, rows), g.ScatterND(table, rows, g.input(F32, ["n", 64]))),
        {"n": 3, "rows": [[1], [5], [9]]},
    )
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    moved = {event["name"].split("_")[0]: event["args"]["bytes"] for event in events if "bytes" in event["args"]}
    touched = 2 * 3 * 64 * 4 + 3 * 8
    assert moved == {"pointwise": touched, "scatter": touched, "copy": 2 * 1000 * 64 * 4}
