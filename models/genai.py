"""Makes a model folder with onnxruntime-genai's own builder, and has it select this provider."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import tokenizers
import torch
import transformers

from models.manifest import ModelError

CHAT_TEMPLATE = "{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}\n{% endfor %}assistant:"


def byte_vocabulary(*special: str) -> dict[str, int]:
    words = ["<|endoftext|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *special]
    return {token: number for number, token in enumerate(words)}


def keep_to_letters(head: torch.nn.Linear, vocabulary: dict[str, int]) -> None:
    """Has a model answer in small letters, and never end."""
    head.weight.data[[number for token, number in vocabulary.items() if not "a" <= token <= "z"]] = 0


def write_seeded(folder: Path, sizes: dict[str, int]) -> Path:
    """A Llama with seeded weights and a token for each byte, as Hugging Face would publish it."""
    vocabulary = byte_vocabulary()
    tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], chat_template=CHAT_TEMPLATE)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(vocabulary), bos_token_id=0, eos_token_id=0, **sizes)
    model = transformers.LlamaForCausalLM(config)
    keep_to_letters(model.lm_head, vocabulary)
    model.save_pretrained(folder)
    return folder


def build(source: Path | None, folder: Path, precision: str, extra_options: Sequence[str] = (), **sizes: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run_builder(source or write_seeded(Path(scratch), sizes), folder, precision, *extra_options)


def run_builder(source: Path, folder: Path, precision: str, *extra_options: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        # The builder has no AMDGPU target. Its CUDA target gives the fp16 graph, and needs no GPU.
        flags = ["-i", str(source), "-o", str(folder), "-c", cache, "-p", precision, "-e", "cuda"]
        command = [sys.executable, "-s", "-m", "onnxruntime_genai.models.builder", *flags, "--extra_options"]
        done = subprocess.run([*command, "hf_token=false", *extra_options], capture_output=True, text=True)
    if done.returncode != 0:
        raise ModelError(f"onnxruntime-genai's builder failed:\n{done.stderr[-2000:]}")
    path = folder / "genai_config.json"
    config = json.loads(path.read_text("utf-8"))
    config["model"]["decoder"]["session_options"]["provider_options"] = [{"AMDGPU": {"profile": "hip"}}]
    path.write_text(json.dumps(config, indent=4) + "\n", "utf-8")
