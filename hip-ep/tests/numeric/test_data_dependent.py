"""Operators whose results have a size that data decides."""

import numpy as np
import pytest

from harness import BOOL, F32, I64, Graph, check


def test_non_zero_and_compress_feed_later_nodes():
    g = Graph()
    x, keep = g.input(F32, ["n", 3, 5], name="x"), g.input(BOOL, ["k"])
    g.output(g.Neg(g.NonZero(g.Relu(x))), g.Compress(x, keep), g.ReduceSum(g.Compress(x, keep, axis=0), [0]))
    check(g, {"n": 40, "k": 40}, {"n": 6, "k": 2}, {"x": np.zeros((2, 3, 5)), "k": 1}, {"n": 0, "k": 0})


@pytest.mark.parametrize(("axis", "is_sorted"), [(None, 1), (None, 0), (0, 0), (-2, 1)])
def test_unique(axis, is_sorted):
    g = Graph()
    g.output(*g.Unique(g.input(I64, ["n", 3], (-1, 2)), axis=axis, sorted=is_sorted, outputs=4))
    check(g, {"n": 100}, {"n": 1})


@pytest.mark.parametrize("centered", [0, 1])
def test_non_max_suppression(centered):
    g = Graph()
    boxes, scores = g.input(F32, [2, "n", 4], (0, 10)), g.input(F32, [2, 3, "n"])
    most, least = g.input(I64, [1], name="most"), g.input(F32, [1], name="least")
    g.output(g.NonMaxSuppression(boxes, scores, most, [0.3], least, center_point_box=centered))
    cases = [(60, 2**62, -0.5), (60, 4, 0), (5, 9, 100), (5, 0, 0)]
    check(g, *({"n": n, "most": [most], "least": [least]} for n, most, least in cases))
