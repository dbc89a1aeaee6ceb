"""What a decode step costs as the context grows, and what becomes of one that cannot be taken."""

import dataclasses

import numpy as np
import pytest

from harness import provider_session, record_launches
from harness.runs import ONE_REPLAY, logged_runs
from models.decoders import SHAPES, write
from models.decoders.context import Context

FAMILIES = ["llama-3.1-8b", "gpt-oss-20b", "gated-delta-4b"]
TOKENS = np.random.default_rng(0).integers(0, 500, (1, 300))


def decode(name, folder, capfd, padded):
    """The logged runs of decoding from a context of 10 to one of 300. A session compiles only when it is created."""
    context = Context(provider_session(write(SHAPES[name].small(), folder / "model.onnx")), 300, padded=padded)
    context.feed(TOKENS[:, :10])
    capfd.readouterr()
    for position in range(10, 300):
        context.feed(TOKENS[:, position : position + 1])
    return logged_runs(capfd.readouterr().err)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_step_replays_one_graph(name, tmp_path, capfd, monkeypatch, unchecked):
    monkeypatch.setenv("HIPDNN_EP_DEBUG", "1")
    # The first step launches its kernels, and the second records them.
    assert decode(name, tmp_path, capfd, padded=True)[2:] == [ONE_REPLAY] * 288


@pytest.mark.simulator
def test_a_step_sorts_no_experts_and_copies_no_state(tmp_path):
    for name, most in [("gpt-oss-20b", 10), ("gated-delta-4b", 9)]:
        counts, period = [], len(SHAPES[name].pattern)
        for turns in (2, 3):
            shape = dataclasses.replace(SHAPES[name].small(), layers=turns * period)
            context = Context(provider_session(write(shape, tmp_path / f"{name}{turns}.onnx")), capacity=12)
            context.feed(TOKENS[:, :3])
            with record_launches() as launches:
                context.feed(TOKENS[:, 3:4])
            counts.append(len(launches))
        assert counts[1] - counts[0] <= most * period, name


def test_a_mask_that_grows_needs_few_graphs(tmp_path, capfd, monkeypatch, unchecked):
    monkeypatch.setenv("HIPDNN_EP_DEBUG", "1")
    runs = decode("llama-3.1-8b", tmp_path, capfd, padded=False)
    assert len(runs) == 290 and not any(run["reads"] for run in runs)
    assert sum(run["recorded"] for run in runs) <= 3 and sum(run["replayed"] for run in runs) >= 287


@pytest.mark.parametrize("name", FAMILIES[:2])
def test_a_step_past_the_cache_fails_alone(name, tmp_path):
    context = Context(provider_session(write(SHAPES[name].small(), tmp_path / "model.onnx")), capacity=12)
    context.feed(TOKENS[:, :11])
    expected = context.feed(TOKENS[:, 11:12])
    with pytest.raises(Exception, match="cannot allocate output 'present"):
        context.feed(TOKENS[:, 12:13])
    context.length = 11
    with pytest.raises(Exception, match="out of range"):
        context.feed(np.array([[500]]))
    np.testing.assert_array_equal(context.feed(TOKENS[:, 11:12]), expected)
