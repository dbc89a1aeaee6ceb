"""Maps, broadcasting and casts."""

import numpy as np
import pytest

from harness import BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Graph, check

SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 0.5]


@pytest.mark.parametrize("dtype", [F16, F32])
def test_functions_of_one_float(dtype):
    g = Graph()
    x, positive = g.input(dtype, ["n", 24]), g.input(dtype, ["n", 24], (0.1, 9))
    names = ["Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Gelu", "Neg", "Relu", "Sigmoid", "Sin", "Tanh"]
    g.output(*(g.op(name, x) for name in names), g.Gelu(x, approximate="tanh"))
    g.output(*(g.op(name, positive) for name in ["Log", "Reciprocal", "Sqrt"]))
    check(g, {"n": 37}, {"n": 1}, {"n": 0})


@pytest.mark.parametrize("dtype", [F16, F32, F64, I32, I64, U32, U64])
def test_arithmetic_and_comparisons(dtype):
    g = Graph()
    a, b = g.input(dtype, [5, 1, 7]), g.input(dtype, [3, 7], (1, 9))
    names = ["Add", "Sub", "Mul", "Div", "Max", "Min", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Equal"]
    g.output(*(g.op(name, a, b) for name in names))
    check(g)


def test_infinities_and_nan_pass_through():
    g = Graph()
    a, b = g.input(F32, [8, 1], name="a"), g.input(F32, [8], name="b")
    g.output(*(g.op(name, a, b) for name in ["Add", "Mul", "Div", "Max", "Min", "Less", "Equal", "Pow"]), g.IsNaN(a))
    check(g, {"a": np.reshape(SPECIAL, (8, 1)), "b": SPECIAL})


def test_int64_is_exact_beyond_2_to_the_53():
    g = Graph()
    a, b = g.input(I64, [50], (-(2**62), 2**62)), g.input(I64, [50], (1, 2**20))
    g.output(g.Add(a, b), g.Div(a, b), g.Div(a, g.Neg(b)), g.Abs(a), g.Less(a, g.Add(a, 1)))
    check(g, optimize=False)


def test_dynamic_sizes_broadcast_whichever_is_one():
    g = Graph()
    g.output(g.Sub(g.input(F32, ["a", "b"]), g.input(F32, ["c", "d"])))
    sizes = [(3, 5, 3, 5), (1, 5, 4, 1), (4, 1, 1, 6), (0, 2, 1, 2), (1, 1, 1, 1)]
    result = check(g, *(dict(zip("abcd", case, strict=True)) for case in sizes))
    with pytest.raises(Exception, match="cannot broadcast a size of 3 to 2"):
        result.session.run(None, {"input0": np.ones((2, 2), F32), "input1": np.ones((3, 2), F32)})


def test_dimensions_that_share_a_name_may_differ():
    g = Graph()
    g.output(g.Relu(g.input(F32, ["n"], name="a")), g.Neg(g.input(F32, ["n"], name="b")))
    rng = np.random.default_rng(0)
    check(g, {"a": rng.standard_normal(3), "b": rng.standard_normal(11)})


@pytest.mark.parametrize("source", [BOOL, I8, U16, I32, U64, F16, F32, F64])
def test_casts(source):
    g = Graph()
    x = g.input(source, [4, 16], None if source is BOOL else (0, 100))
    g.output(*(g.Cast(x, to=to) for to in [BOOL, I8, U8, I16, U16, I32, U32, I64, U64, F16, F32, F64]))
    check(g, optimize=False)


def test_a_cast_to_half_rounds_even_inside_a_kernel():
    g = Graph()
    x = g.input(F32, [64])
    g.output(g.Sub(x, g.Cast(g.Cast(x, to=F16), to=F32)))
    check(g, reference=lambda x: x - x.astype(F16).astype(F32), optimize=False)


def test_logic_selection_clipping_and_powers():
    g = Graph()
    p, q, x, n = g.input(BOOL, [6, 1]), g.input(BOOL, [9]), g.input(F32, [6, 9]), g.input(I32, [9], (0, 4))
    g.output(
        g.And(p, q), g.Or(p, q), g.Xor(p, q), g.Not(p), g.Where(p, x, 2.0), g.Clip(x, -0.5, 0.25), g.Clip(x, None, 0.0)
    )
    g.output(g.Pow(x, 2.0), g.Pow(x, 3.0), g.Pow(g.Abs(x), 0.3), g.Pow(x, n), g.Pow(n, n), g.Sum(x, x, 1.0))
    check(g)
