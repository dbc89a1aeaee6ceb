"""Whisper as a folder for onnxruntime-genai, from a download or with seeded weights."""

import tempfile
from pathlib import Path

import torch
import transformers

from models import genai
from models.network import seed_vectors

SPECIAL = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
WIDTH, HEADS, LAYERS = 32, 1, 1


def write_seeded(folder: Path) -> Path:
    vocabulary = genai.byte_vocabulary(*SPECIAL)
    transformers.WhisperTokenizer(vocab=vocabulary, merges=[], extra_special_tokens=SPECIAL).save_pretrained(folder)
    sizes = {"layers": LAYERS, "attention_heads": HEADS, "ffn_dim": 2 * WIDTH}
    config = transformers.WhisperConfig(
        vocab_size=len(vocabulary),
        d_model=WIDTH,
        # Large enough for what it hears to decide what it says.
        init_std=0.3,
        tie_word_embeddings=False,
        begin_suppress_tokens=None,
        decoder_start_token_id=vocabulary[SPECIAL[0]],
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0),
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    seed_vectors(model)
    genai.keep_to_letters(model.proj_out, vocabulary)
    model.save_pretrained(folder)
    return folder


def build(source: Path | None, folder: Path, precision: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        genai.run_builder(source or write_seeded(Path(scratch)), folder, precision)
