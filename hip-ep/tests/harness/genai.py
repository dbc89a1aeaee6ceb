"""Opens and drives models through the stock onnxruntime-genai, on the provider and on the CPU for reference."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as og
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from harness.compare import relative_l2
from models.decoders import write
from models.decoders.shapes import Shape

# The tokens that were chosen, and the logits of each choice.
Steps = tuple[list[int], list[NDArray[np.float32]]]


def write_folder(shape: Shape, folder: Path, **options: Any) -> Path:
    """A seeded decoder on the AMDGPU route. `options` are those of `models.decoders.write`."""
    write(shape, folder / "model.onnx", **options)
    decoder = {
        "filename": "model.onnx",
        "session_options": {"provider_options": [{"AMDGPU": {"profile": "hip"}}]},
        "head_size": shape.head_size,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_hidden_layers": shape.layers,
        "num_key_value_heads": shape.key_heads,
    }
    model = {"type": "llama", "context_length": shape.positions, "vocab_size": shape.vocabulary, "decoder": decoder}
    model |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0)
    config = {"model": model, "search": {"past_present_share_buffer": True}}
    (folder / "genai_config.json").write_text(json.dumps(config))
    return folder


def cpu_model(folder: Path) -> og.Model:
    config = og.Config(str(folder))
    config.clear_providers()
    parts = json.loads((folder / "genai_config.json").read_text("utf-8"))["model"]
    others: dict[str, object] = {part: {"session_options": {}} for part in ("encoder", "vision") if part in parts}
    config.overlay(json.dumps({"model": others}))
    return og.Model(config)


def start(model: og.Model, prompt: ArrayLike | og.NamedTensors, max_length: int = 32, **search: object) -> og.Generator:
    parameters = og.GeneratorParams(model)
    parameters.set_search_options(max_length=max_length, **search)
    generator = og.Generator(model, parameters)
    if isinstance(prompt, og.NamedTensors):
        generator.set_inputs(prompt)
    else:
        generator.append_tokens(np.asarray(prompt, np.int32))
    return generator


def generate(generator: og.Generator, steps: int) -> Steps:
    tokens, logits = [], []
    for _ in range(steps):
        logits.append(generator.get_logits().flatten())
        generator.generate_next_token()
        tokens += generator.get_next_tokens().tolist()
        if generator.is_done():
            break
    return tokens, logits


def assert_same_steps(ours: Steps, theirs: Steps, tolerance: float = 1e-2) -> None:
    assert ours[0] == theirs[0], f"{ours[0]} for {theirs[0]}"
    worst = max(relative_l2(*pair) for pair in zip(ours[1], theirs[1], strict=True))
    assert worst <= tolerance, f"logits differ by {worst:.1e}"


def write_images(folder: Path) -> list[Path]:
    """A red one and a blue one."""
    paths = [folder / "red.png", folder / "blue.png"]
    for seed, (path, colour) in enumerate(zip(paths, [(255, 0, 0), (0, 60, 255)], strict=True)):
        Image.fromarray((np.random.default_rng(seed).random((4, 5, 1)) * colour).astype(np.uint8)).resize(
            (80, 60)
        ).save(path)
    return paths


def serve(model: og.Model, prompts: list[tuple[ArrayLike, int]]) -> list[list[int]]:
    """Gives an engine all prompts at once, each with the number of tokens that it asks for."""
    engine, requests = og.Engine(model), []
    for prompt, count in prompts:
        limits = og.RequestOptions()
        limits.set_max_session_tokens(32)
        requests.append(engine.create_request(options=limits))
        turn = og.TurnOptions(requests[-1])
        turn.set_max_generated_tokens(count)
        requests[-1].begin_turn(np.asarray(prompt, np.int32), turn)
    answers: list[list[int]] = [[] for _ in requests]
    events = engine.create_event_buffer(len(requests))
    while engine.has_pending_requests():
        for event in engine.run(events):
            if event.token is not None:
                answers[requests.index(event.request)].append(event.token)
    return answers
