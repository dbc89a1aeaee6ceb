"""Transposed convolution, the rarer pools, and the normalisations over channels."""

import numpy as np
import pytest

from harness import F16, F32, U8, Graph, check
from harness.devices import is_simulated


@pytest.mark.parametrize(
    ("dtype", "weights", "settings"),
    [
        (F16, [16, 8, 4, 4], {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
        (F32, [6, 2, 3, 2], {"strides": [2, 3], "group": 2, "output_padding": [1, 2], "pads": [2, 0, 1, 1]}),
        (F32, [4, 1, 3, 3], {"strides": [2, 1], "group": 4, "dilations": [2, 3]}),
        (F32, [3, 2, 5], {"strides": [3], "auto_pad": "SAME_UPPER"}),
        (F32, [3, 2, 4], {"strides": [3], "auto_pad": "SAME_LOWER"}),
        (F32, [2, 3, 2, 3, 2], {"strides": [2, 2, 1]}),
    ],
)
def test_transposed_convolution(dtype, weights, settings):
    g = Graph()
    x = g.input(dtype, [2, weights[0], "n", 5, 3][: len(weights)])
    bias = g.weight(dtype, [weights[1] * settings.get("group", 1)])
    g.output(g.ConvTranspose(x, g.weight(dtype, weights), bias, **settings))
    check(g, {"n": 6}, {"n": 2})


@pytest.mark.simulator
def test_transposed_convolution_multiplies_no_inserted_zeros():
    g = Graph()
    g.output(g.ConvTranspose(g.input(F16, [1, 64, 255]), g.weight(F16, [64, 32, 16]), strides=[8], pads=[4, 4]))
    assert check(g).count("wmma") <= 1.1 * 255 * 64 * 32 * 16 / 16**3


@pytest.mark.parametrize(("dtype", "order"), [(F32, 0), (U8, 1)])
def test_max_pool_says_where(dtype, order):
    g = Graph()
    x = g.input(dtype, [2, 3, "h", 7], (1, 4))
    g.output(*g.MaxPool(x, kernel_shape=[3, 2], strides=[2, 1], pads=[1, 1, 1, 0], storage_order=order, outputs=2))
    check(g, {"h": 6}, {"h": 3})


def test_unpooling_and_norm_pooling():
    g = Graph()
    x, window = g.input(F32, [2, 3, "h", 6]), {"kernel_shape": [2, 2], "strides": [2, 2]}
    g.output(g.MaxUnpool(*g.MaxPool(x, outputs=2, **window), **window))
    g.output(g.LpPool(x, p=3, pads=[1, 0, 0, 1], **window), g.GlobalLpPool(x))
    check(g, {"h": 8})


@pytest.mark.parametrize("dtype", [F32, F16])
def test_normalizations(dtype):
    g = Graph()
    x, scale, bias = g.input(dtype, ["n", 6, "h", 5]), g.weight(dtype, [6]), g.weight(dtype, [6])
    g.output(g.InstanceNormalization(x, scale, bias), g.GroupNormalization(x, scale, bias, num_groups=3))
    g.output(g.LRN(x, size=3, alpha=0.5), g.LpNormalization(x, axis=1), g.LpNormalization(x, p=1))
    check(g, {"n": 2, "h": 7}, {"n": 1, "h": 40})


def test_batch_normalization_in_training():
    g = Graph()
    parameters = [g.input(F32, [4], (0.5, 2)) for _ in range(4)]
    x = g.input(F32, ["n", 4, 9])
    g.output(*g.BatchNormalization(x, *parameters, training_mode=1, momentum=0.7, outputs=3))
    check(g, {"n": 5})


@pytest.mark.simulator
@pytest.mark.parametrize("dtype", [F32, F16])
def test_windows_read_a_concatenation_where_its_parts_lie(dtype):
    g = Graph()

    def layer(parts, channels, filters):
        weights = g.weight(dtype, [filters, channels, 3, 3], (-0.1, 0.1))
        return g.Relu(g.Conv(g.Concat(*parts, axis=1), weights, pads=[1] * 4))

    first = layer([g.input(dtype, ["n", 8, "h", 9])], 8, 32)
    second = layer(g.Split(first, [8, 24], axis=1, outputs=2)[::-1], 32, 16)
    both = g.Concat(first, second, axis=1)
    g.output(layer([both, layer([both], 48, 8)], 56, 8), g.MaxPool(both, kernel_shape=[2, 2], pads=[1] * 4))
    result = check(g, {"n": 1, "h": 1}, {"n": 2, "h": 7})
    assert len(result.launches) <= 7


@pytest.mark.simulator
@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize(("channels", "filters", "groups"), [(32, 32, 4), (18, 12, 3), (16, 3, 1)])
@pytest.mark.parametrize("batch", [2, "n"])
def test_narrow_and_grouped_convolutions_take_tall_tiles(dtype, channels, filters, groups, batch):
    g, side = Graph(), 80 if groups == 1 else 48
    weights = g.weight(dtype, [filters, channels // groups, 3, 3])
    g.output(g.Conv(g.input(dtype, [batch, channels, side, side], name="x"), weights, group=groups, pads=[1] * 4))
    x = g.rng.standard_normal((2, channels, side, side))
    # No other group may feel these.
    x[0, 0, 3, 3], x[1, -1, 9, 9] = np.nan, np.nan
    tiles = [launch["kernel"].split("_")[2] for launch in check(g, {"x": x}).launches if "x" in launch["kernel"]]
    assert int(tiles[-1].split("x")[0]) >= 64


@pytest.mark.parametrize(
    ("dtype", "each", "filters", "size", "attributes"),
    [(F16, 4, 4, [9, "w"], {"strides": [1, 2], "pads": [1, 2, 0, 1]}), (F32, 3, 2, ["w"], {"pads": [1, 1]})],
)
def test_groups_of_a_few_channels(dtype, each, filters, size, attributes):
    g = Graph()
    weights = g.weight(dtype, [6 * filters, each, *[3] * len(size)])
    g.output(g.Conv(g.input(dtype, [2, 6 * each, *size], name="x"), weights, group=6, **attributes))
    x = g.rng.standard_normal([2, 6 * each, *size[:-1], 11])
    # No other group may feel this.
    x[1, each, ..., 4] = np.nan
    result = check(g, {"x": x})
    assert not is_simulated() or any(launch["kernel"].startswith("depthwise") for launch in result.launches)
