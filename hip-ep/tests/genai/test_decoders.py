"""Whole decoders with seeded weights. The reference is one run of the CPU provider, in float32, over all tokens."""

import os

import numpy as np
import pytest

from harness import F16, F32, assert_close, cpu_session, provider_session, relative_l2
from models.decoders import SHAPES, write
from models.decoders.context import Context, empty_states

# For each position's logits, after two layers.
TOLERANCE = {F16: 1e-2, F32: 1e-4}
FAMILIES = ["llama-3.1-8b", "gpt-oss-20b", "gated-delta-4b"]


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    for weights in tmp_path.glob("*.data"):
        weights.unlink()


class Reference:
    def __init__(self, shape, folder, batch, length):
        self.tokens = np.random.default_rng(0).integers(0, shape.vocabulary, (batch, length))
        model = write(shape, folder / "reference.onnx", F32, router_logits=True)
        cpu = cpu_session(model, threads=min(os.cpu_count(), 8))
        inputs = {"input_ids": self.tokens, "attention_mask": np.ones_like(self.tokens), **empty_states(cpu, batch)}
        routers = [output.name for output in cpu.get_outputs() if output.name.startswith("router_logits")]
        self.logits, *scores = cpu.run(["logits", *routers], inputs)
        # Where the last expert chosen and the first one left out all but tie, rounding may rightly swap them.
        self.decided = np.ones((batch, length), bool)
        for ranked in (-np.sort(-layer).reshape(batch, length, -1) for layer in scores):
            self.decided &= ranked[..., shape.chosen_experts - 1] - ranked[..., shape.chosen_experts] > 0.01
        assert self.decided.mean() > 0.7

    def compare(self, logits, start):
        """Checks the logits of the positions from `start` on, each by itself, and returns the worst distance."""
        worst = 0
        for row, position in np.argwhere(self.decided[:, start : start + logits.shape[1]]):
            actual, expected = logits[row, position].astype(F32), self.logits[row, start + position]
            assert_close(actual, expected, TOLERANCE[logits.dtype.type], f"row {row}, position {start + position}")
            worst = max(worst, relative_l2(actual, expected))
        return worst

    def follow(self, context, *counts):
        """Feeds so many tokens at a time."""
        worst = 0
        for count in counts:
            start = context.length
            logits = context.feed(self.tokens[:, start : start + count])
            worst = max(worst, self.compare(logits, context.length - logits.shape[1]))
        return worst


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("name", FAMILIES)
def test_prompt_chunks_and_decode(folder, name, dtype):
    shape = SHAPES[name].small()
    reference = Reference(shape, folder, batch=2, length=60)
    session = provider_session(write(shape, folder / "model.onnx", dtype))
    reference.follow(Context(session, capacity=64, batch=2), 35, 18, 3, 1, 1, 1, 1)
    reference.follow(Context(session, capacity=20, batch=2, padded=False), 18, 1, 1)


@pytest.mark.parametrize("name", FAMILIES)
def test_caches_that_grow_from_run_to_run(folder, name):
    shape = SHAPES[name].small()
    reference = Reference(shape, folder, batch=1, length=30)
    session = provider_session(write(shape, folder / "model.onnx"))
    states = empty_states(session, batch=1)
    for start, end in [(0, 20), (20, 28), (28, 29), (29, 30)]:
        inputs = {"input_ids": reference.tokens[:, start:end], "attention_mask": np.ones((1, end), np.int64)}
        logits, *present = session.run(None, inputs | states)
        states = dict(zip(states, present, strict=True))
        reference.compare(logits, start)


def test_last_logits_and_rewinding(folder):
    shape = SHAPES["llama-3.2-1b"].small()
    reference = Reference(shape, folder, batch=1, length=40)
    context = Context(provider_session(write(shape, folder / "model.onnx", last_logits=True)), capacity=64)
    reference.follow(context, 20, 1)
    assert context.feed(reference.tokens[:, :30]).shape == (1, 1, shape.vocabulary)
    context.length = 21
    reference.follow(context, 1, 17, 1)


@pytest.mark.full
@pytest.mark.gpu
@pytest.mark.parametrize("name", SHAPES)
def test_two_layers_at_full_size(folder, name):
    shape = SHAPES[name].cut(2)
    reference = Reference(shape, folder, batch=1, length=200)
    context = Context(provider_session(write(shape, folder / "model.onnx")), capacity=1024)
    worst = reference.follow(context, 140, 47, 5, *[1] * 8)
    print(f"\n{name}: relative L2 of at most {worst:.1e} at {reference.decided.sum()} positions")
