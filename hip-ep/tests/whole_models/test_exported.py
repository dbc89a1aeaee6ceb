"""Published and seeded models from both of PyTorch's exporters, each as one partition.

`cargo xtask models --all` makes them.
"""

import re

import numpy as np
import onnx
import pytest
from onnx import helper

from harness import assert_close, check, cpu_session, model_path, provider_session

pytestmark = pytest.mark.full


@pytest.fixture(autouse=True)
def without_race_checks(monkeypatch):
    """The operators' own tests look for races, which takes five times as long."""
    monkeypatch.setenv("HIP_EP_SIM_CHECK", "0")


def ids(limit, *shape):
    return np.random.default_rng(0).integers(0, limit, shape)


def cached_step(batch, past, new):
    mask = np.ones((batch, past + new), np.int64)
    mask[1:, 0] = past == 0
    return {"batch_size": batch, "past_length": past, "input_ids": ids(50257, batch, new), "attention_mask": mask}


def padded_images(batch, height, width):
    mask = np.ones((batch, height, width), np.int64)
    mask[1:, :, width // 2 :] = 0
    return {"batch_size": batch, "height": height, "width": width, "pixel_mask": mask}


def latents(batch, height, width, tokens):
    return {"batch_size": batch, "height": height, "width": width, "tokens": tokens}


def phonemes(count):
    """Without noise, so that both providers say the same."""
    return {"input": ids(150, 1, count), "input_lengths": [count], "scales": [0, 1, 0]}


CASES = {
    "vit-base-fp16": [{"batch_size": 1}],
    "distilgpt2-fp32": [cached_step(1, 0, 6), cached_step(1, 6, 1), cached_step(2, 9, 3)],
    "whisper-tiny-encoder-fp16": [{"batch_size": 1}],
    "whisper-tiny-decoder-fp32": [
        {"batch_size": 1, "frames": 1500, "input_ids": ids(51865, 1, 4)},
        {"batch_size": 2, "frames": 70, "input_ids": ids(51865, 2, 1)},
    ],
    "detr-fp32": [padded_images(1, 96, 130), padded_images(2, 75, 128)],
    "piper": [phonemes(21), phonemes(5)],
    "swinv2-t-fp16": [{"batch_size": 1}, {"batch_size": 2}],
    "swinv2-t-fp32": [{"batch_size": 1}],
    "mobilenetv3-fp32": [{"batch_size": 1}, {"batch_size": 3}],
    "mobilenetv3-fp16": [{"batch_size": 2}],
    "unet-fp32": [latents(2, 16, 24, 7), latents(1, 13, 18, 3)],
    "unet-fp16": [latents(2, 16, 24, 7), latents(1, 13, 18, 3)],
}


@pytest.mark.parametrize("name", CASES)
def test_matches_the_cpu_as_one_partition(name, monkeypatch, capfd):
    monkeypatch.setenv("HIPDNN_EP_DEBUG", "1")
    check(model_path(name), *CASES[name], tolerance=1e-2 if name.endswith("fp16") else 1e-4)
    assert set(re.findall(r"in (\d+) partitions, declined (\d+)", capfd.readouterr().err)) == {("1", "0")}


def test_quantized_minilm_node_by_node():
    """One rounding that falls the other way moves all that follows, so each node gets the CPU's inputs."""
    model = onnx.load(model_path("minilm-quantized"))
    mask = np.arange(12) < np.array([[12], [7]])
    inputs = {"input_ids": ids(30522, 2, 12), "attention_mask": mask.astype(np.int64), "token_type_ids": ids(2, 2, 12)}
    whole = provider_session(model).run(None, inputs)[0]

    nodes = [node for node in model.graph.node if node.op_type != "Constant"]
    names = [name for node in nodes for name in node.output]
    model.graph.ClearField("output")
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    expected = dict(zip(names, cpu_session(model).run(None, inputs), strict=True))
    # The whole model, as published, stays within the noise of its own quantisation.
    assert_close(whole, expected["last_hidden_state"], 0.1)

    # One graph in which no node feeds another.
    given = {f"{name}/given": expected[name] for node in nodes for name in node.input if name in expected}
    for node in nodes:
        node.input[:] = [f"{name}/given" if name in expected else name for name in node.input]
    model.graph.ClearField("value_info")
    for name, array in given.items():
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, element, array.shape))
    for name, actual in zip(names, provider_session(model, optimize=False).run(None, inputs | given), strict=True):
        assert_close(actual, expected[name], 1e-4, name)
