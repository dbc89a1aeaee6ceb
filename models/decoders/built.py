"""Small seeded models of published architectures, through onnxruntime-genai's own builder. Needs PyTorch.

echo gpt-oss:cuda:int4:moe_quant_type=mxfp4 | python -m models.decoders.built FOLDER
"""

import contextlib
import logging
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import tokenizers
import torch
import transformers
from onnxruntime_genai.models import builder

VOCABULARY = 320
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
LONG_ROPE = {
    "original_max_position_embeddings": 16,
    "rope_parameters": {
        "rope_type": "longrope",
        "type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 16,
        "long_factor": [2.0] * 16,
    },
}
GEMMA_4 = WINDOWED | {
    "head_dim": 64,
    "global_head_dim": 512,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
}
GATED_DELTA = {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
EXPERTS = {"num_experts": 8, "moe_intermediate_size": 128}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}


def text(name: str, **sizes: Any) -> Callable[[], Any]:
    return lambda: transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(name, **SIZES | sizes)
    )


def composite(name: str, others: dict[str, Any], **sizes: Any) -> Callable[[], Any]:
    return lambda: transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(name, text_config=SIZES | sizes, **others)
    )


NO_SENSES = {"vision_config": None, "audio_config": None}
ARCHITECTURES = {
    "llama": text("llama"),
    "llama-tied": text("llama", tie_word_embeddings=True),
    "mistral": text("mistral", sliding_window=8),
    "qwen2": text("qwen2"),
    "qwen3": text("qwen3", head_dim=64),
    "phi2": text("phi", num_key_value_heads=4),
    "phi3": text("phi3", original_max_position_embeddings=256),
    "phi3-long": text("phi3", **LONG_ROPE),
    "gemma2": text("gemma2", head_dim=64, **WINDOWED),
    "gemma3": text("gemma3_text", head_dim=64, **WINDOWED),
    "gemma4": composite("gemma4_unified", NO_SENSES, **GEMMA_4),
    "gemma4-moe": composite("gemma4", NO_SENSES, enable_moe_block=True, top_k_experts=2, **GEMMA_4, **EXPERTS),
    "granite": text("granite"),
    "lfm2": text("lfm2", layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False),
    "lfm2-moe": text(
        "lfm2_moe", layer_types=["conv", "full_attention"], num_dense_layers=1, num_experts_per_tok=2, **EXPERTS
    ),
    "gpt-oss": text(
        "gpt_oss", head_dim=64, intermediate_size=128, num_local_experts=8, num_experts_per_tok=2, **WINDOWED
    ),
    "qwen3.5": composite("qwen3_5", {"vision_config": VISION}, **GATED_DELTA),
    "qwen3.5-moe": composite(
        "qwen3_5_moe",
        {"vision_config": VISION},
        num_experts_per_tok=2,
        shared_expert_intermediate_size=128,
        **GATED_DELTA,
        **EXPERTS,
    ),
}


def add_mxfp4_experts(path: Path) -> None:
    """To quantise gpt-oss's experts, the builder reads them as they were published: 4-bit floats in scaled blocks."""
    tensors, sizes = safetensors.torch.load_file(path), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, depth, rows = tensors[name].shape
        codes = torch.randint(0, 16, (experts, rows, depth // 32, 32))
        exponents = torch.randint(-7, -4, codes.shape[:3])
        values = torch.cat([sizes, -sizes])[codes] * 2.0 ** exponents[..., None]
        tensors[name] = values.flatten(2).transpose(1, 2).contiguous()
        tensors[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
        tensors[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def write_checkpoint(architecture: str, folder: Path) -> None:
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: number for number, token in enumerate(["<|endoftext|>", *letters])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    torch.manual_seed(0)
    model = ARCHITECTURES[architecture]()
    for name, weight in model.named_parameters():
        # As they start, a state forgets a token at once, and Gemma 4's unscaled attention sees a single key.
        if name.endswith("A_log"):
            weight.data.uniform_(-4, -1)
        elif name.endswith("q_norm.weight") and architecture.startswith("gemma4"):
            weight.data.fill_(2 / len(weight) ** 0.5)
    # With weights that float16 holds, the builder quantises them alike for every provider.
    model.half().float().save_pretrained(folder)
    if architecture == "gpt-oss":
        add_mxfp4_experts(folder / "model.safetensors")


def as_published(config: Any) -> Any:
    """The builder reads a Gemma's settings where its checkpoints have them, not where transformers moves them."""
    if config.model_type == "gemma3_text":
        config.rope_local_base_freq = config.rope_parameters["sliding_attention"]["rope_theta"]
        config.rope_parameters = config.rope_parameters["full_attention"]
    elif config.model_type.startswith("gemma4"):
        settings, flat = config.text_config.to_dict() | GEMMA_4, transformers.PreTrainedConfig()
        del settings["per_layer_config"]
        flat.update(settings | {"architectures": config.architectures, "_name_or_path": config.name_or_path})
        return flat
    return config


def build(recipe: str, folder: Path) -> None:
    """A recipe is an architecture, the builder's provider, its precision and any extra options, between colons."""
    architecture, provider, precision, *extras = recipe.split(":")
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(architecture, Path(scratch, "checkpoint"))
        arguments = [None, f"{scratch}/checkpoint", str(folder), precision, provider, f"{scratch}/cache"]
        options = builder.parse_extra_options(*arguments, ["hf_token=false", *extras])
        if architecture.startswith("gemma"):
            options["hf_details"]["hf_config"] = as_published(options["hf_details"]["hf_config"])
        builder.create_model(*arguments, **options)


def main() -> None:
    """Builds the recipe on each line of the input, and answers with its folder's name."""
    logging.disable(logging.WARNING)
    for recipe in map(str.strip, sys.stdin):
        folder = Path(sys.argv[1], recipe.replace(":", "_"))
        with contextlib.redirect_stdout(sys.stderr):
            if not folder.exists():
                build(recipe, folder)
        print(folder.name, flush=True)


if __name__ == "__main__":
    main()
