"""BERT with seeded weights, from token ids and a mask to the pooled vector. The defaults are BERT-base."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
import torch
import transformers

from models.network import Network, seed_vectors


class Pooled(torch.nn.Module):
    def __init__(self, bert: torch.nn.Module) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.bert(input_ids=input_ids, attention_mask=attention_mask).pooler_output


def build(weights: Path | None, dtype: str, length: int = 128, **config: int) -> Network:
    torch.manual_seed(0)
    bert = transformers.BertModel(transformers.BertConfig(**config))
    if weights:
        bert.load_state_dict(safetensors.torch.load_file(weights))
    else:
        seed_vectors(bert)

    @contextmanager
    def exporting() -> Iterator[None]:
        # The default attention exports with a float32 mask, which promotes all that follows it.
        bert.set_attn_implementation("eager")
        try:
            yield
        finally:
            bert.set_attn_implementation("sdpa")

    def inputs(batch: int) -> dict[str, torch.Tensor]:
        ids = torch.randint(bert.config.vocab_size, (batch, length), generator=torch.Generator().manual_seed(1))
        # Every row after the first is padded, so that the mask matters.
        lengths = length - torch.arange(batch) % (length // 2)
        return {"input_ids": ids, "attention_mask": (torch.arange(length) < lengths[:, None]).long()}

    tokens = {0: "batch_size", 1: "sequence_length"}
    axes = {"input_ids": tokens, "attention_mask": tokens, "pooled": {0: "batch_size"}}
    return Network(Pooled(bert).eval().to(getattr(torch, dtype)), inputs, "pooled", axes, exporting)
