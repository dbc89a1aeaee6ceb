"""A small seeded decoder through the stock onnxruntime-genai, which needs no download."""

import numpy as np
import onnxruntime_genai as og

from harness import cpu_session, relative_l2
from harness.genai import write_folder
from harness.runs import ONE_REPLAY, logged_runs
from models.decoders import SHAPES
from models.decoders.context import empty_states

STEPS = 8


def test_steps_match_the_cpu_and_replay(tmp_path, capfd, amdgpu, unchecked):
    model = og.Model(str(write_folder(SHAPES["llama-3.1-8b"].small(), tmp_path)))
    parameters = og.GeneratorParams(model)
    parameters.set_search_options(max_length=32)
    generator = og.Generator(model, parameters)
    generator.append_tokens(np.arange(1, 11, dtype=np.int32))
    capfd.readouterr()
    logits = []
    for _ in range(STEPS):
        logits.append(generator.get_logits().flatten())
        generator.generate_next_token()
    # The prompt gave the first logits. The next step launches its kernels, and the one after records them.
    assert logged_runs(capfd.readouterr().err)[2:] == [ONE_REPLAY] * (STEPS - 3)

    cpu, tokens = cpu_session(tmp_path / "model.onnx"), generator.get_sequence(0)[None, :-1].astype(np.int64)
    inputs = empty_states(cpu, 1) | {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
    expected = cpu.run(["logits"], inputs)[0][0, -STEPS:]
    assert max(relative_l2(ours, theirs) for ours, theirs in zip(logits, expected, strict=True)) <= 5e-3
