"""Which nodes the provider claims, and what happens to the rest."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper

from harness import F32, Graph, assert_close, check, cpu_session, provider_session, random_inputs
from harness.samples import foreign, perceptron, split_by_foreign
from harness.sessions import provider_device


def test_partitions_surround_a_declined_node(monkeypatch, capfd):
    monkeypatch.setenv("HIPDNN_EP_DEBUG", "1")
    check(split_by_foreign(), {"n": 3}, {"n": 9}, {"n": 3}, fallback=True)
    assert "claimed 4 nodes in 2 partitions, declined 1" in capfd.readouterr().err


@pytest.mark.parametrize("first", [True, False])
def test_a_declined_node_at_either_end_splits_nothing(first, monkeypatch, capfd):
    monkeypatch.setenv("HIPDNN_EP_DEBUG", "1")
    g = Graph()
    x = g.input(F32, ["n", 8])
    y = g.Add(g.Exp(x), foreign(g, x) if first else x)
    check(g.output(y if first else foreign(g, y)), {"n": 5}, fallback=True)
    assert "claimed 2 nodes in 1 partitions" in capfd.readouterr().err


def test_shapes_cross_partitions():
    g = Graph()
    x = g.Relu(g.input(F32, ["n", 6]))
    shape = g.Concat(g.Slice(g.Shape(x), [0], [1]), [2, 3], axis=0)
    g.output(g.Transpose(g.Reshape(foreign(g, x), shape), perm=[2, 0, 1]))
    check(g, {"n": 2}, {"n": 7}, fallback=True)


def test_a_declined_node_is_logged_with_its_reason(capfd):
    options = ort.SessionOptions()
    options.add_provider_for_devices([provider_device()], {})
    ort.InferenceSession(split_by_foreign().model().SerializeToString(), options)
    assert "declined node 'foreign' (Binarizer): " in capfd.readouterr().err


def test_without_fallback_the_error_names_the_node():
    with pytest.raises(Exception, match=r"cannot compute node 'foreign' \(Binarizer\): \w"):
        provider_session(split_by_foreign())


def test_strict_mode(monkeypatch):
    monkeypatch.setenv("HIPDNN_EP_STRICT", "1")
    with pytest.raises(Exception, match="cannot compute node 'foreign'"):
        provider_session(split_by_foreign(), fallback=True)
    monkeypatch.setenv("HIPDNN_EP_STRICT", "0")
    check(split_by_foreign(), {"n": 1}, fallback=True)


def test_strings_are_left_to_the_cpu():
    g = Graph()
    text = g.Cast(g.Cast(g.Mul(g.input(F32, [5]), 100.0), to=np.int32), to=onnx.TensorProto.STRING)
    check(g.output(g.Neg(g.Cast(text, to=F32))), fallback=True)


def test_a_models_own_functions_are_expanded():
    body = [helper.make_node("Mul", ["a", "a"], ["b"]), helper.make_node("Tanh", ["b"], ["c"])]
    g = Graph()
    g.output(g.Neg(g.op("Squash", g.Exp(g.input(F32, [7])), domain="local")))
    model = g.model()
    model.functions.append(helper.make_function("local", "Squash", ["a"], ["c"], body, [helper.make_opsetid("", 21)]))
    check(model)


def test_an_initializer_that_is_an_input_can_be_overridden():
    g = Graph()
    g.const(np.arange(4, dtype=F32), name="bias")
    g.output(g.Add(g.input(F32, [4]), g.input(F32, [4], name="bias")))
    check(g, {}, {"bias": np.ones(4)})


def test_external_weights_load_from_any_directory(tmp_path, monkeypatch):
    folder = tmp_path / "modèle 模型"
    folder.mkdir()
    onnx.save(perceptron().model(), folder / "m.onnx", save_as_external_data=True, location="wéights", size_threshold=0)
    monkeypatch.chdir(tmp_path)
    session = provider_session((folder / "m.onnx").relative_to(tmp_path))
    inputs = random_inputs(perceptron(), {"n": 4})
    (folder / "wéights").unlink()
    assert_close(session.run(None, inputs)[0], cpu_session(perceptron()).run(None, inputs)[0])
