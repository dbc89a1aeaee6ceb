"""The work that any implementation of a decoder must do."""

import math
from collections.abc import Iterator
from pathlib import Path

import onnx

from models.decoders.shapes import Shape


def _active(path: Path, shape: Shape) -> Iterator[tuple[onnx.TensorProto, float]]:
    """The weights that a token meets, but for the tables that it looks up in, each with the share of it that does."""
    for tensor in onnx.load(path, load_external_data=False).graph.initializer:
        if "/moe/" in tensor.name and "router" not in tensor.name:
            yield tensor, shape.chosen_experts / shape.experts
        elif not tensor.name.endswith(("embed_tokens.weight", "_cache")):
            yield tensor, 1


def streamed_bytes(path: Path, shape: Shape) -> int:
    """The weights that one decode step reads."""
    lengths = ((entry, share) for tensor, share in _active(path, shape) for entry in tensor.external_data)
    return sum(int(int(entry.value) * share) for entry, share in lengths if entry.key == "length")


def layer_weights(path: Path, shape: Shape) -> int:
    """The int4 weights that each token is multiplied by, before the head."""
    return sum(
        int(2 * math.prod(tensor.dims) * share)
        for tensor, share in _active(path, shape)
        if tensor.name.endswith("_Q4") and "lm_head" not in tensor.name
    )


def prefill_flops(shape: Shape, prompt: int) -> int:
    """Of a dense decoder's layers, with the half of attention that a causal mask leaves."""
    matrices = shape.hidden * (2 * (shape.heads + shape.key_heads) * shape.head_size + 3 * shape.inner)
    return 2 * prompt * shape.layers * (matrices + prompt * shape.heads * shape.head_size)
