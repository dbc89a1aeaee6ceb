"""Several requests at once, through `og.Engine`."""

import json
from pathlib import Path

import onnxruntime_genai as og
import pytest

from harness import F32
from harness.genai import cpu_model, generate, serve, start, write_folder
from harness.install import genai_folder
from harness.processes import run_python
from harness.runs import logged_runs
from models.decoders import SHAPES
from onnxruntime_ep_hip import _genai, genai_config

pytestmark = pytest.mark.usefixtures("strict", "unchecked")

TRAINED = "smollm2-135m-int4"
SHAPE = SHAPES["llama-3.1-8b"].small()
# Each prompt, and how many tokens it asks for.
REQUESTS = [([5, 6, 7], 5), ([90, 80], 3), ([20, 30, 40, 50], 5)]


def alone(model, requests):
    return [generate(start(model, prompt), count)[0] for prompt, count in requests]


def blocks_given(folder):
    config = json.loads(Path(_genai.adapted(str(folder), {}), "genai_config.json").read_text())
    return config["engine"]["dynamic_batching"]["num_blocks"]


def test_requests_share_their_steps_and_get_the_cpus_tokens(tmp_path, capfd):
    folder = write_folder(SHAPE, tmp_path)
    answers = serve(og.Model(genai_config(folder)), REQUESTS)
    assert len(logged_runs(capfd.readouterr().err)) == 5
    assert answers == alone(cpu_model(folder), REQUESTS)


@pytest.mark.full
@pytest.mark.parametrize("name", [TRAINED, f"{TRAINED}-paged"])
def test_a_trained_model_serves_several_requests(name):
    if "paged" in name:
        # Without this, genai would take all of the machine's memory.
        assert blocks_given(genai_folder(name)) == 8192 // 16
    ours = og.Model(genai_config(genai_folder(name)))
    tokenizer = og.Tokenizer(ours)
    requests = [(tokenizer.encode(text), 3) for text in ("Monday, Tuesday,", "One, two, three,")]
    answers = serve(ours, requests)
    assert answers == alone(cpu_model(genai_folder(TRAINED)), requests)
    assert [tokenizer.decode(answer) for answer in answers] == [" Wednesday, Thursday", " four, five"]


@pytest.mark.parametrize(("batching", "blocks"), [({}, 4), ({"block_size": 16}, 63), ({"num_blocks": 9}, 9)])
def test_a_paged_cache_of_no_size_gets_room_for_one_context(batching, blocks, tmp_path):
    config = {"model": {"context_length": 1000}, "engine": {"dynamic_batching": batching}}
    (tmp_path / "genai_config.json").write_text(json.dumps(config))
    assert blocks_given(tmp_path) == blocks


@pytest.mark.full
def test_the_amdgpu_route_serves_a_model_with_fp32_logits(tmp_path, amdgpu):
    """With fp16 logits it cannot: genai asks that route to widen them, which it does not, and goes on regardless."""
    folder = write_folder(SHAPE, tmp_path, dtype=F32)
    code = f"""
    from harness.genai import *
    print(serve(og.Model({str(folder)!r}), {REQUESTS}))
    """
    assert run_python(code).stdout.strip() == str(alone(cpu_model(folder), REQUESTS))
