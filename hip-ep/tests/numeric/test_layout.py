"""Padding, tiling, regrouping and indexing, on dynamic sizes."""

import numpy as np
import pytest

from harness import F16, F32, I32, I64, Graph, check


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pads_given_as_weights_and_as_data(mode):
    g = Graph()
    x = g.input(F32, [2, "h", "w"])
    g.output(
        g.Pad(x, [0, 2, 1, 0, 0, 3], 1.5, mode=mode), g.Pad(x, g.input(I64, [4], name="pads"), None, [-1, 1], mode=mode)
    )
    check(g, {"h": 5, "w": 6, "pads": [1, 2, 3, 0]}, {"h": 9, "w": 7, "pads": [-2, 3, 2, -1]})


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_pads_longer_than_the_axis_keep_repeating(mode):
    g = Graph()
    g.output(g.Pad(g.input(I32, ["n"]), [7, 9], mode=mode))
    check(g, {"n": 3}, {"n": 1}, reference=lambda x: np.pad(x, (7, 9), mode))


def test_regrouping():
    g = Graph()
    x = g.input(F16, ["n", 12, "h", 4])
    g.output(*(g.DepthToSpace(x, blocksize=2, mode=mode) for mode in ["DCR", "CRD"]), g.SpaceToDepth(x, blocksize=2))
    g.output(g.Tile(x, [2, 1, 3, 1]), g.Trilu(x, 1, upper=0), g.CenterCropPad(x, [5, 7], axes=[1, -1]))
    check(g, {"n": 2, "h": 6}, {"n": 1, "h": 2})


def test_columns_fold_into_an_image():
    g = Graph()
    columns = g.input(F32, ["n", 3 * 6, 4 * 7])
    g.output(g.Col2Im(columns, [7, 9], [2, 3], strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 2]))
    check(g, {"n": 2})


def test_indexing():
    g = Graph()
    x = g.input(F32, ["n", 5, 6, 3])
    g.output(g.GatherND(x, g.input(I64, ["n", 4, 2], (-5, 5)), batch_dims=1))
    g.output(g.ReverseSequence(x, g.input(I64, ["n"], (1, 6)), batch_axis=0, time_axis=1))
    g.output(g.OneHot(g.input(I64, ["n", 3], (-9, 9)), 7, [0.5, 2.0], axis=1))
    check(g, {"n": 3}, {"n": 1})


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_a_cache_is_written_at_each_rows_own_position(mode):
    g = Graph(opset=24)
    starts = g.input(I64, [3], (0, 6 if mode == "linear" else 30))
    g.output(g.TensorScatter(g.input(F32, [3, 2, 9, 4]), g.input(F32, [3, 2, "n", 4]), starts, mode=mode))
    check(g, {"n": 4}, {"n": 1})


def test_an_axis_of_merged_dynamic_sizes_survives_a_slice():
    g = Graph()
    x = g.Reshape(g.input(F32, ["n", "h", "w", 16]), [0, -1, 16])
    g.output(g.Slice(x, [0, 8], [2**63 - 1, 16], [1, 2]), g.Slice(x, [-1], [-(2**63)], [1], [-2]))
    check(g, {"n": 2, "h": 3, "w": 5})


def test_sizes_that_pass_through_floats():
    g = Graph()
    x = g.input(F32, ["n"])
    size = g.Cast(g.Shape(x), to=F32)
    padded = g.Mul(g.Ceil(g.Div(size, 7.0)), 7.0)
    # No fraction of small integers is 0.7, so that one is left to the device.
    for length in padded, g.Floor(g.Mul(size, 1.5)), g.Add(g.Mul(size, -0.25), 30.0), g.Mul(size, 0.7):
        g.output(g.ConstantOfShape(g.Cast(length, to=I64)), length)
    check(g, *({"n": n} for n in [1, 7, 10, 15, 49, 110]))


@pytest.mark.parametrize("dtype", [F16, F32])
def test_offsets_that_count_down_from_a_constant(dtype):
    g = Graph()
    x = g.input(dtype, [12, 24, 12])
    g.output(g.Slice(g.Exp(x), [3, 23, 0], [11, -100, 12], [0, 1, 2], [1, -1, 3]))
    g.output(g.Slice(x, [3, 23, 0], [11, -100, 12], [0, 1, 2], [1, -1, 3]))
    backward = g.Slice(g.input(dtype, [90, 72]), [80, 8], [4, 72], [0, 1], [-1, 1])
    g.output(g.MatMul(backward, g.weight(dtype, [64, 40])))
    check(g)
