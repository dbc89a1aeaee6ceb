"""The models that are compared with the CPU provider: one or more for each family of kernels."""

from collections.abc import Callable
from dataclasses import dataclass

from .model import BF16, BOOL, F16, F32, I8, I32, I64, MICROSOFT, U8, Model, Sizes

Grow = Callable[[Model], str | list[str]]

# Relative L2 distances from a reference in fp32.
SINGLE, HALF, BRAIN = 1e-4, 5e-3, 2e-2


@dataclass(frozen=True)
class Check:
    """`grow` adds the nodes and gives the outputs. Each of `cases` is a run's sizes."""

    grow: Grow
    tolerance: float
    cases: tuple[Sizes, ...]


CHECKS: dict[str, Check] = {}


def check(name: str, tolerance: float, *cases: Sizes) -> Callable[[Grow], Grow]:
    def register(grow: Grow) -> Grow:
        CHECKS[name] = Check(grow, tolerance, cases or ({},))
        return grow

    return register


def quantized(g: Model, x: str, depth: int, columns: int, bits: int = 4, block: int = 32) -> str:
    blocks = depth // block
    words = g.weight(U8, [columns, blocks, block * bits // 8], (0, 256))
    scales = g.weight(F16, [columns, blocks], (0.1 / 2**bits, 0.4 / 2**bits))
    return g.op(f"{MICROSOFT}::MatMulNBits", x, words, scales, K=depth, N=columns, bits=bits, block_size=block)


def chain(g: Model, launches: int) -> str:
    """Tiny kernels, each of which needs the result of the one before."""
    x, w = g.input(F32, [4, 8]), g.weight(F32, [8, 8], (-0.01, 0.01))
    for _ in range(launches):
        x = g.op("Add", g.op("MatMul", x, w), x)
    return x


@check("pointwise", SINGLE, {"n": 33}, {"n": 34})
def _(g: Model) -> list[str]:
    x = g.op("Add", g.input(F32, ["n", 72], (-4, 4)), g.input(F32, [72]))
    wave = g.op("Div", g.op("Sin", x), g.op("Sqrt", g.op("Exp", x)))
    return [g.op("Gelu", x), g.op("Tanh", x), wave]


@check("gather", HALF, {"n": 21}, {"n": 22})
def _(g: Model) -> str:
    rows = g.op("Gather", g.weight(F16, [100, 40]), g.input(I64, [3, "n"], (-100, 100)))
    turned = g.op("Pad", g.op("Transpose", rows, perm=[0, 2, 1]), g.ints([0, 1, 0, 0, 2, 3]), mode="reflect")
    return g.op("Concat", turned, g.op("Sigmoid", turned), axis=1)


@check("normalization", HALF, {"n": 2}, {"n": 300})
def _(g: Model) -> str:
    x = g.op("Add", g.input(F16, ["n", 384]), g.input(F16, ["n", 384]))
    return g.op("LayerNormalization", x, g.weight(F16, [384], (0.5, 2)), g.weight(F16, [384]))


@check("softmax", SINGLE, {"n": 70, "m": 37}, {"n": 3, "m": 2100})
def _(g: Model) -> list[str]:
    x = g.input(F32, ["n", "m"], (-5, 5))
    return [g.op("Softmax", x, axis=axis) for axis in (0, 1)]


@check("long-reduction", SINGLE)
def _(g: Model) -> list[str]:
    x = g.input(F32, [2, 70_000], (0, 1))
    return [g.op("ReduceSum", x, g.ints([1])), g.op("ArgMax", x, axis=1)]


@check("scan", SINGLE, {"m": 700}, {"m": 701})
def _(g: Model) -> str:
    return g.op("CumSum", g.input(F32, [5, "m"]), g.ints(1))


@check("sort", SINGLE, {"m": 600})
def _(g: Model) -> list[str]:
    return g.node("TopK", [g.input(F32, [3, "m"]), g.ints([20])], 2)


@check("suppression", SINGLE)
def _(g: Model) -> str:
    boxes, scores = g.input(F32, [1, 2500, 4], (0, 1)), g.input(F32, [1, 1, 2500], (0, 1))
    return g.op("NonMaxSuppression", boxes, scores, g.ints([12]), g.weight(F32, [1], (0.3, 0.4)))


@check("scatter", SINGLE)
def _(g: Model) -> str:
    places, updates = g.input(I64, [200, 1], (0, 9)), g.input(F32, [200, 32])
    return g.op("ScatterND", g.input(F32, [9, 32]), places, updates, reduction="add")


@check("gemm-f32", SINGLE, {"n": 5}, {"n": 130})
def _(g: Model) -> str:
    return g.op("Relu", g.op("Gemm", g.input(F32, ["n", 100]), g.weight(F32, [100, 72]), g.weight(F32, [72])))


@check("gemm-int8", SINGLE)
def _(g: Model) -> str:
    return g.op("MatMulInteger", g.input(I8, [40, 96], (-128, 128)), g.weight(I8, [96, 48], (-128, 128)))


@check("wmma-f16", HALF, {"n": 7}, {"n": 270})
def _(g: Model) -> str:
    product = g.op("MatMul", g.input(F16, ["n", 160]), g.weight(F16, [160, 136]))
    return g.op("Gelu", g.op("Add", product, g.weight(F16, [136])))


@check("wmma-bf16", BRAIN)
def _(g: Model) -> str:
    a, b = (g.cast(g.input(F32, shape), BF16) for shape in ([3, 40, 72], [3, 72, 56]))
    return g.cast(g.op("MatMul", a, b), F32)


@check("split-k", HALF)
def _(g: Model) -> str:
    product = g.op("MatMul", g.input(F16, [1, 32, 2048]), g.weight(F16, [2048, 128]))
    return g.op("LayerNormalization", product, g.weight(F16, [128], (0.5, 2)))


@check("gate", HALF)
def _(g: Model) -> str:
    return g.op("MatMul", g.input(F16, [2, 1064]), g.weight(F16, [1064, 24]))


@check("convolution", HALF)
def _(g: Model) -> str:
    x = g.op("Conv", g.input(F16, [2, 3, 30, 30]), g.weight(F16, [32, 3, 5, 5]), strides=[2, 2], pads=[2] * 4)
    x = g.op("Conv", g.op("Relu", x), g.weight(F16, [32, 1, 3, 3]), group=32, pads=[1] * 4)
    x = g.op("Conv", x, g.weight(F16, [48, 32, 3, 3]), g.weight(F16, [48]))
    return g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2])


