"""Products with, and lookups in, weights that are quantised in blocks. The reference expands them in NumPy."""

import ml_dtypes
import numpy as np
import pytest

from harness import F16, F32, I32, I64, U8, Graph, check, provider_session
from harness.quantize import packed_for_cuda, quantized


def product(dtype, depth, columns, bits, block, zero_points):
    weights, scales, zeros, matrix = quantized(dtype, columns, depth, bits, block, zero_points)
    g = Graph()
    bias = np.random.default_rng(1).standard_normal(columns).astype(dtype)
    inputs = [
        g.input(dtype, [1, "rows", depth]),
        weights.reshape(columns, -1, block * bits // 8),
        scales,
        zeros,
        None,
        bias,
    ]
    g.output(g.MatMulNBits(*inputs, K=depth, N=columns, bits=bits, block_size=block, domain="com.microsoft"))
    return g, lambda a: (a @ matrix.T + bias).astype(dtype)


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(
    ("depth", "columns", "bits", "block", "zero_points"),
    [
        (576, 200, 4, 32, None),
        (4096, 24, 4, 128, "packed"),
        (200, 33, 4, 16, "float"),
        (300, 40, 8, 64, "packed"),
        (48, 16, 2, 16, "packed"),
        (1024, 48, 2, 256, None),
    ],
)
def test_matmul(dtype, depth, columns, bits, block, zero_points):
    g, reference = product(dtype, depth, columns, bits, block, zero_points)
    check(g, *({"rows": rows} for rows in (1, 2, 7, 15, 130)), reference=reference)


def test_a_long_prompt_takes_the_large_tiles():
    g, reference = product(F16, 128, 1536, 4, 32, "packed")
    check(g, {"rows": 100}, {"rows": 1000}, reference=reference)


@pytest.mark.simulator
def test_one_row_streams_and_many_use_matrix_cores():
    g, reference = product(F16, 512, 64, 4, 32, None)
    assert check(g, {"rows": 1}, reference=reference).count("wmma") == 0
    assert check(g, {"rows": 40}, reference=reference).count("wmma") > 0


@pytest.mark.simulator
def test_a_few_rows_stream_into_matrix_cores():
    g, reference = product(F16, 1120, 72, 4, 32, "packed")
    (launch,) = check(g, {"rows": 16}, reference=reference).launches
    assert launch["kernel"].startswith("skinny_")


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(
    ("bits", "zero_points", "index_type"), [(4, None, I64), (4, "packed", I32), (8, "packed", I64), (2, None, I64)]
)
def test_lookup(dtype, bits, zero_points, index_type):
    weights, scales, zeros, matrix = quantized(dtype, 50, 96, bits, 32, zero_points)
    g = Graph()
    indices = g.input(index_type, [2, "n"], (-50, 55))
    g.output(g.GatherBlockQuantized(weights, indices, scales, zeros, bits=bits, block_size=32, domain="com.microsoft"))
    check(g, {"n": 30}, reference=lambda at: np.where((at < 50)[..., None], matrix[at % 50], 0).astype(dtype))


@pytest.mark.parametrize("storage", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(
    ("gathered", "blocked", "zero_points"), [(0, 1, True), (0, 1, False), (1, 0, True), (1, 1, True)]
)
def test_lookup_in_four_bit_types(storage, gathered, blocked, zero_points):
    g, blocks = Graph(), [3, 41] if blocked == 0 else [37, 3]
    data, zeros = (g.rng.integers(-8, 8, shape).astype(storage) for shape in ([37, 41], blocks))
    inputs = [data, g.input(I64, [2, "n"], (-37, 37)), g.weight(F16, blocks), zeros if zero_points else None]
    axes = {"gather_axis": gathered, "quantize_axis": blocked}
    g.output(g.GatherBlockQuantized(*inputs, block_size=16, **axes, domain="com.microsoft"))
    check(g, {"n": 9})


@pytest.mark.parametrize(("bits", "packing"), [(4, 1), (8, 1), (4, 2), (8, 2)])
def test_weights_packed_for_cuda(bits, packing):
    weights, scales, _, matrix = quantized(F16, 64, 192, bits, 64, None)
    weights = packed_for_cuda(weights, bits, tiled=packing == 1).reshape(64, 3, -1)
    g, sizes = Graph(), {"K": 192, "N": 64, "bits": bits, "block_size": 64}
    x = g.input(F16, [2, 192])
    g.output(g.MatMulNBits(x, weights, scales, weight_prepacked=packing, domain="com.microsoft", **sizes))
    check(g, reference=lambda a: (a @ matrix.T).astype(F16))


def test_packed_weights_are_never_left_to_the_cpu_provider():
    g, sizes = Graph(), {"K": 64, "N": 64, "bits": 4, "block_size": 32, "domain": "com.microsoft"}
    x, then, otherwise = g.input(F32, [2, 64]), g.subgraph(), g.subgraph()
    then.output(
        then.MatMulNBits(x, then.weight(U8, [64, 2, 16]), then.weight(F32, [64, 2]), weight_prepacked=1, **sizes)
    )
    otherwise.output(otherwise.Binarizer(x, domain="ai.onnx.ml"))
    g.output(g.If(g.input(bool, []), then_branch=then, else_branch=otherwise))
    with pytest.raises(Exception, match="matmulnbits_weights_prepacked=0"):
        provider_session(g, fallback=True)
