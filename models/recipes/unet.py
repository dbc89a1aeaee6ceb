"""A small U-Net of the kind that latent diffusion uses, with seeded weights.

It has that kind's parts: a sinusoidal time embedding, residual blocks with group norms, self and cross attention,
gated feed-forward layers, strided and upsampling convolutions, and skip connections.
"""

import itertools
from pathlib import Path

import torch
from torch import Tensor, nn

from models.network import Network, seed_vectors, seeded_normal

LATENT, TIME, PROMPT, HEAD, GROUPS = 4, 128, 96, 32, 8
WIDTHS = (32, 64, 128)


class Attention(nn.Module):
    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.norm, self.out, self.heads = nn.LayerNorm(width), nn.Linear(width, width), width // HEAD
        self.query, self.key, self.value = (nn.Linear(size, width, bias=False) for size in (width, context, context))

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        normal = self.norm(x)
        context = normal if context is None else context
        projected = self.query(normal), self.key(context), self.value(context)
        q, k, v = (part.reshape(x.shape[0], -1, self.heads, HEAD).transpose(1, 2) for part in projected)
        weights = (q @ k.transpose(2, 3) * HEAD**-0.5).softmax(-1)
        return x + self.out((weights @ v).transpose(1, 2).flatten(2))


class Stage(nn.Module):
    """A residual block and a transformer block."""

    def __init__(self, given: int, width: int) -> None:
        super().__init__()
        self.first, self.second = _normed_convolution(given, width), _normed_convolution(width, width)
        self.time, self.shortcut = nn.Linear(TIME, width), nn.Conv2d(given, width, 1)
        self.own, self.cross = Attention(width, width), Attention(width, PROMPT)
        self.expand = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 8 * width))
        self.contract = nn.Linear(4 * width, width)

    def forward(self, x: Tensor, time: Tensor, prompt: Tensor) -> Tensor:
        x = self.shortcut(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])
        tokens = self.cross(self.own(x.flatten(2).transpose(1, 2)), prompt)
        value, gate = self.expand(tokens).chunk(2, -1)
        tokens = tokens + self.contract(value * nn.functional.gelu(gate))
        return tokens.transpose(1, 2).reshape(x.shape)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        steps = list(itertools.pairwise(WIDTHS))
        self.time = nn.Sequential(nn.Linear(TIME, TIME), nn.SiLU(), nn.Linear(TIME, TIME), nn.SiLU())
        self.enter, self.leave = nn.Conv2d(LATENT, WIDTHS[0], 3, padding=1), _normed_convolution(WIDTHS[0], LATENT)
        self.down = nn.ModuleList(Stage(fine, fine) for fine, _ in steps)
        self.shrink = nn.ModuleList(nn.Conv2d(fine, coarse, 3, 2, 1) for fine, coarse in steps)
        self.middle = Stage(WIDTHS[-1], WIDTHS[-1])
        self.grow = nn.ModuleList(nn.Conv2d(coarse, fine, 3, padding=1) for fine, coarse in reversed(steps))
        self.up = nn.ModuleList(Stage(2 * fine, fine) for fine, _ in reversed(steps))

    def forward(self, sample: Tensor, timestep: Tensor, prompt: Tensor) -> Tensor:
        angles = timestep[:, None].float() * 1e-4 ** (torch.arange(TIME // 2) / (TIME // 2))
        time = self.time(torch.cat([angles.cos(), angles.sin()], 1).to(sample.dtype))
        x, skips = self.enter(sample), []
        for stage, shrink in zip(self.down, self.shrink, strict=True):
            skips.append(stage(x, time, prompt))
            x = shrink(skips[-1])
        x = self.middle(x, time, prompt)
        for stage, grow, skip in zip(self.up, self.grow, reversed(skips), strict=True):
            x = grow(nn.functional.interpolate(x, size=skip.shape[2:]))
            x = stage(torch.cat([x, skip], 1), time, prompt)
        return self.leave(x)


def _normed_convolution(given: int, width: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(GROUPS, given), nn.SiLU(), nn.Conv2d(given, width, 3, padding=1))


def build(weights: Path | None, dtype: str) -> Network:
    torch.manual_seed(0)
    unet = UNet()
    seed_vectors(unet)

    def inputs(batch: int) -> dict[str, Tensor]:
        return {
            "sample": seeded_normal(batch, LATENT, 24, 32, dtype=dtype),
            "timestep": torch.arange(batch) * 7 + 500,
            "prompt": seeded_normal(batch, 11, PROMPT, dtype=dtype),
        }

    image = {0: "batch_size", 2: "height", 3: "width"}
    axes = {"sample": image, "timestep": {0: "batch_size"}, "prompt": {0: "batch_size", 1: "tokens"}, "noise": image}
    return Network(unet.eval().to(getattr(torch, dtype)), inputs, "noise", axes)