@check("convolution-patch", HALF)
def _(g: Model) -> str:
    return g.op("Conv", g.input(F16, [3, 32, 62, 61]), g.weight(F16, [16, 32, 3, 3]), pads=[1] * 4)


@check("int4-decode", HALF)
def _(g: Model) -> str:
    x = g.op("RMSNormalization", g.input(F16, [1, 1, 1024]), g.weight(F16, [1024], (0.5, 2)))
    return g.op("Mul", g.op("Sigmoid", quantized(g, x, 1024, 192)), quantized(g, x, 1024, 192))


@check("int4-prefill", HALF)
def _(g: Model) -> str:
    return quantized(g, g.input(F16, [70, 256]), 256, 136)


@check("int8-few-rows", HALF)
def _(g: Model) -> str:
    return quantized(g, g.input(F16, [4, 512]), 512, 96, bits=8, block=128)


@check("experts", HALF, {"n": 1}, {"n": 40})
def _(g: Model) -> str:
    inputs = [g.input(F16, ["n", 128]), g.input(F16, ["n", 4], (-8, 8))]
    for rows, depth in [(128, 128), (128, 64)]:
        words, scales = (
            g.weight(U8, [4, rows, depth // 2], (0, 256)),
            g.weight(F16, [4, rows, depth // 32], (0.01, 0.03)),
        )
        inputs += [words, scales, g.weight(F16, [4, rows])]
    routing = {"k": 2, "normalize_routing_weights": 1, "activation_type": "swiglu", "swiglu_fusion": 1}
    return g.op(f"{MICROSOFT}::QMoE", *inputs, expert_weight_bits=4, block_size=32, swiglu_limit=7.0, **routing)


@check("attention", HALF, {"n": 150})
def _(g: Model) -> str:
    return g.op("Attention", *(g.input(F16, [1, 2, "n", 64], (-2, 2)) for _ in range(3)), is_causal=1)


@check("attention-f32", SINGLE, {"n": 90})
def _(g: Model) -> str:
    return g.op("Attention", *(g.input(F32, [1, 2, "n", 64], (-2, 2)) for _ in range(3)), is_causal=1)


@check("attention-cache", HALF, {"new": 40, "past": 0}, {"new": 1, "past": 300}, {"new": 1, "past": 301})
def _(g: Model) -> list[str]:
    inputs = [g.input(F16, [1, "new", heads * 128], (-2, 2)) for heads in (8, 2, 2)]
    inputs += [g.input(F16, [1, 2, "past", 128], (-2, 2)) for _ in range(2)]
    inputs.append(g.input(I32, [1], lambda sizes: sizes["past"] + sizes["new"] - 1))
    inputs.append(g.input(I32, [], lambda sizes: sizes["past"] + sizes["new"]))
    inputs += [g.weight(F16, [512, 64], (-0.7, 0.7)) for _ in range(2)]
    return g.node(f"{MICROSOFT}::GroupQueryAttention", inputs, 3, num_heads=8, kv_num_heads=2, do_rotary=1)


@check("linear-attention", HALF, {"n": 9}, {"n": 21})
def _(g: Model) -> list[str]:
    inputs = [g.input(F16, [1, "n", 2 * 64], (-0.2, 0.2)) for _ in range(3)] + [g.input(F16, [1, 2, 64, 64])]
    inputs += [g.input(F16, [1, "n", 2], (-0.5, 0)), g.input(F16, [1, "n", 2], (0, 1))]
    return g.node(f"{MICROSOFT}::LinearAttention", inputs, 2, update_rule="gated_delta", q_num_heads=2, kv_num_heads=2)


@check("rnn", SINGLE, {"n": 5}, {"n": 6})
def _(g: Model) -> list[str]:
    """The narrow layer takes one launch, and the wide one a launch for each step."""
    x = g.input(F32, ["n", 1, 16])
    weights = {size: [g.weight(F32, [1, 4 * size, depth], (-0.1, 0.1)) for depth in (16, size)] for size in (32, 256)}
    return [g.op("LSTM", x, *both, hidden_size=size) for size, both in weights.items()]


@check("loop", SINGLE)
def _(g: Model) -> list[str]:
    body = Model(g.wide, g)
    _, going, old = body.input(I64, []), body.input(BOOL, []), body.input(F32, [4, 16])
    new = body.op("Tanh", body.op("MatMul", old, g.weight(F32, [16, 16], (-0.5, 0.5))))
    body.output(body.op("Identity", going), new, body.op("Neg", old))
    return g.node("Loop", [g.input(I64, [], (5, 9)), "", g.input(F32, [4, 16])], 2, body=body)


@check("size-from-data", SINGLE)
def _(g: Model) -> str:
    return g.op("NonZero", g.op("Relu", g.input(F32, [7, 90])))


@check("large-copies", SINGLE)
def _(g: Model) -> str:
    return g.op("Neg", g.input(F32, [700_001]))


# The reports of stale data in AMD's graphs are of some two hundred nodes.
@check("many-launches", SINGLE, {}, {})
def _(g: Model) -> str:
    return chain(g, 250)
