"""Models as onnxruntime-genai's builder makes them, through the stock onnxruntime-genai."""

import json
import re

import numpy as np
import onnxruntime_genai as og
import pytest

from harness import F16, F32, cpu_session, relative_l2
from harness.genai import generate
from harness.install import genai_folder
from harness.runs import ONE_REPLAY, logged_runs

SEEDED, TRAINED = "tiny-llama-int4", "smollm2-135m-int4"
MODELS = [SEEDED, pytest.param(TRAINED, marks=pytest.mark.full)]
STEPS = 32

pytestmark = pytest.mark.usefixtures("amdgpu", "unchecked")


def cpu_logits(name, tokens):
    cpu = cpu_session(genai_folder(name) / "model.onnx")
    inputs = {
        value.name: np.zeros((1, value.shape[1], 0, 64), F16) for value in cpu.get_inputs() if "past" in value.name
    }
    inputs |= {"input_ids": np.array([tokens], np.int64), "attention_mask": np.ones((1, len(tokens)), np.int64)}
    return cpu.run(["logits"], inputs)[0][0].astype(F32)


@pytest.mark.parametrize("name", MODELS)
def test_logits_replays_and_rewinding(name, capfd):
    model = og.Model(str(genai_folder(name)))
    assert re.search(r"claimed \d+ nodes in 1 partitions, declined 0", capfd.readouterr().err)
    parameters = og.GeneratorParams(model)
    parameters.set_search_options(max_length=256, chunk_size=16)
    generator, tokenizer = og.Generator(model, parameters), og.Tokenizer(model)
    question = json.dumps([{"role": "user", "content": "Tell me a long story about a lighthouse."}])
    prompt = tokenizer.encode(tokenizer.apply_chat_template(question, add_generation_prompt=True))
    generator.append_tokens(prompt)
    capfd.readouterr()
    _, logits = generate(generator, STEPS)
    # The prompt gave the first logits. The next step launches its kernels, and the one after records them.
    assert logged_runs(capfd.readouterr().err)[2:] == [ONE_REPLAY] * (STEPS - 3)

    tokens = generator.get_sequence(0).copy()
    expected = cpu_logits(name, tokens[:-1])[-STEPS:]
    worst = max(relative_l2(ours, theirs) for ours, theirs in zip(logits, expected, strict=True))
    print(f"relative L2 of at most {worst:.1e} over {STEPS} steps")
    assert worst <= 3e-2

    generator.rewind_to(len(prompt) + 5)
    while generator.token_count() < len(prompt) + 10:
        generator.generate_next_token()
    np.testing.assert_array_equal(generator.get_sequence(0), tokens[: len(prompt) + 10])
