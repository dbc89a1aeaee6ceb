"""examples/chat.py."""

import json
import re
import subprocess
import sys

import onnxruntime_genai as og
import pytest

from harness import ROOT
from harness.genai import cpu_model, generate, start, write_images
from harness.install import genai_folder, provider_library

SEEDED, TRAINED, SEEING = "tiny-llama-int4", "smollm2-135m-int4", "small-vision-genai"

pytestmark = pytest.mark.usefixtures("strict", "unchecked")


def chat(*arguments, stdin="", status=0):
    command = [sys.executable, ROOT / "examples/chat.py", *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=600)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done


def tokens_fed(done):
    return list(
        map(int, re.findall(r"\[(\d+) prompt tokens, first token in [\d.]+ s, then [\d.]+ tokens/s\]", done.stderr))
    )


@pytest.mark.parametrize(
    ("name", "replies", "as_amdgpu"),
    [
        (SEEDED, ["^[a-z]{8}$"] * 2, False),
        pytest.param(SEEDED, ["^[a-z]{8}$"] * 2, True, marks=pytest.mark.full),
        pytest.param(TRAINED, ["Paris", "Rome"], False, marks=pytest.mark.full),
    ],
)
def test_it_holds_a_conversation(name, replies, as_amdgpu, monkeypatch):
    monkeypatch.setenv("AMDGPU_EP_PATH", str(provider_library()) if as_amdgpu else "")
    questions = "What is the capital of France?\n\nAnd of Italy?\n" + "Again and again. " * 40
    done = chat(genai_folder(name), "--max-tokens", "8", "--context", "128", stdin=questions, status=1)
    assert all(re.search(reply, line) for reply, line in zip(replies, done.stdout.splitlines(), strict=True))
    first, second = tokens_fed(done)
    # Only the AMDGPU route feeds the first turn again.
    assert (second > first) == as_amdgpu
    assert "and --context is 128" in done.stderr


def test_it_keeps_images_in_its_cache_and_replies_as_the_cpu_does_to_the_whole_conversation(tmp_path):
    images, cpu = write_images(tmp_path), cpu_model(genai_folder(SEEING))
    flags = [f"--image={image}" for image in images]
    done = chat(genai_folder(SEEING), "--max-tokens", "4", *flags, stdin="What?\nWhy?\n")
    assert tokens_fed(done)[0] > 512 and tokens_fed(done)[1] == len("\nuser: Why?\nassistant: ")

    tokenizer, messages = og.Tokenizer(cpu), []
    for question, reply in zip(["<start_of_image>" * 2 + "What?", "Why?"], done.stdout.splitlines(), strict=True):
        messages.append({"role": "user", "content": question})
        text = tokenizer.apply_chat_template(json.dumps(messages), add_generation_prompt=True)
        inputs = cpu.create_multimodal_processor()(text, images=og.Images.open(*map(str, images)))
        assert reply == tokenizer.decode(generate(start(cpu, inputs, 600), 4)[0])
        messages.append({"role": "assistant", "content": reply})


def test_it_names_what_is_missing(tmp_path, monkeypatch):
    assert "has no genai_config.json" in chat(tmp_path, status=1).stderr
    monkeypatch.setenv("AMDGPU_EP_PATH", str(tmp_path / "absent"))
    assert "there is no" in chat(genai_folder(SEEDED), status=1).stderr


@pytest.mark.full
def test_it_refuses_images_that_it_cannot_show(tmp_path, monkeypatch):
    assert "there is no image" in chat(genai_folder(SEEING), "--image", tmp_path / "absent", status=1).stderr
    assert "takes no images" in chat(genai_folder(SEEDED), "--image", write_images(tmp_path)[0], status=1).stderr
    monkeypatch.setenv("AMDGPU_EP_PATH", str(provider_library()))
    assert "unset AMDGPU_EP_PATH" in chat(genai_folder(SEEING), status=1).stderr
