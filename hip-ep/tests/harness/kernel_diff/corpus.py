"""Seeded graphs that between them reach every family of kernels, and each family's variants on AMD and on Hopper.

They are only compiled, so sizes cost nothing and kernels do: each graph has few.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes

from harness.graph import BOOL, F16, F32, F64, I8, I32, I64, U8, Graph, Shape
from models import decoders

BF16 = ml_dtypes.bfloat16
MICROSOFT: dict[str, Any] = {"domain": "com.microsoft"}

# Each writes its model to the path.
CORPUS: dict[str, Callable[[Path], object]] = {}

Grow = Callable[..., Any]


def graph(name: str, *arguments: Any, **settings: Any) -> Callable[[Grow], Grow]:
    """Lists a function that is given a graph and these arguments, and returns the outputs."""

    def write(grow: Grow, path: Path) -> None:
        g = Graph(opset=23)
        outputs = grow(g, *arguments, **settings)
        g.output(*([outputs] if isinstance(outputs, str) else outputs)).save(path)

    def register(grow: Grow) -> Grow:
        CORPUS[name] = functools.partial(write, grow)
        return grow

    return register


@graph("pointwise-f16", F16, [64, 256])
@graph("pointwise-f32-odd", F32, [33, 7])
@graph("pointwise-f32-dynamic", F32, ["n", 64])
def _(g: Graph, dtype: Any, shape: Shape) -> Any:
    y = g.Add(g.Mul(g.input(dtype, shape), g.input(dtype, shape)), g.input(dtype, shape[-1:]))
    return g.Gelu(y), g.Sigmoid(y)


@graph("pointwise-views")
def _(g: Graph) -> Any:
    x = g.Pad(g.Transpose(g.input(F16, ["n", 24, 16]), perm=[0, 2, 1]), [0, 1, 0, 0, 1, 8], mode="reflect")
    return g.Concat(g.Slice(x, [1], [32], [2], [2]), x, axis=2)


@graph("pointwise-gather")
def _(g: Graph) -> Any:
    return g.Gather(g.weight(F16, [100, 64]), g.Mod(g.input(I64, ["batch", "n"]), 100))


@graph("pointwise-long-indices")
def _(g: Graph) -> Any:
    return g.Cast(g.input(I8, [3, 1 << 30]), to=F16)


@graph("rows-few", F16, [4, 4096])
@graph("rows-many", F16, [4096, 768])
@graph("rows-long", F32, [2, 50_000])
@graph("rows-dynamic-count", F32, ["n", 384])
def _(g: Graph, dtype: Any, shape: Shape) -> Any:
    x = g.Add(g.input(dtype, shape), g.input(dtype, shape))
    return g.LayerNormalization(x, g.input(dtype, shape[-1:]), g.input(dtype, shape[-1:])), x


@graph("rows-dynamic-length", F16, ["n", "m"], 1)
@graph("rows-across-short", F32, [8, 4096], 0)
@graph("rows-across", F16, ["n", 300, 64], 1)
@graph("rows-across-dynamic", F32, ["n", 64], 0)
def _(g: Graph, dtype: Any, shape: Shape, axis: int) -> Any:
    return g.Softmax(g.input(dtype, shape), axis=axis)


@graph("rows-split", F32, [2, 200_000], [1])
@graph("rows-split-dynamic", I32, ["n", "m"], None)
def _(g: Graph, dtype: Any, shape: Shape, axes: list[int] | None) -> Any:
    return g.ReduceSum(g.input(dtype, shape), axes)


@graph("rows-argmax")
def _(g: Graph) -> Any:
    return g.ArgMax(g.input(F16, [1, 32_000]), axis=1)


@graph("rows-pool")
def _(g: Graph) -> Any:
    return g.MaxPool(g.input(F16, [2, 64, 56, 56]), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)


@graph("scan")
def _(g: Graph) -> Any:
    return g.Neg(g.CumSum(g.Abs(g.input(F32, ["n", "m"])), 1))


@graph("sort")
def _(g: Graph) -> Any:
    return g.TopK(g.input(F16, [4, "n"]), [5], outputs=2)


@graph("scatter", F32, "none")
@graph("scatter-atomic", F16, "max")
def _(g: Graph, dtype: Any, reduction: str) -> Any:
    updates = g.input(dtype, ["m", 32])
    return g.ScatterND(g.input(dtype, ["n", 32]), g.input(I64, ["m", 1]), updates, reduction=reduction)


@graph("control-flow")
def _(g: Graph) -> Any:
    body = g.subgraph()
    _, going, old = body.input(I64, []), body.input(BOOL, []), body.input(F32, [16])
    body.output(body.Identity(going), body.Tanh(old), body.Neg(old))
    return g.Loop(g.input(I64, []), True, g.input(F32, [16]), body=body, outputs=2)


# The first five reach AMD's tiles, and with the next four those that are alone on one of Hopper's processors.
@graph("linear-f16-64x64", F16, 64, 64)
@graph("linear-f16-320x320", F16, 320, 320)
@graph("linear-f16-512x512", F16, 512, 512)
@graph("linear-f16-1024x512", F16, 1024, 512)
@graph("linear-f16-1024x1024", F16, 1024, 1024)
@graph("linear-f16-512x768", F16, 512, 768)
@graph("linear-f16-1408x1408", F16, 1408, 1408)
@graph("linear-f16-1536x2048", F16, 1536, 2048)
@graph("linear-f16-dynamic", F16, "n", 768)
@graph("linear-bf16", BF16, 40, 48)
@graph("linear-f32-4096x1024", F32, 4096, 1024)
@graph("linear-f32-dynamic", F32, "n", 384)
@graph("linear-f64", F64, 40, 48)
@graph("linear-i32", I32, 40, 48)
def _(g: Graph, dtype: Any, rows: int | str, columns: int) -> Any:
    y = g.MatMul(g.input(dtype, [rows, 512]), g.weight(dtype, [512, columns], (-2, 2)))
    return g.Add(y, g.input(dtype, [columns]))


@graph("linear-f16-gate")
def _(g: Graph) -> Any:
    return g.MatMul(g.input(F16, ["n", 2560]), g.weight(F16, [2560, 32]))


@graph("batched-f16-128x128", 128, 128, 64)
@graph("batched-f16-64x128", 64, 128, 64)
@graph("batched-f16-128x64", 128, 64, 64)
@graph("batched-f16-ragged", 21, 27, 35)
def _(g: Graph, rows: int, columns: int, depth: int) -> Any:
    return g.MatMul(g.input(F16, [200, rows, depth]), g.input(F16, [200, depth, columns]))


@graph("linear-long-epilogue")
def _(g: Graph) -> Any:
    y = g.MatMul(g.Relu(g.input(F16, [64, 128])), g.weight(F16, [128, 64]))
    for _ in range(6):
        y = g.Gelu(g.Add(y, g.input(F16, [64])), approximate="tanh")
    return y


@graph("linear-gated-pair")
def _(g: Graph) -> Any:
    x = g.input(F16, [64, 128])
    gate, up = (g.MatMul(x, g.weight(F16, [128, 256])) for _ in range(2))
    return g.Mul(g.Sigmoid(gate), up)


@graph("split-k", 128)
@graph("split-k-dynamic", "n")
def _(g: Graph, rows: int | str) -> Any:
    y = g.MatMul(g.input(F16, [1, rows, 2048]), g.weight(F16, [2048, 128]))
    return g.LayerNormalization(g.Add(y, g.input(F16, [1, rows, 128])), g.input(F16, [128]))


@graph("conv-f16-stem", F16, [1, 3, 224, 224], [64, 3, 7, 7], strides=[2, 2], pads=[3] * 4)
@graph("conv-f16-depthwise", F16, [1, 96, 28, 28], [96, 1, 3, 3], group=96, pads=[1] * 4)
@graph("conv-f16-narrow", F16, [1, 64, 128, 128], [32, 64, 3, 3], pads=[1] * 4)
@graph("conv-f16-deep", F16, [1, 512, 7, 7], [64, 512, 3, 3], pads=[1] * 4)
@graph("conv-f32", F32, [1, 64, 28, 28], [64, 64, 3, 3], pads=[1] * 4)
@graph("conv-f32-grouped-dynamic", F32, [1, 16, "n"], [32, 4, 5], group=4, dilations=[2])
def _(g: Graph, dtype: Any, image: Shape, taps: list[int], **window: Any) -> Any:
    return g.Relu(g.Conv(g.input(dtype, image), g.weight(dtype, taps), g.weight(dtype, taps[:1]), **window))


@graph("conv-f16-block")
def _(g: Graph) -> Any:
    """Channels are last between the two."""
    x = g.input(F16, [8, 128, 28, 28])
    y = g.Relu(g.Conv(x, g.weight(F16, [64, 128, 1, 1])))
    return g.Add(g.Conv(y, g.weight(F16, [128, 64, 3, 3]), pads=[1] * 4), x)


@graph("conv-f16-transposed")
def _(g: Graph) -> Any:
    return g.ConvTranspose(g.input(F16, [1, 32, 16, 16]), g.weight(F16, [32, 16, 4, 4]), strides=[2, 2], pads=[1] * 4)


def quantized(g: Graph, x: str, dtype: Any, depth: int, columns: int, bits: int = 4, block: int = 32) -> Any:
    blocks = depth // block
    words, scales = g.weight(U8, [columns, blocks, block * bits // 8]), g.weight(dtype, [columns, blocks])
    zeros = [g.weight(U8, [columns, blocks * bits // 8])] if block != 32 else []
    return g.MatMulNBits(x, words, scales, *zeros, K=depth, N=columns, bits=bits, block_size=block, **MICROSOFT)


@graph("int4-decode", F16, 1, 4096, 4096)
@graph("int4-decode-deep", F16, 1, 20_480, 64)
@graph("int4-decode-f32-zero-points", F32, 1, 512, 200, block=16)
@graph("int4-prefill", F16, 512, 256, 4096)
@graph("int4-prefill-f32", F32, 40, 256, 64)
@graph("int8-few-rows", F16, 4, 1024, 512, bits=8, block=128)
def _(g: Graph, dtype: Any, rows: int, depth: int, columns: int, **packing: int) -> Any:
    return quantized(g, g.input(dtype, [rows, depth]), dtype, depth, columns, **packing)


@graph("int4-normalised-pair-dynamic")
def _(g: Graph) -> Any:
    x = g.RMSNormalization(g.input(F16, [1, "n", 1024]), g.weight(F16, [1024]))
    gate, up = (quantized(g, x, F16, 1024, 2048) for _ in range(2))
    return g.Mul(g.Mul(gate, g.Sigmoid(gate)), up)


@graph("experts-int4", 4)
@graph("experts-f16", None)
def _(g: Graph, bits: int | None) -> Any:
    tokens: int | str = "n" if bits else 64
    inputs = [g.input(F16, [tokens, 256]), g.input(F16, [tokens, 8])]
    for rows, depth in [(256, 128 * 2), (256, 128)]:
        packed = [g.weight(U8, [8, rows, depth // 2]), g.weight(F16, [8, rows, depth // 32])]
        inputs += [*(packed if bits else [g.weight(F16, [8, rows, depth])]), g.weight(F16, [8, rows])]
    form = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1, **MICROSOFT}
    return g.QMoE(*inputs, expert_weight_bits=bits, block_size=32, **form) if bits else g.MoE(*inputs, **form)


@graph("attention-64-masked", 64, masked=True)
@graph("attention-40-softcap", 40, softcap=30.0)
@graph("attention-256-causal", 256, is_causal=1)
def _(g: Graph, head: int, masked: bool = False, **form: Any) -> Any:
    q, k, v = (g.input(F16, [2, 4, 200, head]) for _ in range(3))
    return g.Attention(q, k, v, g.input(F16, [2, 1, 200, 200]) if masked else None, **form)


@graph("attention-prefill-and-decode", F16, "new", 128)
@graph("attention-decode-window", F16, 1, 64, local_window_size=128)
@graph("attention-decode-f32", F32, 1, 64)
def _(g: Graph, dtype: Any, new: int | str, head: int, **form: Any) -> Any:
    inputs = [g.input(dtype, [1, new, heads * head]) for heads in (32, 8, 8)]
    inputs += [g.input(dtype, [1, 8, "past", head]) for _ in range(2)] + [g.input(I32, [1]), g.input(I32, [])]
    inputs += [g.weight(dtype, [512, head // 2]) for _ in range(2)]
    return g.GroupQueryAttention(*inputs, num_heads=32, kv_num_heads=8, do_rotary=1, outputs=3, **form, **MICROSOFT)


@graph("linear-attention-delta", F16, "gated_delta", 128)
@graph("linear-attention-gated", F32, "gated", 10)
def _(g: Graph, dtype: Any, rule: str, depth: int) -> Any:
    inputs = [g.input(dtype, [1, "n", 4 * size]) for size in (depth, depth, 64)] + [g.input(dtype, [1, 4, depth, 64])]
    inputs += [g.input(dtype, [1, "n", 4]) for _ in rule.split("_")]
    return g.LinearAttention(*inputs, update_rule=rule, q_num_heads=4, kv_num_heads=4, outputs=2, **MICROSOFT)


@graph("gated-delta-net-ragged")
def _(g: Graph) -> Any:
    inputs = [g.input(F16, ["n", heads, 128]) for heads in (16, 16, 32)] + [g.input(I32, ["bounds"])]
    inputs += [g.input(F16, ["n", 32]) for _ in range(2)] + [g.input(F32, ["batch", 32, 128, 128])]
    return g.GatedDeltaNet(*inputs, qk_l2_norm=1, outputs=2, **MICROSOFT)


@graph("attention-paged")
def _(g: Graph) -> Any:
    caches = [g.input(F16, ["pages", "page_size", 2, 64]) for _ in range(2)]
    lengths = [g.input(I32, shape) for shape in (["bounds"], ["batch"], ["batch", "columns"])]
    packed = g.input(F16, ["n", 12 * 64])
    return g.PagedAttention(packed, None, None, *caches, *lengths, num_heads=8, kv_num_heads=2, outputs=3, **MICROSOFT)


@graph("four-bit-floats")
def _(g: Graph) -> Any:
    weights = [g.weight(U8, [256, 128]), g.weight(U8, [256, 16]), F32(0.01)]
    return g.MatMulBlockQuantizedFp4Weight(g.input(F16, ["n", 256]), *weights, **MICROSOFT)


@graph("conv-bytes", 64)
@graph("conv-bytes-narrow", 24)
def _(g: Graph, channels: int) -> Any:
    x, weights = g.input(U8, ["n", channels, 28, 28]), g.weight(I8, [channels, channels, 3, 3])
    return g.ConvInteger(x, weights, U8(9), pads=[1] * 4)


@graph("conv-of-a-concat-and-depthwise")
def _(g: Graph) -> Any:
    x = g.Conv(g.input(F16, [2, 64, 56, 56]), g.weight(F16, [64, 1, 7, 7]), group=64, pads=[3] * 4)
    return g.Conv(g.Concat(x, g.Relu(x), axis=1), g.weight(F16, [32, 128, 3, 3]), pads=[1] * 4)


@graph("quantized-relaxed")
def _(g: Graph) -> Any:
    parts = [g.weight(U8, [64, 4, 16]), g.weight(F32, [64 * 4])]
    return g.MatMulNBits(g.input(F32, [40, 128]), *parts, K=128, N=64, block_size=32, accuracy_level=4, **MICROSOFT)


@graph("lstm-whole-sequences", "LSTM", 4, 128)
@graph("lstm-steps", "LSTM", 4, 256)
@graph("gru-steps", "GRU", 3, 256)
def _(g: Graph, operator: str, gates: int, units: int) -> Any:
    weights = [g.weight(F32, [2, gates * units, depth]) for depth in (64, units)]
    return g.op(operator, g.input(F32, ["n", 2, 64]), *weights, hidden_size=units, direction="bidirectional")


@graph("suppression")
def _(g: Graph) -> Any:
    return g.NonMaxSuppression(g.input(F32, [1, 5000, 4]), g.input(F32, [1, 2, 5000]), [100], [0.5])


def seeded_decoders() -> dict[str, Callable[[Path], object]]:
    """Each published decoder at its real widths, with one layer of each kind, few experts and a short vocabulary."""

    def write(shape: decoders.Shape, path: Path) -> None:
        fewer = {"experts": min(shape.experts, 8), "vocabulary": 8192, "positions": 4096}
        decoders.write(dataclasses.replace(shape.cut(len(set(shape.pattern))), **fewer), path)  # type: ignore[arg-type]

    return {f"decoder-{name}": functools.partial(write, shape) for name, shape in decoders.SHAPES.items()}
