"""What a model calls things never steers a path or reaches a kernel's source."""

import json
import struct
from pathlib import Path

import numpy as np
import onnx
import pytest

from harness import F32, I64, Graph, check, provider_session, run_tool
from harness.samples import perceptron

UNICODE = "模型 é́ 🙂 Ω%20#"
EXPORT = {"ep.context_enable": "1", "ep.context_embed_mode": "0"}


def save_apart(model, path, location="weights.bin"):
    (path.parent / location).parent.mkdir(parents=True)
    onnx.save(model.model(), path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def check_perceptron(path, **session):
    inputs = np.random.default_rng(0).standard_normal((3, 16)).astype(F32)
    check(path, {"x": inputs}, reference=perceptron(), **session)


@pytest.mark.parametrize("start", ["elsewhere", "above", "beside"])
def test_external_weights_load_from_any_directory(start, tmp_path, monkeypatch):
    path = save_apart(perceptron(), tmp_path / UNICODE / f"{UNICODE}.onnx", f"sub {UNICODE}/{UNICODE}.bin")
    (tmp_path / "elsewhere").mkdir()
    folder, name = {
        "elsewhere": (tmp_path / "elsewhere", Path("..", UNICODE, path.name)),
        "above": (tmp_path, path),
        "beside": (path.parent, Path(path.name)),
    }[start]
    monkeypatch.chdir(folder)
    check_perceptron(name, config=EXPORT)
    check_perceptron(name.with_name(f"{UNICODE}_ctx.onnx"))


def test_files_that_are_all_links_into_one_store(tmp_path):
    """The layout of Hugging Face's cache."""
    provider_session(save_apart(perceptron(), tmp_path / "snapshot" / "model.onnx"), config=EXPORT)
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(list((tmp_path / "snapshot").iterdir())):
        path.symlink_to(path.rename(tmp_path / "blobs" / str(number)))
    for name in ("model.onnx", "model_ctx.onnx"):
        session = provider_session(tmp_path / "snapshot" / name)
        inputs = {"x": np.random.default_rng(0).standard_normal((3, 16)).astype(F32)}
        np.testing.assert_array_equal(session.run(None, inputs), provider_session(perceptron()).run(None, inputs))


def test_a_link_cannot_lead_out_of_the_folder(tmp_path):
    path = save_apart(perceptron(), tmp_path / "inner" / "model.onnx")
    provider_session(path, config=EXPORT)
    for name in ("weights.bin", "model_ctx.onnx_MORPHIZEN.bin"):
        path.with_name(name).symlink_to(path.with_name(name).rename(tmp_path / name))
    with pytest.raises(Exception, match=r"MORPHIZEN\.bin: it is not within the model's folder"):
        provider_session(path.with_name("model_ctx.onnx"))
    assert "not within" in run_tool("hip-inspect", path.with_name("model_ctx.onnx"), status=1).stderr
    with pytest.raises(Exception, match=r"(?i)external data path.* escapes"):
        provider_session(path)


def test_an_artifacts_weights_cannot_lie_outside_its_folder(tmp_path):
    (tmp_path / "inner").mkdir()
    artifact, weights = tmp_path / "inner" / "a", tmp_path / "inner" / "a.weights"
    run_tool("hip-compiler", perceptron().save(tmp_path / "model.onnx"), "-o", artifact)
    weights.symlink_to(weights.rename(tmp_path / "a.weights"))
    assert "a.weights: it is not within" in run_tool("hip-test", artifact, status=1).stderr


def test_names_reach_no_source_and_no_path(tmp_path):
    def name(number):
        return f"../../zq{number}/*/ \\\"\n#error zq\n{{}}%s'); {UNICODE}"

    g = Graph()
    g.proto.name = name(0)
    table = g.weight(F32, [9, 16], name=name(1))
    rows = g.Gather(table, g.input(I64, [name(2)], (0, 9), name=name(3)), name=name(4))
    g.output(g.Softmax(g.MatMul(rows, g.Transpose(table, name=name(5)), name=name(6)), name=name(7)))
    folder = tmp_path / "a" / "b"
    folder.mkdir(parents=True)
    options = {"dump_dir": str(folder), "dump_compiler_mlir": "1", "pass.init.enable_dump": "1"}
    check(g.save(folder / "model.onnx"), {name(3): np.array([8, 0, 3])}, options=options, config=EXPORT)
    check(folder / "model_ctx.onnx", {name(3): np.array([1, 2])}, reference=g)

    assert all(path.is_relative_to(folder) or path == folder.parent for path in tmp_path.rglob("*"))
    assert not [path for path in folder.rglob("*") if "zq" in path.name]
    artifact = (folder / "model_ctx.onnx_MORPHIZEN.bin").read_bytes()
    (manifest_bytes,) = struct.unpack_from("<Q", artifact, 32)
    program = json.loads(artifact[-manifest_bytes:])["partitions"][0]["builds"][0]["program"]
    assert program["inputs"][0]["name"] == name(3)
    assert program["kernels"] and "zq" not in json.dumps([program["prelude"], program["kernels"]])
