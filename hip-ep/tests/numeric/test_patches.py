"""Convolutions that keep a patch of their input in LDS."""

import numpy as np
import pytest

from harness import F16, I8, U8, Graph, check
from harness.devices import is_simulated


def uses_a_patch(result):
    """Only the simulator reports its launches."""
    return not is_simulated() or any(launch["kernel"].startswith("patch_") for launch in result.launches)


def convolution(g, x, channels, filters, taps=(3, 3), group=1, **attributes):
    weights = g.weight(F16, [filters, channels // group, *taps], (-0.2, 0.2))
    return g.Conv(x, weights, g.weight(F16, [filters]), group=group, **attributes)


@pytest.mark.parametrize(
    ("channels", "filters", "attributes"),
    [
        (64, 24, {"pads": [1] * 4}),
        (3, 16, {"pads": [1, 0, 0, 1], "strides": [2, 2]}),
        (24, 3, {"taps": (2, 3)}),
        pytest.param(32, 32, {"pads": [1] * 4, "group": 4}, marks=pytest.mark.full),
        pytest.param(16, 32, {"pads": [2] * 4, "taps": (5, 5), "strides": [2, 2]}, marks=pytest.mark.full),
        pytest.param(3, 32, {"pads": [3] * 4, "taps": (7, 7), "strides": [2, 2]}, marks=pytest.mark.full),
    ],
)
def test_ragged_images(channels, filters, attributes):
    g, stride = Graph(), attributes.get("strides", [1])[0]
    x = g.input(F16, [3, channels, 61 * stride, 63 * stride])
    assert uses_a_patch(check(g.output(g.Relu(convolution(g, x, channels, filters, **attributes)))))


def test_dynamic_sizes_and_the_parts_of_a_concatenation():
    g = Graph()
    x = g.Relu(g.input(F16, ["n", 16, "h", "w"]))
    joined = g.Concat(x, g.Relu(convolution(g, x, 16, 8, pads=[1] * 4)), axis=1)
    g.output(g.Add(x, convolution(g, joined, 24, 16, pads=[1] * 4)))
    assert uses_a_patch(check(g, {"n": 1, "h": 3, "w": 1}, {"n": 3, "h": 75, "w": 77}))


def test_bytes_are_padded_with_their_zero_point():
    g = Graph()
    y = g.ConvInteger(g.input(U8, [3, 16, 62, 61]), g.weight(I8, [16, 16, 3, 3]), U8(7), pads=[1] * 4)
    assert uses_a_patch(check(g.output(y)))


def test_an_infinity_reaches_only_the_windows_that_see_it():
    g = Graph()
    g.output(convolution(g, g.input(F16, [3, 8, 62, 62], name="x"), 8, 8, pads=[1] * 4))
    x = np.random.default_rng(0).normal(size=(3, 8, 62, 62)).astype(F16)
    x[0, 0, 15, 16] = x[1, 7, 61, 61] = np.inf
    assert uses_a_patch(check(g, {"x": x}))


@pytest.mark.simulator
@pytest.mark.parametrize("attributes", [{"dilations": [2, 1]}, {"strides": [1, 2]}])
def test_windows_that_slide_otherwise_get_tiles(attributes):
    g = Graph()
    assert not uses_a_patch(check(g.output(convolution(g, g.input(F16, [3, 8, 66, 66]), 8, 8, **attributes))))
