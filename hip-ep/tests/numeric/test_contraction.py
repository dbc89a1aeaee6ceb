"""Matrix products and convolutions, at sizes that reach every tile and every ragged edge."""

import numpy as np
import pytest

from harness import F16, F32, F64, I32, I64, Graph, check


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 1, 1), (3, 250, 7), (70, 136, 200), (330, 40, 330), (1700, 72, 60), (700, 96, 650), (2100, 24, 900)],
)
def test_tiles(dtype, m, k, n):
    g = Graph()
    g.output(g.MatMul(g.input(dtype, [m, k]), g.input(dtype, [k, n])))
    check(g)


# On Hopper each of these has a tile of its own, and the deep ones go round its stages.
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        (40, 1100, 50),
        (120, 1640, 760),
        (120, 1100, 1500),
        (121, 1000, 2950),
        *(
            pytest.param(*sizes, marks=pytest.mark.gpu)
            for sizes in [(4000, 600, 120), (8000, 584, 72), (6200, 520, 250), (4090, 392, 760), (4090, 8, 760)]
        ),
    ],
)
def test_tiles_with_an_epilogue_that_loads(m, k, n):
    g = Graph()
    y = g.MatMul(g.input(F16, [m, k]), g.weight(F16, [k, n]))
    g.output(g.Add(g.Add(y, g.weight(F16, [n])), g.input(F16, [m, n])))
    check(g)


def test_an_epilogue_looks_up_nothing_past_the_last_column():
    g = Graph()
    # Only in its own column does an offset bring a sum back into the table.
    offsets = np.arange(24, dtype=I32) * 1000
    sums = g.MatMul(g.input(I32, [70, 1], (1, 2)), offsets[None])
    g.output(g.Gather(g.weight(F32, [5]), g.Add(g.Sub(sums, offsets), g.input(I32, [70, 24], (0, 5)))))
    check(g, optimize=False)


@pytest.mark.parametrize("dtype", [F16, F32])
def test_one_session_serves_every_size(dtype):
    g = Graph()
    y = g.MatMul(g.input(dtype, ["batch", "rows", 64]), g.weight(dtype, [64, 264]))
    g.output(g.Relu(g.Add(y, g.weight(dtype, [264]))))
    check(g, *({"batch": batch, "rows": rows} for batch, rows in [(1, 1), (2, 19), (5, 300), (9, 500), (0, 4)]))


@pytest.mark.parametrize("dtype", [F16, F32])
def test_every_size_dynamic(dtype):
    g = Graph()
    g.output(g.MatMul(g.input(dtype, ["a", "m", "k"]), g.input(dtype, ["b", "k", "n"])))
    sizes = [(2, 2, 17, 33, 5), (1, 3, 4, 130, 66), (3, 1, 9, 0, 2)]
    check(g, *(dict(zip("abmkn", case, strict=True)) for case in sizes))


@pytest.mark.parametrize("dtype", [F64, I32, I64])
def test_other_types(dtype):
    g = Graph()
    g.output(g.MatMul(g.input(dtype, [2, 37, 45]), g.input(dtype, [45, 21])))
    check(g)


@pytest.mark.parametrize(
    ("a", "b"),
    [([8], [8]), ([8], [3, 8, 5]), ([2, 3, 8], [8]), ([2, 1, 4, 8], [3, 8, 5]), ([2, 3, 4, 8], [2, 1, 8, 5])],
)
def test_vectors_and_broadcast_batches(a, b):
    g = Graph()
    g.output(g.MatMul(g.input(F32, a), g.input(F32, b)))
    check(g)


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_gemm(dtype, trans_a, trans_b):
    g = Graph()
    a, b = g.input(dtype, [40, 19] if trans_a else [19, 40]), g.weight(dtype, [24, 40] if trans_b else [40, 24])
    g.output(g.Gemm(a, b, g.input(dtype, [19, 1]), transA=trans_a, transB=trans_b, alpha=0.5, beta=-2.0))
    check(g)


def test_float32_is_not_rounded_on_the_way():
    g = Graph()
    g.output(g.MatMul(g.input(F32, [64, 256]), g.input(F32, [256, 64])))
    check(g, reference=lambda a, b: (a.astype(F64) @ b).astype(F32), tolerance=1e-6)


def test_half_products_accumulate_past_the_largest_half():
    g = Graph()
    g.output(g.Mul(g.MatMul(g.input(F16, [16, 512], (20, 30)), g.input(F16, [512, 16], (20, 30))), np.float16(2**-10)))
    check(g, reference=lambda a, b: (a.astype(F64) @ b / 1024).astype(F16))


CONVOLUTIONS = [
    ([2, 3, 23, 19], [16, 3, 7, 7], {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
    ([1, 32, 14, 14], [40, 32, 3, 3], {"pads": [1, 1, 1, 1]}),
    ([3, 64, 9, 9], [24, 64, 1, 1], {"strides": [2, 2]}),
    ([1, 8, 12, 15], [5, 8, 3, 2], {"dilations": [2, 3], "pads": [0, 2, 1, 0]}),
    ([2, 12, 8, 8], [18, 4, 3, 3], {"group": 3, "auto_pad": "SAME_LOWER", "strides": [2, 1]}),
    ([2, 16, 10, 11], [16, 1, 3, 3], {"group": 16, "pads": [1, 1, 1, 1]}),
    ([1, 6, 10, 11], [12, 1, 5, 5], {"group": 6, "auto_pad": "SAME_UPPER", "strides": [2, 2]}),
    ([2, 5, 33], [7, 5, 4], {"auto_pad": "VALID", "strides": [3]}),
    ([1, 4, 5, 6, 7], [8, 4, 2, 3, 3], {"pads": [1, 0, 1, 0, 1, 1]}),
]


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(("x", "w", "attributes"), CONVOLUTIONS)
def test_convolutions(dtype, x, w, attributes):
    g = Graph()
    g.output(g.Conv(g.input(dtype, x), g.weight(dtype, w), g.weight(dtype, w[:1]), **attributes))
    check(g)


@pytest.mark.parametrize("dtype", [F16, F32])
def test_convolutions_on_images_of_any_size(dtype):
    g = Graph()
    x = g.Relu(g.Conv(g.input(dtype, ["n", 3, "h", "w"]), g.weight(dtype, [16, 3, 3, 3]), strides=[2, 2], pads=[1] * 4))
    g.output(g.Add(x, g.Conv(x, g.input(dtype, [16, 16, 3, 3]), pads=[1] * 4)))
    check(g, {"n": 2, "h": 17, "w": 30}, {"n": 1, "h": 1, "w": 2})


@pytest.mark.simulator
@pytest.mark.parametrize(("dtype", "matrix_cores"), [(F16, True), (F32, False)])
def test_only_halves_use_matrix_cores(dtype, matrix_cores):
    g = Graph()
    g.output(g.Conv(g.input(dtype, [1, 16, 8, 8]), g.weight(dtype, [16, 16, 3, 3])))
    assert (check(g).count("wmma") > 0) == matrix_cores
