"""Activations, and the scalar operators with edges of their own."""

import math

import numpy as np
import pytest

from harness import F16, F32, F64, I8, I32, I64, U8, U64, Graph, check, provider_session

SPECIAL = np.array([0.0, -0.0, 1, -1, 3.5, -3.5, 1e-8, 90, -90, np.inf, -np.inf, np.nan], F32)


@pytest.mark.parametrize("dtype", [F32, F16])
def test_activations(dtype):
    g = Graph(opset=24)
    x = g.input(dtype, ["n", 9], (-6, 6))
    g.output(g.Elu(x, alpha=0.7), g.Selu(x), g.HardSigmoid(x, alpha=0.3), g.HardSwish(x), g.Softplus(x), g.Mish(x))
    g.output(g.LeakyRelu(x, alpha=0.2), g.PRelu(x, g.weight(dtype, [9])), g.Softsign(x), g.Swish(x, alpha=1.5))
    g.output(g.ThresholdedRelu(x, alpha=0.5), g.Shrink(x, bias=0.25, lambd=1.5), g.Mean(x, g.Abs(x), g.Sign(x)))
    check(g, {"n": 50})


def test_activations_keep_infinities_and_do_not_overflow():
    g = Graph()
    x = g.input(F32, [len(SPECIAL)], name="x")
    g.output(g.Softplus(x), g.Elu(x), g.LeakyRelu(x), g.Sign(x), g.IsInf(x), g.IsInf(x, detect_negative=0), g.Round(x))

    def reference(x):
        leaky = np.where(x < 0, x * F32(0.01), x)
        elu = np.where(x < 0, np.expm1(np.minimum(x, 0)), x)
        return [np.logaddexp(x, F32(0)), elu, leaky, np.sign(x), np.isinf(x), np.isposinf(x), np.round(x)]

    with np.errstate(invalid="ignore"):
        check(g, {"x": SPECIAL}, reference=reference)


@pytest.mark.parametrize("divisor", [None, 2**0.5, -3.0, 0.0, 1e-39])
def test_one_more_than_erf_is_within_rounding(divisor):
    g = Graph()
    x = g.input(F32, ["n"], name="x")
    g.output(g.Add(1.0, g.Erf(x if divisor is None else g.Div(x, divisor))))
    values = np.concatenate([SPECIAL, [1e30, -1e30, 1e-40], g.rng.uniform(-12, 12, 20_000)]).astype(F32)
    with np.errstate(all="ignore"):
        expected = [math.erfc(-value) for value in values.astype(F64) / F32(1 if divisor is None else divisor)]
    actual = provider_session(g, optimize=False).run(None, {"x": values})[0]
    # Two steps of float32 between 1 and 2.
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2.4e-7)


@pytest.mark.parametrize(("dtype", "limit"), [(I8, 127), (I32, 2**31 - 1), (I64, 2**62), (U64, 2**63)])
def test_integer_remainders_are_exact_and_signed_as_asked(dtype, limit):
    g = Graph()
    signed = np.dtype(dtype).kind == "i"
    a, b = g.input(dtype, [200], (-limit * signed, limit)), g.input(dtype, [200], name="b")
    g.output(g.Mod(a, b), g.Mod(a, b, fmod=1), g.BitwiseXor(g.BitwiseAnd(a, b), g.BitwiseNot(g.BitwiseOr(a, b))))
    divisors = np.resize([1, 2, 3, 7, 100, limit - 1] + [-1, -2, -3, -100, -limit] * signed, 200)
    check(g, {"b": divisors}, reference=lambda a, b: [a % b, np.fmod(a, b), (a & b) ^ ~(a | b)])


def test_float_remainders():
    g = Graph(opset=28)
    a, b = g.input(F64, [300], (-50, 50)), g.input(F64, [300], (-5, 5))
    g.output(g.Mod(a, b), g.Mod(a, b, fmod=1))
    check(g, reference=lambda a, b: [a % b, np.fmod(a, b)])


def test_shifts_and_bit_casts():
    g = Graph(opset=26)
    x, by = g.input(U8, [64], (0, 256)), g.input(U8, [64], (0, 8))
    g.output(g.BitShift(x, by, direction="LEFT"), g.BitShift(x, by, direction="RIGHT"))
    g.output(g.BitCast(g.input(F32, [64]), to=I32))
    check(g, reference=lambda x, by, floats: [x << by, x >> by, floats.view(I32)])
