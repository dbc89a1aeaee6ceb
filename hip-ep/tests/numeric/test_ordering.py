"""Cumulative sums and TopK."""

import pytest

from harness import F32, I32, I64, Graph, check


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
