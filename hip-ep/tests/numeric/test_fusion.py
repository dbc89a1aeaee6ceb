"""What ends up in one kernel, counted on the simulator, and that it is still right."""

import numpy as np
import pytest

from harness import F16, F32, Graph, check

pytestmark = pytest.mark.simulator


def launches(g, sizes=None, **options):
    """The kernels of one run, by the word that starts their names."""
    return [launch["kernel"].split("_")[0] for launch in check(g, sizes or {}, **options).launches]


def layer_norm(g, x, size):
    centered = g.Sub(x, g.ReduceMean(x, [-1]))
    deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centered, 2.0), [-1]), 1e-5))
    return g.Add(g.Mul(g.Div(centered, deviation), g.weight(F32, [size])), g.weight(F32, [size]))


def test_a_spelled_out_layer_norm_is_one_kernel():
    g = Graph()
    g.output(layer_norm(g, g.Add(g.input(F32, ["n", 96]), g.input(F32, ["n", 96])), 96))
    assert launches(g, {"n": 7}, optimize=False) == ["rows"]


@pytest.mark.parametrize("axis", [0, 2])
def test_a_spelled_out_softmax_is_one_kernel(axis):
    g = Graph()
    x = g.input(F32, [12, "n", 20])
    powers = g.Exp(g.Sub(x, g.ReduceMax(x, [axis])))
    g.output(g.Div(powers, g.ReduceSum(powers, [axis])))
    assert launches(g, {"n": 7}) == ["rows"]


def test_sibling_reductions_share_a_kernel():
    g = Graph()
    x = g.input(F32, [9, 70])
    mean = g.ReduceMean(x, [1])
    g.output(g.Sub(g.ReduceMean(g.Mul(x, x), [1]), g.Mul(mean, mean)))
    assert launches(g) == ["rows"]


def test_an_epilogue_takes_maps_reshapes_and_transposes():
    g = Graph()
    x = g.Add(g.MatMul(g.input(F32, ["b", "n", 32]), g.weight(F32, [32, 48])), g.weight(F32, [48]))
    x = g.Mul(g.Mul(x, 0.5), g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0))
    g.output(g.Tanh(g.Transpose(g.Reshape(x, [0, 0, 6, 8]), perm=[0, 2, 1, 3])))
    assert launches(g, {"b": 2, "n": 9}, optimize=False) == ["gemm"]


def test_a_value_used_away_from_its_place_goes_through_memory():
    g = Graph()
    x = g.MatMul(g.input(F32, [40, 8]), g.input(F32, [8, 40]))
    g.output(g.Add(x, g.Transpose(x)))
    assert launches(g) == ["gemm", "pointwise"]


def test_residual_convolutions_need_no_kernel_between_them():
    g = Graph()

    def conv(x):
        return g.Conv(x, g.weight(F16, [16, 16, 3, 3], (-0.1, 0.1)), g.weight(F16, [16]), pads=[1] * 4)

    x = g.Relu(conv(g.input(F16, ["n", 16, 9, 9])))
    g.output(g.Relu(g.Add(conv(g.Relu(conv(x))), x)))
    assert launches(g, {"n": 2}) == ["pointwise", "mma", "mma", "mma"]


def test_arithmetic_on_weights_happens_at_load():
    g = Graph()
    weights = g.Exp(g.Transpose(g.weight(F32, [24, 40])))
    g.output(g.Mul(g.MatMul(g.input(F32, [5, 40]), weights), g.ReduceSum(weights, [0])))
    assert launches(g, optimize=False) == ["gemm"]


def test_a_long_chain_is_cut_into_kernels_of_bounded_length():
    g = Graph()
    x = g.input(F32, [50])
    for _ in range(150):
        x = g.Sub(g.Mul(x, 0.5), g.Cos(x))
    g.output(x)
    assert 1 < len(launches(g, optimize=False, tolerance=1e-4)) < 10


@pytest.mark.parametrize("masked", [False, True])
def test_spelled_out_attention_is_one_product_and_one_attention_kernel(masked):
    g = Graph()
    x = g.input(F16, ["b", "n", 64])

    def project(permutation):
        y = g.Add(g.MatMul(x, g.weight(F16, [64, 64], (-0.2, 0.2))), g.weight(F16, [64]))
        return g.Transpose(g.Reshape(y, [0, 0, 2, 32]), perm=permutation)

    scores = g.Div(g.MatMul(project([0, 2, 1, 3]), project([0, 2, 3, 1])), np.float16(32**0.5))
    if masked:
        scores = g.Add(scores, g.input(F16, ["b", 1, 1, "n"], (-8, 0)))
    y = g.MatMul(g.Softmax(scores), project([0, 2, 1, 3]))
    g.output(g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, 64]))
    assert launches(g, {"b": 2, "n": 77}, optimize=False) == ["mma", "attention"]


def test_kernels_that_differ_in_one_detail_keep_their_own_source():
    g = Graph()
    forms = [
        lambda a, b: g.Sub(g.Mul(a, 2.0), b),
        lambda a, b: g.Sub(g.Mul(a, 2.0), b),
        lambda a, b: g.Sub(g.Mul(a, 3.0), b),
        lambda a, b: g.Add(g.Mul(a, 2.0), b),
        lambda a, b: g.Sub(b, g.Mul(a, 2.0)),
        lambda a, _: g.Sub(g.Mul(a, 2.0), g.weight(F32, [6, 6])),
        lambda a, b: g.Sub(g.Mul(g.Transpose(a), 2.0), b),
        lambda a, b: g.Sub(g.Mul(g.Transpose(a), 2.0), g.Transpose(b)),
    ]
    g.output(*(form(g.input(F32, [6, 6]), g.input(F32, [6, 6])) for form in forms))
    names = [launch["kernel"] for launch in check(g, optimize=False).launches]
    assert (len(names), len(set(names))) == (8, 7)
