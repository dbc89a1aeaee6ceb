"""Cumulative sums, TopK and the places of extremes."""

import numpy as np
import pytest

from harness import F16, F32, F64, I8, I32, I64, U32, Graph, check


@pytest.mark.parametrize("dtype", [F32, I64])
def test_cumulative_sums(dtype):
    g = Graph()
    x, axis = g.input(dtype, [3, "n", 4]), g.input(I32, [], name="axis")
    g.output(g.CumSum(x, axis), *(g.CumSum(x, 1, exclusive=e, reverse=r) for e, r in [(0, 1), (1, 0), (1, 1)]))
    check(g, {"n": 5, "axis": -1}, {"n": 1000, "axis": 1}, {"n": 257, "axis": 0})


@pytest.mark.parametrize("dtype", [F32, I32])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_keeps_ties_in_order(dtype, largest):
    g = Graph()
    g.output(*g.TopK(g.input(dtype, ["n", 3]), g.input(I64, [1], name="k"), axis=0, largest=largest, outputs=2))
    check(g, {"n": 1, "k": [1]}, {"n": 77, "k": [77]}, {"n": 1500, "k": [40]}, {"n": 9, "k": [0]})


@pytest.mark.parametrize("dtype", [F16, F32, F64, I8, U32, I64])
def test_the_place_of_an_extreme_among_ties_and_at_the_ends_of_the_range(dtype):
    g = Graph()
    x = g.input(dtype, ["n", "m"], name="x")
    g.output(g.ArgMax(x, axis=1, keepdims=0), g.ArgMin(x, axis=0, select_last_index=1))
    if np.dtype(dtype).kind == "f":
        values = np.array([-np.inf, -2.5, -0.0, 0.0, 1e-4, 3, np.inf, np.nan], dtype)
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = np.array([low, low + 1, 0, 5, high - 1, high], dtype)
    cases = [{"x": np.random.default_rng(0).choice(values, shape)} for shape in [(300, 3), (2, 700)]]
    check(g, *cases, reference=lambda x: [x.argmax(1), len(x) - 1 - x[::-1].argmin(0, keepdims=True)])
