"""Exporting and loading EPContext models."""

import onnx
import onnxruntime as ort
import pytest

from harness import assert_close, cpu_session, provider_session, random_inputs
from harness.processes import run_python
from harness.samples import perceptron, split_by_foreign
from harness.sessions import provider_device


def export(model, folder, embed, **session):
    config = {"ep.context_enable": "1"} | ({} if embed is None else {"ep.context_embed_mode": embed})
    provider_session(model.save(folder / "model.onnx"), config=config, **session)
    (folder / "model.onnx").unlink()
    return folder / "model_ctx.onnx"


def attributes(path):
    nodes = [node for node in onnx.load(path).graph.node if node.op_type == "EPContext"]
    return [{item.name: onnx.helper.get_attribute_value(item) for item in node.attribute} for node in nodes]


def edit(path, name, value):
    model = onnx.load(path)
    next(item for item in model.graph.node[0].attribute if item.name == name).s = value
    onnx.save(model, path)


def assert_runs_like(session, model):
    for n in (3, 20):
        inputs = random_inputs(model, {"n": n})
        for actual, expected in zip(session.run(None, inputs), cpu_session(model).run(None, inputs), strict=True):
            assert_close(actual, expected)


@pytest.mark.parametrize("embed", [None, "0", "1"])
@pytest.mark.parametrize(("make", "count"), [(perceptron, 1), (split_by_foreign, 2)])
def test_a_context_loads_without_compiling(make, count, embed, tmp_path, monkeypatch):
    (tmp_path / "made").mkdir()
    export(make(), tmp_path / "made", embed, fallback=count > 1)
    folder = (tmp_path / "made").rename(tmp_path / "moved")
    files = ["model_ctx.onnx"] + (["model_ctx.onnx_MORPHIZEN.bin"] if embed == "0" else [])
    assert sorted(path.name for path in folder.iterdir()) == files
    nodes = attributes(folder / "model_ctx.onnx")
    assert [(node["source"], node["embed_mode"]) for node in nodes] == [
        (b"MorphiZenExecutionProvider", embed != "0")
    ] * count

    monkeypatch.setenv("HIP_EP_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setenv("HIP_EP_FORBID_COMPILE", "1")
    assert_runs_like(provider_session(folder / "model_ctx.onnx", fallback=count > 1), make())


def test_paths_for_models_in_memory(tmp_path):
    path = {"ep.context_file_path": str(tmp_path / "out.onnx")}
    config = {"ep.context_enable": "1", "ep.context_embed_mode": "0", **path}
    assert_runs_like(provider_session(perceptron(), config=config, options={"cache_key": "mine_"}), perceptron())
    assert attributes(tmp_path / "out.onnx")[0]["partition_name"].startswith(b"mine_")
    model = onnx.load(tmp_path / "out.onnx")
    assert_runs_like(provider_session(model, config=path), perceptron())
    with pytest.raises(Exception, match=r"set ep\.context_file_path"):
        provider_session(model)


def test_orts_compile_api_and_compatibility_check(tmp_path):
    options = ort.SessionOptions()
    options.add_provider_for_devices([provider_device()], {})
    ort.ModelCompiler(options, str(perceptron().save(tmp_path / "m.onnx"))).compile_to_file(str(tmp_path / "c.onnx"))
    assert_runs_like(provider_session(tmp_path / "c.onnx"), perceptron())
    (info,) = [item.value for item in onnx.load(tmp_path / "c.onnx").metadata_props if "hipgpu" in item.key]
    verdicts = {
        info: "EP_SUPPORTED_OPTIMAL",
        "hip-ep;1;gfx1102;portable": "EP_SUPPORTED_PREFER_RECOMPILATION",
        "hip-ep;1;gfx1102;native": "EP_UNSUPPORTED",
        info.replace(";1;", ";99;"): "EP_UNSUPPORTED",
        "someone else's": "EP_NOT_APPLICABLE",
    }
    for text, verdict in verdicts.items():
        assert ort.capi._pybind_state.get_model_compatibility_for_ep_devices([provider_device()], text).name == verdict


@pytest.mark.simulator
def test_only_a_portable_context_runs_on_another_gpu(tmp_path):
    code = "from pathlib import Path; check(Path(r'{}'), {{'n': 3}}, reference=perceptron())"
    path = export(perceptron(), tmp_path, "1")
    run_python(code.format(path), HIP_EP_SIM_ARCH="gfx1102")
    path.unlink()
    export(perceptron(), tmp_path, "1", options={"artifact_format": "NATIVE"})
    assert "only, and this GPU is gfx1102" in run_python(code.format(path), status=1, HIP_EP_SIM_ARCH="gfx1102").stderr


def test_a_damaged_or_missing_file_is_named(tmp_path):
    path, file = export(perceptron(), tmp_path, "0"), tmp_path / "model_ctx.onnx_MORPHIZEN.bin"
    whole = file.read_bytes()
    damage = {
        "truncated": whole[:-1],
        "checksum of its weights": whole[:100] + bytes([whole[100] ^ 1]) + whole[101:],
        "tar archive, as ROCm hip-ep writes": b"\0" * 257 + b"ustar" + b"\0" * 250,
    }
    for message, contents in damage.items():
        file.write_bytes(contents)
        with pytest.raises(Exception, match=rf"MORPHIZEN\.bin: .*{message}"):
            provider_session(path)
    file.unlink()
    with pytest.raises(Exception, match=r"MORPHIZEN\.bin: No such file"):
        provider_session(path)


def test_a_path_cannot_leave_the_models_folder(tmp_path):
    (tmp_path / "inner").mkdir()
    path = export(perceptron(), tmp_path / "inner", "0")
    outside = (tmp_path / "inner" / "model_ctx.onnx_MORPHIZEN.bin").rename(tmp_path / "outside.bin")
    for name in (b"../outside.bin", bytes(outside)):
        edit(path, "ep_cache_context", name)
        with pytest.raises(Exception, match="not within the model's folder"):
            provider_session(path)


def test_encryption_is_refused_rather_than_ignored(tmp_path):
    with pytest.raises(Exception, match="encryption_key is not supported"):
        export(perceptron(), tmp_path, "1", options={"encryption_key": "secret"})
