"""Deep products of few rows, whose parts the kernel after them adds."""

import numpy as np
import pytest

from harness import F16, F32, F64, I8, U8, Graph, check
from harness.devices import is_simulated


def layer(rows, depth, columns, also_output=False):
    g = Graph()
    y = g.MatMul(g.input(F16, [1, rows, depth]), g.weight(F16, [depth, columns], (-0.1, 0.1)))
    total = g.Add(g.Add(y, g.weight(F16, [columns])), g.input(F16, [1, rows, columns]))
    g.output(g.LayerNormalization(total, g.weight(F16, [columns])), *[y, total] * also_output)
    return g


@pytest.mark.parametrize("also_output", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 1024, 8), (37, 1536, 45), (64, 2048, 200), (5, 2056, 16)])
def test_fixed_rows(rows, depth, columns, also_output):
    check(layer(rows, depth, columns, also_output), optimize=False)


@pytest.mark.parametrize("also_output", [False, True])
def test_rows_on_both_sides_of_the_limit(also_output):
    # With these columns, 40 processors split up to 128 rows and 132 up to 384.
    cases = ({"rows": rows} for rows in (3, 128, 129, 0, 384, 385, 1))
    check(layer("rows", 2048, 264, also_output), *cases, optimize=False)


def test_parts_may_pass_the_largest_half():
    g = Graph()
    signs = np.repeat([1, -1], 1024)[:, None]
    weights = (signs * g.rng.uniform(20, 21, (2048, 16))).astype(F16)
    y = g.MatMul(g.input(F16, [4, 2048], (20, 21)), weights)
    g.output(g.Sub(y, g.ReduceMin(y, [-1])))

    def reference(x):
        exact = x.astype(F64) @ weights
        return (exact - exact.min(-1, keepdims=True)).astype(F16)

    check(g, reference=reference, optimize=False)


@pytest.mark.simulator
@pytest.mark.parametrize(("rows", "sizes"), [(16, {}), ("rows", {"rows": 16})])
def test_parts_take_more_workgroups_and_no_more_launches(rows, sizes):
    launches = check(layer(rows, 2048, 64), sizes, optimize=False).launches
    assert [launch["kernel"].split("_")[0] for launch in launches] == ["mma", "rows"]
    assert launches[0]["grid"] == [4 * 2, 1, 1]


@pytest.mark.parametrize("dtype", [F16, F32, U8])
def test_a_deep_convolution_of_few_pixels(dtype):
    g = Graph()
    x = g.Transpose(g.input(dtype, [1, 4, 5, 512]), perm=[0, 3, 1, 2])
    if dtype == U8:
        y = g.ConvInteger(x, g.weight(I8, [24, 512, 3, 3], (-50, 50)), U8(9), pads=[1] * 4)
    else:
        y = g.Relu(g.Conv(x, g.weight(dtype, [24, 512, 3, 3], (-0.1, 0.1)), g.weight(dtype, [24]), pads=[1] * 4))
    result = check(g.output(y))
    assert not is_simulated() or max(launch["grid"][0] for launch in result.launches if "x" in launch["kernel"]) > 8
