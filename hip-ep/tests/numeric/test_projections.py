"""Products that share their input, and the normalisation before them, as in a decoder's layers."""

import numpy as np
import pytest

from harness import F16, F32, Graph, check
from harness.devices import is_simulated
from harness.quantize import quantized

ROWS = [{"rows": rows} for rows in (1, 0, 2, 5, 1, 40)]


def project(g, x, dtype, depth, columns, kind):
    """A product with weights of its own: `dense`, or quantised with this kind of zero points."""
    if kind == "dense":
        return g.MatMul(x, g.weight(dtype, [depth, columns], (-0.1, 0.1)))
    weights, scales, zeros, _ = quantized(dtype, columns, depth, 4, 32, kind)
    inputs = [g.rng.permutation(weights).reshape(columns, -1, 16), g.rng.permutation(scales) / dtype(4), zeros]
    return g.MatMulNBits(x, *inputs, K=depth, N=columns, block_size=32, domain="com.microsoft")


def gated(dtype, hidden, inner, kind):
    g = Graph()
    x = g.input(dtype, [1, "rows", hidden])
    normal = g.SimplifiedLayerNormalization(x, g.weight(dtype, [hidden]), epsilon=1e-5)
    gate, up = (project(g, normal, dtype, hidden, inner, kind) for _ in range(2))
    return g.output(g.Add(x, project(g, g.Mul(g.Mul(gate, g.Sigmoid(gate)), up), dtype, inner, hidden, kind)))


@pytest.mark.parametrize(
    ("dtype", "hidden", "inner", "kind"),
    [
        (F16, 256, 96, None),
        (F16, 72, 37, "packed"),
        (F32, 136, 44, "float"),
        (F16, 64, 84, "dense"),
        (F32, 9, 7, "dense"),
    ],
)
def test_a_gated_layer(dtype, hidden, inner, kind):
    check(gated(dtype, hidden, inner, kind), *ROWS, optimize=False)


@pytest.mark.simulator
def test_one_row_of_a_gated_layer_takes_two_launches_and_more_rows_three():
    g = gated(F16, 256, 96, None)
    for rows, kernels in [(1, ["gemv", "gemv"]), (3, ["rows", "skinny", "skinny"]), (40, ["rows", "mma", "mma"])]:
        assert [launch["kernel"].split("_")[0] for launch in check(g, {"rows": rows}).launches] == kernels


@pytest.mark.simulator
def test_a_narrow_and_deep_product_takes_long_steps():
    g = Graph()
    g.output(g.MatMul(g.input(F16, ["rows", 1064]), g.weight(F16, [1064, 40])))
    (launch,) = check(g, {"rows": 19}).launches
    assert launch["lds_size"] == (16 + 32) * 512


@pytest.mark.parametrize(("depth", "columns"), [(1064, [41]), (2560, [32, 32]), (8200, [3])])
def test_a_few_rows_of_such_a_product_have_a_workgroup_for_each_result(depth, columns):
    g = Graph()
    x = g.input(F16, ["rows", depth])
    g.output(*(g.Tanh(g.Add(g.MatMul(x, g.weight(F16, [depth, n])), g.weight(F16, [n]))) for n in columns))
    result = check(g, {"rows": 1}, {"rows": 16}, {"rows": 3})
    assert not is_simulated() or result.launches[0]["kernel"].startswith("dot")


@pytest.mark.parametrize("kinds", [[None] * 3, ["packed", None, "packed"], ["float", None], ["dense", "dense"]])
def test_siblings_that_are_all_outputs(kinds):
    g = Graph()
    x = g.input(F16, ["rows", 96])
    g.output(*(project(g, x, F16, 96, columns, kind) for columns, kind in zip([24, 24, 13], kinds, strict=False)))
    check(g, *ROWS, optimize=False)


@pytest.mark.parametrize("use", ["output", "epilogue", "later"])
def test_a_normalised_row_that_has_another_use(use):
    g = Graph()
    x = g.Gather(g.weight(F16, [10, 64]), g.input(np.int64, ["rows"], (0, 10)))
    normal = g.LayerNormalization(x, g.weight(F16, [64]), g.weight(F16, [64]))
    y = project(g, normal, F16, 64, 64, None)
    later = project(g, y, F16, 64, 64, None)
    g.output(*{"output": [y, normal], "epilogue": [g.Add(y, normal)], "later": [g.Add(later, normal)]}[use])
    check(g, *ROWS, optimize=False)


@pytest.mark.parametrize(("depth", "columns"), [(14336, 16), (32768, 8), (32800, 8), (64, 20000)])
def test_very_long_and_very_many_rows_of_weights(depth, columns):
    g = Graph()
    g.output(project(g, g.input(F16, ["rows", depth]), F16, depth, columns, None))
    check(g, {"rows": 1}, {"rows": 3})


def test_weights_that_are_inputs():
    g = Graph()
    inputs = g.input(F32, ["rows", 64]), g.input(np.uint8, [12, 2, 16], (0, 256)), g.input(F32, [12, 2])
    g.output(g.MatMulNBits(*inputs, K=64, N=12, block_size=32, domain="com.microsoft"))
    check(g, *ROWS)


@pytest.mark.simulator
def test_biases_join_a_merged_product_even_if_one_has_none():
    g = Graph()
    x = g.input(F16, [20, 32])
    parts = [g.Gemm(x, g.weight(F16, [32, 16]), bias) for bias in (g.weight(F16, [16]), None, g.weight(F16, [16]))]
    q, k, v = (g.Reshape(part, [1, 1, 20, 16]) for part in parts)
    g.output(g.MatMul(g.Softmax(g.MatMul(g.Mul(q, F16(0.01)), g.Transpose(k, perm=[0, 1, 3, 2]))), v))
    assert [launch["kernel"].split("_")[0] for launch in check(g, optimize=False).launches] == ["mma", "attention"]
