"""A published GPT-2, from new tokens and a cache of keys and values to scores and the longer cache."""

from pathlib import Path

import torch
import transformers

from models.network import Network, seeded_normal


class Cached(torch.nn.Module):
    """The cache is one tensor, `[layer, key or value, batch, head, position, channel]`."""

    def __init__(self, gpt2: torch.nn.Module) -> None:
        super().__init__()
        self.gpt2 = gpt2

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, past: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        cache = transformers.DynamicCache()
        for number, layer in enumerate(past):
            cache.update(layer[0], layer[1], number)
        logits = self.gpt2(input_ids=input_ids, attention_mask=attention_mask, past_key_values=cache).logits
        return logits, torch.stack([torch.stack([layer.keys, layer.values]) for layer in cache.layers])


def build(weights: Path, dtype: str) -> Network:
    gpt2 = transformers.GPT2LMHeadModel.from_pretrained(weights.parent)
    config, new, old = gpt2.config, 3, 5

    def inputs(batch: int) -> dict[str, torch.Tensor]:
        cache_shape = (config.n_layer, 2, batch, config.n_head, old, config.n_embd // config.n_head)
        return {
            "input_ids": torch.randint(config.vocab_size, (batch, new), generator=torch.Generator().manual_seed(1)),
            "attention_mask": torch.ones(batch, old + new, dtype=torch.long),
            "past": seeded_normal(*cache_shape, dtype=dtype),
        }

    axes = {
        "input_ids": {0: "batch_size", 1: "sequence_length"},
        "attention_mask": {0: "batch_size", 1: "total_length"},
        "past": {2: "batch_size", 4: "past_length"},
        "logits": {0: "batch_size", 1: "sequence_length"},
        "present": {2: "batch_size", 4: "total_length"},
    }
    return Network(Cached(gpt2).eval().to(getattr(torch, dtype)), inputs, "logits", axes, more_outputs=("present",))
