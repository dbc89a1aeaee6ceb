"""Linear quantisation, and products of quantised integers."""

import numpy as np
import pytest

from harness import F32, I8, I16, I32, U8, Graph, check


@pytest.mark.parametrize("dtype", [U8, I8, I16])
def test_round_trips_whole_by_axis_and_in_blocks(dtype):
    g = Graph()
    x = g.input(F32, ["n", 10], (-30, 30))
    for shape, settings in [([], {}), ([10], {"axis": -1}), (["n", 3], {"axis": 1, "block_size": 4})]:
        scale, zero = g.input(F32, shape, (0.1, 0.5)), g.input(dtype, shape, (0, 20))
        quantized = g.QuantizeLinear(x, scale, zero, **settings)
        g.output(quantized, g.DequantizeLinear(quantized, scale, zero, **settings))
    check(g, {"n": 33})


@pytest.mark.parametrize("dtype", [U8, I8])
def test_steps_round_as_the_quotient_does_at_any_scale(dtype):
    g, limits, cases = Graph(), np.iinfo(dtype), []
    g.output(g.QuantizeLinear(g.input(F32, ["n"], name="x"), g.input(F32, [], name="scale"), dtype(7)))
    for scale in F32([0.1, 0.0371, -3.3, 1.9999999, 1e-41, 3e-25, 7e33]):
        ties = (np.arange(-300, 300, dtype=F32) + F32(0.5)) * scale
        near = [np.nextafter(ties, F32(side)) for side in (-np.inf, np.inf)]
        cases.append({"x": np.concatenate([ties, *near, F32([0, np.inf, -np.inf, 3e38, -1e-45])]), "scale": scale})

    def reference(x, scale):
        with np.errstate(over="ignore"):
            return np.clip(np.rint(x / scale) + 7, limits.min, limits.max).astype(dtype)

    check(g, *cases, reference=reference)


def test_dynamic_quantization_of_many_rows():
    g = Graph()
    check(g.output(*g.DynamicQuantizeLinear(g.input(F32, [2, 260, 264]), outputs=3)))


def test_dynamic_quantization():
    g = Graph()
    g.output(*g.DynamicQuantizeLinear(g.input(F32, ["n", 7], name="x"), outputs=3))
    check(g, {"n": 300}, {"x": np.zeros((2, 7))}, {"x": np.full((1, 7), -3)})


@pytest.mark.parametrize("right", [U8, I8])
def test_integer_products_are_exact(right):
    g = Graph()
    b, zeros = np.split(g.rng.integers(0, 256, (701, 19)).astype(right), [700])
    g.output(g.MatMulInteger(g.input(U8, [2, "m", 700], (0, 256)), b, g.input(U8, []), zeros[0]))
    # On a processor without VNNI, the CPU provider's product of unsigned and signed bytes saturates.
    check(g, {"m": 5}, reference=lambda a, zero: (a.astype(I32) - zero) @ (b.astype(I32) - zeros))
    g = Graph()
    g.output(
        g.ConvInteger(g.input(U8, [1, 4, "m", 6]), g.weight(U8, [6, 2, 3, 3]), U8(9), U8(50), group=2, pads=[1] * 4)
    )
    check(g, {"m": 5})


def test_requantized_products():
    g = Graph()
    left, result = [F32(1 / 16), U8(50)], [F32(4), U8(120)]
    g.output(g.QLinearMatMul(g.input(U8, ["m", 40]), *left, g.weight(I8, [40, 9]), F32(0.125), I8(3), *result))
    filters = [g.weight(I8, [4, 3, 3, 3]), g.const([0.125, 0.25, 0.5, 0.0625]), g.const([0] * 4, I8)]
    g.output(g.QLinearConv(g.input(U8, [2, 3, "m", 6]), *left, *filters, *result, g.weight(I32, [4]), pads=[1] * 4))
    check(g, {"m": 7})
