"""Convolutions with one channel to a group."""

import numpy as np
import pytest

from harness import F16, F32, F64, I32, U8, Graph, check


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def convolution(dtype, image, weights, **settings):
    """With a bias, an activation and a residual of its own shape."""
    g = Graph()
    x = g.input(dtype, image, name="x")
    y = g.Conv(x, g.weight(dtype, weights), g.weight(dtype, weights[:1]), group=image[1], **settings)
    return g.output(g.Add(g.Relu(y), y))


def correlation(x, weights, pad):
    """In the operands' own type, with a stride of one."""
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, weights.shape[2:], (2, 3))
    return (windows * weights[None, :, 0, None, None]).sum((-1, -2), dtype=x.dtype)


@pytest.mark.parametrize(
    ("dtype", "image", "weights", "settings"),
    [
        (F16, [2, 24, 15, 13], [24, 1, 7, 7], {"pads": [3, 3, 3, 3]}),
        (F32, [3, 6, 41, 9], [6, 1, 3, 2], {"strides": [2, 1], "dilations": [3, 2], "pads": [4, 0, 1, 3]}),
        (F32, [2, 16, 150], [16, 1, 31], {"pads": [30, 0]}),
        full(F16, [4, 128, 28, 28], [128, 1, 5, 5], {"pads": [2, 2, 2, 2], "strides": [2, 2]}),
        full(F16, [4, 64, 33, 33], [64, 1, 3, 3], {"pads": [6, 6, 6, 6], "dilations": [6, 6]}),
        full(F32, [2, 7, 20, 40], [21, 1, 1, 19], {"auto_pad": "SAME_LOWER"}),
        full(F32, [2, 8, 30, 30], [8, 1, 2, 2], {"strides": [5, 3]}),
        full(F32, [1, 4, 25, 25], [4, 1, 21, 18], {"pads": [9, 9, 9, 9]}),
        full(F32, [2, 8, 6, 6], [16, 1, 1, 1], {"pads": [1, 0, 0, 2]}),
        full(F32, [1, 4, 5, 6, 7], [4, 1, 3, 3, 3], {"pads": [1] * 6}),
    ],
)
def test_windows(dtype, image, weights, settings):
    check(convolution(dtype, image, weights, **settings))


def test_dynamic_sizes():
    g = convolution(F16, ["n", 16, "h", "w"], [16, 1, 3, 3], strides=[2, 2], auto_pad="SAME_UPPER")
    check(g, {"n": 1, "h": 1, "w": 2}, {"n": 2, "h": 9, "w": 14}, {"n": 7, "h": 121, "w": 118})


@pytest.mark.full
def test_an_empty_image_is_all_padding():
    g = Graph()
    g.output(g.Conv(g.input(F32, [1, 4, "h", 3]), g.weight(F32, [4, 1, 3, 3]), group=4, pads=[2] * 4))
    check(g, {"h": 0}, reference=lambda _: np.zeros((1, 4, 2, 5), F32))


def test_an_infinity_reaches_only_the_windows_that_hold_it():
    """Padding is loaded from the first row and column."""
    g = Graph()
    weights, x = g.rng.uniform(0.5, 1, (8, 1, 3, 3)).astype(F32), g.rng.normal(size=(1, 8, 11, 10)).astype(F32)
    x[0, 0, 0, 0], x[0, 1, 0, 5], x[0, 2, 6, 0], x[0, 3, -1, -1] = np.inf, np.nan, -np.inf, np.inf
    g.output(g.Conv(g.input(F32, x.shape, name="x"), weights, group=8, pads=[1] * 4))
    check(g, {"x": x}, reference=lambda x: correlation(x, weights, 1))


@pytest.mark.full
def test_doubles_and_integers():
    g = Graph()
    g.output(g.Conv(g.input(F64, [2, 6, 9, 9]), g.input(F64, [6, 1, 3, 3]), group=6, pads=[1] * 4))
    check(g, reference=lambda x, weights: correlation(x, weights, 1))
    g = Graph()
    g.output(g.ConvInteger(g.input(U8, [2, 8, 9, 9]), g.input(U8, [8, 1, 3, 3]), U8(9), group=8, pads=[1] * 4))
    check(g, reference=lambda x, weights: correlation(x.astype(I32) - 9, weights.astype(I32), 1))


@pytest.mark.simulator
def test_neighbouring_pixels_share_their_loads():
    """A thread for each pixel would load 49 inputs and 49 weights for it."""
    g = Graph()
    x = g.Transpose(g.input(F16, [4, 28, 28, 64]), perm=[0, 3, 1, 2])
    y = g.Relu(g.Conv(x, g.weight(F16, [64, 1, 7, 7]), group=64, pads=[3] * 4))
    result = check(g.output(g.Transpose(y, perm=[0, 2, 3, 1])))
    (launch,) = result.launches
    assert launch["kernel"].startswith("depthwise")
    assert launch["bytes"]["global_read"] <= 32 * result.outputs[0].nbytes
