"""A published DETR, from pixels and the mask of their padding to class scores and boxes."""

from pathlib import Path

import torch
import transformers

from models.network import Network, seeded_normal


class Detector(torch.nn.Module):
    def __init__(self, detr: torch.nn.Module) -> None:
        super().__init__()
        self.detr = detr

    def forward(self, pixel_values: torch.Tensor, pixel_mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        found = self.detr(pixel_values=pixel_values, pixel_mask=pixel_mask)
        return found.logits, found.pred_boxes


def build(weights: Path, dtype: str) -> Network:
    detr = transformers.DetrForObjectDetection.from_pretrained(weights.parent)
    height, width = 160, 224

    def inputs(batch: int) -> dict[str, torch.Tensor]:
        # Every image after the first is padded, so that the mask matters.
        mask = torch.ones(batch, height, width, dtype=torch.long)
        mask[1:, :, width // 2 :] = 0
        return {"pixel_values": seeded_normal(batch, 3, height, width, dtype=dtype), "pixel_mask": mask}

    axes = {
        "pixel_values": {0: "batch_size", 2: "height", 3: "width"},
        "pixel_mask": {0: "batch_size", 1: "height", 2: "width"},
        "logits": {0: "batch_size"},
        "boxes": {0: "batch_size"},
    }
    return Network(Detector(detr).eval().to(getattr(torch, dtype)), inputs, "logits", axes, more_outputs=("boxes",))
