"""ResNet, with published weights (timm's have torchvision's names) or seeded ones."""

from pathlib import Path

import safetensors.torch
import torch
import torchvision

from models.network import Network


def build(weights: Path | None, depth: int, dtype: str, size: int = 224) -> Network:
    torch.manual_seed(0)
    module = torchvision.models.get_model(f"resnet{depth}")
    if weights:
        module.load_state_dict(safetensors.torch.load_file(weights))
    else:
        _seed_norms(module, "bn2" if depth < 50 else "bn3")

    def inputs(batch: int) -> dict[str, torch.Tensor]:
        pixels = torch.randn(batch, 3, size, size, generator=torch.Generator().manual_seed(1))
        return {"pixel_values": pixels.to(getattr(torch, dtype))}

    axes = {name: {0: "batch_size"} for name in ("pixel_values", "logits")}
    return Network(module.eval().to(getattr(torch, dtype)), inputs, "logits", axes)


def _seed_norms(module: torch.nn.Module, last_in_block: str) -> None:
    """Gives every scale and bias an effect, and damps the residual branches so that values fit fp16."""
    with torch.no_grad():
        for name, norm in module.named_modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.weight.uniform_(0.75, 1.25)
                norm.bias.normal_(0, 0.1)
                norm.running_mean.normal_(0, 0.1)
                norm.running_var.uniform_(0.75, 1.25)
                if name.endswith(last_in_block):
                    norm.weight.mul_(0.5)
