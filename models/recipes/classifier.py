"""One of torchvision's image classifiers, with seeded weights."""

from pathlib import Path

import torch
import torchvision

from models.network import Network, seed_vectors, seeded_normal


def build(weights: Path | None, name: str, size: int, dtype: str) -> Network:
    torch.manual_seed(0)
    # The fused attention of an encoder layer cannot be exported.
    torch.backends.mha.set_fastpath_enabled(False)
    module = torchvision.models.get_model(name)
    seed_vectors(module)
    # ViT's head starts as zeros, and would hide every error before it.
    for layer in module.modules():
        if isinstance(layer, torch.nn.Linear) and not layer.weight.any():
            torch.nn.init.normal_(layer.weight, std=0.02)
    _calibrate_norms(module, size)

    def inputs(batch: int) -> dict[str, torch.Tensor]:
        return {"pixel_values": seeded_normal(batch, 3, size, size, dtype=dtype)}

    axes = {name: {0: "batch_size"} for name in ("pixel_values", "logits")}
    return Network(module.eval().to(getattr(torch, dtype)), inputs, "logits", axes)


def _calibrate_norms(module: torch.nn.Module, size: int) -> None:
    """With their initial statistics, batch norms let the signal die out long before the last layer."""
    norms = [norm for norm in module.modules() if isinstance(norm, torch.nn.BatchNorm2d)]
    if not norms:
        return
    with torch.no_grad():
        for norm in norms:
            norm.momentum = 1.0
            # A positive bias keeps the network from amplifying rounding errors at each layer.
            norm.bias.add_(1.0)
        module.train()(torch.randn(4, 3, size, size))
