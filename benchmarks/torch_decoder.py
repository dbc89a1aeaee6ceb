"""A Llama-shaped decoder in PyTorch, on weights that `models.decoders` wrote: the reference and the peer."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.torch_device import DEVICE, capture, device_ms
from models.decoders import Shape
from models.decoders.context import Array
from models.decoders.layers import EPSILON
from models.decoders.writer import BLOCK

# Dense weights; or packed ones, with their scales and zero points.
Matrix: TypeAlias = Tensor | tuple[Tensor, Tensor]
# The products of a layer, each from the weights that it joins.
PRODUCTS = [["attn/qkv_proj"], ["attn/o_proj"], ["mlp/gate_proj", "mlp/up_proj"], ["mlp/down_proj"]]


def product(x: Tensor, matrix: Matrix) -> Tensor:
    if isinstance(matrix, Tensor):
        return functional.linear(x, matrix)
    result: Tensor = torch.ops.aten._weight_int4pack_mm(x, matrix[0], BLOCK, matrix[1])
    return result


def normalize(x: Tensor, gain: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPSILON) * gain).to(x.dtype)


def layer(
    x: Tensor, residual: Tensor, gains: list[Tensor], matrices: list[Matrix], cache: list[Tensor], at: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """`at` is the tokens' positions, cosines and sines. One token sees the whole cache; more are a prompt."""
    (positions, cos, sin), (_, key_heads, _, size) = at, cache[0].shape
    residual = residual + x
    heads = product(normalize(residual, gains[0]), matrices[0]).view(1, len(x), -1, size).transpose(1, 2)
    low, high = heads[:, :-key_heads].float().chunk(2, -1)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)
    q, k, v = rotated[:, :-key_heads], rotated[:, -key_heads:], heads[:, -key_heads:]
    cache[0][:, :, positions], cache[1][:, :, positions] = k, v
    k, v = cache if len(x) == 1 else (k, v)
    y = functional.scaled_dot_product_attention(q, k, v, is_causal=len(x) > 1, scale=2 * size**-0.5, enable_gqa=True)
    residual = residual + product(y.transpose(1, 2).reshape(len(x), -1), matrices[1])
    gate, up = product(normalize(residual, gains[1]), matrices[2]).chunk(2, -1)
    return product(functional.silu(gate) * up, matrices[3]), residual


def head(x: Tensor, residual: Tensor, gain: Tensor, matrix: Matrix) -> Tensor:
    return product(normalize(x + residual, gain), matrix)


class Decoder:
    def __init__(self, path: Path, shape: Shape) -> None:
        self.shape, self.weights = shape, {}
        data = np.memmap(path.with_name(f"{path.name}.data"), mode="c")
        for tensor in onnx.load(path, load_external_data=False).graph.initializer:
            if place := {entry.key: entry.value for entry in tensor.external_data}:
                raw = data[int(place["offset"]) :][: int(place["length"])]
                array = raw.view(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tensor.dims)
                self.weights[tensor.name] = torch.from_numpy(array).to(DEVICE)

    def matrix(self, names: list[str], dtype: torch.dtype, packed: bool) -> Matrix:
        parts = ("weight_Q4", "weight_scales")
        pairs, scales = (torch.cat([self.weights[f"{name}.{part}"] for name in names]) for part in parts)
        if packed:
            # PyTorch wants the first of a pair in the high half of its byte.
            tiles = torch.ops.aten._convert_weight_to_int4pack((pairs << 4 | pairs >> 4).flatten(1), 8)
            return tiles, torch.stack([scales.T, torch.zeros_like(scales.T)], -1).to(dtype).contiguous()
        values = torch.stack([pairs & 15, pairs >> 4], -1).flatten(2).to(dtype)
        return ((values - 8) * scales.to(dtype)[..., None]).flatten(1)

    def matrices(self, number: int, dtype: torch.dtype, packed: bool = False) -> list[Matrix]:
        """Those of a layer, or after the last layer, the head's."""
        if number == self.shape.layers:
            return [self.matrix(["/lm_head"], dtype, packed)]
        return [self.matrix([f"/model/layers.{number}/{name}" for name in names], dtype, packed) for names in PRODUCTS]

    def caches(self, length: int, dtype: torch.dtype) -> list[list[Tensor]]:
        size = (1, self.shape.key_heads, length, self.shape.head_size)
        return [[torch.zeros(size, dtype=dtype, device=DEVICE) for _ in "kv"] for _ in range(self.shape.layers)]

    def step(
        self,
        tokens: Array,
        start: int,
        matrices: Callable[[int], list[Matrix]],
        caches: list[list[Tensor]],
        compiled: bool = False,
        last: int = 1,
    ) -> Callable[[], Tensor]:
        """The function that gives the logits of the `last` tokens. All layers share one compilation."""
        ids, positions = torch.tensor(tokens, device=DEVICE), torch.arange(start, start + len(tokens), device=DEVICE)
        wrap: Any = (lambda function: torch.compile(function, dynamic=False)) if compiled else (lambda plain: plain)
        run_layer, run_head = wrap(layer), wrap(head)

        def gain(number: int, kind: str) -> Tensor:
            return self.weights[f"/model/layers.{number}/{kind}_layernorm.weight"]

        def forward() -> Tensor:
            at = [positions, self.weights["cos_cache"][positions], self.weights["sin_cache"][positions]]
            x = self.weights["model.embed_tokens.weight"][ids].to(caches[0][0].dtype)
            residual = torch.zeros_like(x)
            for number, cache in enumerate(caches):
                gains = [gain(number, "input"), gain(number, "post_attention")]
                x, residual = run_layer(x, residual, gains, matrices(number), cache, at)
            logits: Tensor = run_head(x[-last:], residual[-last:], gain(len(caches), "input"), *matrices(len(caches)))
            return logits

        return forward

    @torch.no_grad()
    def reference(self, tokens: Array) -> Array:
        """The logits of the last two tokens, in float32 throughout."""
        caches = self.caches(len(tokens), torch.float32)
        forward = self.step(tokens, 0, lambda number: self.matrices(number, torch.float32), caches, last=2)
        return np.asarray(forward().cpu())

    @torch.no_grad()
    def timed(self, tokens: Array, start: int, caches: list[list[Tensor]], packed: bool) -> tuple[Array, float]:
        """The last logits, and the median milliseconds on the device: compiled, in bfloat16, replayed as a graph."""
        matrices = [self.matrices(number, torch.bfloat16, packed) for number in range(self.shape.layers + 1)]
        torch.compiler.reset()
        replay = capture(self.step(tokens, start, matrices.__getitem__, caches, compiled=True))
        times = [device_ms(replay) for _ in range(30)]
        return replay()[0].float().cpu().numpy(), statistics.median(times)
