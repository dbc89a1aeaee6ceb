"""Products and convolutions of 8-bit integers, on matrix cores."""

import numpy as np
import pytest

from harness import F16, F32, I8, I32, I64, U8, Graph, check

pytestmark = pytest.mark.simulator


def whole(dtype):
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max) + 1


@pytest.mark.parametrize(("left", "right"), [(U8, U8), (U8, I8), (I8, U8), (I8, I8)])
def test_sums_are_exact_with_a_zero_point_for_each_row_and_column(left, right):
    g = Graph()
    shapes = [(left, [2, "m", "k"]), (right, [2, "k", 24]), (left, [2, "m", 1]), (right, [2, 1, 24])]
    g.output(g.MatMulInteger(*(g.input(dtype, shape, whole(dtype)) for dtype, shape in shapes)))
    reference = lambda a, b, za, zb: (a.astype(I32) - za) @ (b.astype(I32) - zb)  # noqa: E731
    assert check(g, {"m": 3, "k": 0}, {"m": 1, "k": 7}, {"m": 40, "k": 300}, reference=reference).count("wmma")


@pytest.mark.parametrize("zeros", [(0, 0), pytest.param((3, -100), marks=pytest.mark.full)])
def test_a_dynamic_depth_uses_matrix_cores_and_never_wraps(zeros):
    g = Graph()
    a, b = g.input(U8, [2, "m", "k"], name="a"), g.input(I8, [2, "k", 8], name="b")
    g.output(g.MatMul(g.DequantizeLinear(a, 0.5, U8(zeros[0])), g.DequantizeLinear(b, 0.25, I8(zeros[1]))))

    def case(m, k):
        return {"a": g.rng.integers(240, 256, (2, m, k)), "b": g.rng.integers(112, 128, (2, k, 8))}

    def reference(a, b):
        return ((a.astype(I64) - zeros[0]) @ (b.astype(I64) - zeros[1]) / 8).astype(F32)

    deep, shallow = (check(g, case(2, 0), case(3, k), reference=reference) for k in (80_000, 300))
    assert shallow.count("wmma") and len(shallow.launches) == len(deep.launches) - 1


def test_integer_sums_wrap_and_those_of_floats_do_not():
    g, depth = Graph(), 48_000
    a, b = g.input(U8, [1, depth], name="a"), g.input(U8, [depth, 1], name="b")
    g.output(g.MatMulInteger(a, b), g.MatMul(g.DequantizeLinear(a, 1.0), g.DequantizeLinear(b, 1.0)))
    # Sums of multiples of 256 are exact in float32.
    case = {"a": g.rng.choice([224, 240], (1, depth)), "b": g.rng.choice([224, 240], (depth, 1))}
    check(g, case, reference=lambda a, b: [(a.astype(I64) @ b).astype(dtype) for dtype in (I32, F32)])


def correlation(x, weights, groups, stride):
    """Of integers that are padded with one zero on each side."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0)] * 2 + [(1, 1)] * 2), (3, 3), (2, 3))
    pairs = zip(np.split(windows[:, :, ::stride, ::stride], groups, 1), np.split(weights, groups), strict=True)
    return np.concatenate([np.einsum("nchwij,fcij->nfhw", *pair) for pair in pairs], 1)


@pytest.mark.parametrize(("channels", "groups", "stride"), [(3, 1, 2), (24, 1, 1), (32, 1, 1), (32, 2, 2), (10, 2, 1)])
def test_padding_is_the_zero_point(channels, groups, stride):
    g = Graph()
    weights, zeros = g.rng.integers(-128, 128, (20, channels // groups, 3, 3), I8), g.rng.integers(-9, 9, 20, I8)
    x, zero = g.input(U8, ["n", channels, "h", 7], whole(U8)), g.input(U8, [], (1, 256))
    g.output(g.ConvInteger(x, weights, zero, zeros, pads=[1] * 4, group=groups, strides=[stride] * 2))
    centered = weights.astype(I32) - zeros[:, None, None, None]
    reference = lambda x, zero: correlation(x.astype(I32) - zero, centered, groups, stride)  # noqa: E731
    assert check(g, {"n": 1, "h": 1}, {"n": 2, "h": 9}, reference=reference).count("wmma")


def dequantized(g, shape, axis):
    """Scales that are powers of two keep the reference's float sums exact, and so its roundings the same."""
    scales = F32(2.0) ** g.rng.integers(-9, -6, shape[axis]).astype(F32)
    return g.DequantizeLinear(g.weight(I8, shape), scales, np.zeros(shape[axis], I8), axis=axis)


@pytest.mark.parametrize("dtype", [U8, I8])
def test_a_network_keeps_its_activations_and_weights_in_bytes(dtype):
    g = Graph()

    def stored(x, zero):
        parameters = F32(0.125), dtype(whole(dtype)[0] + zero)
        return g.DequantizeLinear(g.QuantizeLinear(x, *parameters), *parameters)

    def convolved(x, channels, **settings):
        return g.Conv(x, dequantized(g, [32, channels, 3, 3], 0), pads=[1] * 4, **settings)

    x = stored(g.Relu(convolved(stored(g.input(F32, ["n", 3, 16, 16]), 120), 3)), 0)
    x = stored(g.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4), 0)
    y = stored(convolved(stored(convolved(x, 1, group=32), 100), 32), 131)
    result = check(g.output(g.QuantizeLinear(g.Add(x, y), F32(0.25), dtype(9))), {"n": 2})
    assert [launch["kernel"].split("_")[0] for launch in result.launches].count("mma") == 2
    assert max(launch["bytes"]["global_written"] for launch in result.launches) == 2 * 32 * 16 * 16


@pytest.mark.parametrize("dtype", [F32, F16])
def test_scales_along_the_sum_are_not_taken_out_of_it(dtype):
    for axis in (0, 1):
        g = Graph()
        x = g.DequantizeLinear(g.input(I8, ["n", 64]), dtype(0.01), I8(5))
        steps, scales = g.weight(I8, [64, 64]), g.weight(dtype, [64], (0.01, 0.1))
        result = check(g.output(g.MatMul(x, g.DequantizeLinear(steps, scales, axis=axis))), {"n": 20})
        assert any(launch["kernel"].startswith("mma_i8") for launch in result.launches) == (axis == 1)


def test_dynamic_quantization_reaches_matrix_cores():
    g = Graph()
    steps, scale, zero = g.DynamicQuantizeLinear(g.input(F32, ["n", 5, 96]), outputs=3)
    weights = g.rng.integers(-128, 128, (96, 80), I8)
    g.output(g.Mul(g.Cast(g.MatMulInteger(steps, weights, zero, I8(0)), to=F32), g.Mul(scale, 0.01)))

    def reference(x):
        """Without VNNI, the CPU provider saturates these sums."""
        scale = (x.max() - x.min()) / F32(255)
        zero = np.rint(-x.min() / scale)
        return (np.clip(np.rint(x / scale) + zero, 0, 255) - zero) @ weights.astype(F32) * (scale * F32(0.01))

    assert check(g, {"n": 7}, reference=reference).count("wmma")
