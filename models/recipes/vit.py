"""A published Vision Transformer, from pixels to class scores."""

from pathlib import Path

import torch
import transformers

from models.network import Network, seeded_normal


class Classifier(torch.nn.Module):
    def __init__(self, vit: torch.nn.Module) -> None:
        super().__init__()
        self.vit = vit

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return self.vit(pixel_values=pixel_values).logits


def build(weights: Path, dtype: str) -> Network:
    vit = transformers.ViTForImageClassification.from_pretrained(weights.parent)
    size = vit.config.image_size

    def inputs(batch: int) -> dict[str, torch.Tensor]:
        return {"pixel_values": seeded_normal(batch, 3, size, size, dtype=dtype)}

    axes = {name: {0: "batch_size"} for name in ("pixel_values", "logits")}
    return Network(Classifier(vit).eval().to(getattr(torch, dtype)), inputs, "logits", axes)
