"""MoE and QMoE, against a reference in NumPy and, where it has the form, the CPU provider."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from harness import F16, F32, F64, U8, Graph, check, provider_session, random_inputs
from harness.quantize import packed_for_cuda, quantized

EXPERTS, HIDDEN, INNER = 6, 96, 64
SWIGLU = {"activation_type": "swiglu", "activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 2.0}
TOKENS = [{"tokens": count} for count in (1, 3, 20, 110)]


def swiglu(gate, linear):
    gate = np.minimum(gate, 2)
    return gate / (1 + np.exp(-1.702 * gate)) * (np.clip(linear, -2, 2) + 1)


def gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


ACTIVATIONS = {
    "interleaved": ({**SWIGLU, "swiglu_fusion": 1}, lambda y, _: swiglu(y[::2], y[1::2])),
    "halves": ({**SWIGLU, "swiglu_fusion": 2}, lambda y, _: swiglu(y[:INNER], y[INNER:])),
    "geglu": ({"activation_type": "geglu", "swiglu_fusion": 1}, lambda y, _: gelu(y[::2]) * y[1::2]),
    "third": ({"activation_type": "silu"}, lambda y, third: y / (1 + np.exp(-y)) * third),
    "relu": ({"activation_type": "relu"}, lambda y, _: np.maximum(y, 0)),
}


def four_bit_floats(rng, rows, depth, kind, by_row):
    """Matrices, and as QMoE takes them: their codes, the scales of their blocks, and a scale for each expert."""
    block, dtype = (32, ml_dtypes.float8_e8m0fnu) if kind == "fp4" else (16, ml_dtypes.float8_e4m3fn)
    codes = rng.integers(0, 16, (EXPERTS, rows, depth), U8)
    scales = rng.uniform(8, 60, (EXPERTS, rows, depth // block)).astype(dtype)
    shared = rng.uniform(5e-4, 2e-3, EXPERTS).astype(F32)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(F64) * scales.astype(F64).repeat(block, 2)
    codes = codes if by_row else codes.transpose(0, 2, 1)
    packed = (codes[..., ::2] | codes[..., 1::2] << 4).reshape(EXPERTS, depth, -1)
    return values * shared[:, None, None], packed, scales, shared


def mixture(dtype, form, normalize=1, bits=None, block=32, zero_points=None, hidden=HIDDEN, **extra):
    """A model with two experts to a token, and the function that it computes."""
    g, (attributes, activation) = Graph(), ACTIVATIONS[form]
    kind = extra.get("quant_type") if block is None else None
    sizes = [(INNER * (2 if "swiglu_fusion" in attributes else 1), hidden), (hidden, INNER), (INNER, hidden)]
    inputs, zeros, layers = (
        [g.input(dtype, ["tokens", hidden]), g.input(dtype, ["tokens", EXPERTS], name="logits")],
        [],
        [],
    )
    for rows, depth in sizes[: 3 if form == "third" else 2]:
        bias = g.rng.standard_normal((EXPERTS, rows)).astype(dtype)
        if kind:
            matrix, *stored, shared = four_bit_floats(g.rng, rows, depth, kind, extra.get("weights_prepacked"))
            inputs, zeros = inputs + stored, [*(zeros or [None] * 4), shared]
        elif bits:
            packed, scales, zero, matrix = quantized(dtype, EXPERTS * rows, depth, bits, block or depth, zero_points)
            inputs += [packed.reshape(EXPERTS, rows, -1), scales.reshape(EXPERTS, rows, *([-1] if block else []))]
            zeros.append(zero if zero is None else zero.reshape(EXPERTS, rows, -1))
        else:
            matrix = (g.rng.standard_normal((EXPERTS * rows, depth)) / 8).astype(dtype)
            inputs.append(matrix.reshape(EXPERTS, rows, depth))
        inputs.append(bias)
        layers.append((matrix.reshape(EXPERTS, rows, depth).astype(F64), bias))
    if bits:
        inputs += [None] * (11 - len(inputs)) + zeros
        attributes = {**attributes, "expert_weight_bits": bits, "block_size": block}
    g.output(
        g.op(
            "QMoE" if bits else "MoE",
            *inputs,
            k=2,
            normalize_routing_weights=normalize,
            domain="com.microsoft",
            **attributes,
            **extra,
        )
    )

    def token(x, logits):
        shares, chosen = np.exp(logits.astype(F64)), np.argsort(-logits, kind="stable")[:2]
        shares /= shares[chosen].sum() if normalize else shares.sum()
        if extra.get("use_sparse_mixer"):
            rest, shares = logits.astype(F64), np.zeros(EXPERTS)
            for expert in chosen:
                close = rest[expert] - rest <= 0.02 * np.maximum(np.abs(logits), rest[expert])
                shares[expert], rest[expert] = 1 / np.exp(rest - rest[expert])[close].sum(), -np.inf
        total = 0
        for expert in chosen:
            first, *third = (matrix[expert] @ x + bias[expert] for matrix, bias in layers[::2])
            total += shares[expert] * (layers[1][0][expert] @ activation(first, *third or [0]) + layers[1][1][expert])
        return total

    return g, lambda x, logits: np.array([token(*pair) for pair in zip(x, logits, strict=True)]).astype(dtype)


@pytest.mark.parametrize(("dtype", "form", "normalize"), [(F16, "interleaved", 1), (F32, "third", 0), (F32, "relu", 1)])
def test_dense(dtype, form, normalize):
    g, reference = mixture(dtype, form, normalize)
    check(g, *TOKENS, reference=reference)


@pytest.mark.parametrize(
    ("dtype", "form", "bits", "block", "zero_points"),
    [
        (F16, "interleaved", 4, 32, None),
        (F32, "halves", 8, None, None),
        (F16, "third", 4, 16, "packed"),
        (F16, "relu", 2, None, None),
        pytest.param(F16, "geglu", 4, 32, None, marks=pytest.mark.full),
    ],
)
def test_quantized(dtype, form, bits, block, zero_points):
    g, reference = mixture(dtype, form, bits=bits, block=block, zero_points=zero_points)
    check(g, *TOKENS, reference=reference)


@pytest.mark.parametrize(
    ("dtype", "form"),
    [
        (F16, {"quant_type": "fp4"}),
        pytest.param(F32, {"quant_type": "fp4"}, marks=pytest.mark.full),
        pytest.param(F16, {"quant_type": "nvfp4"}, marks=pytest.mark.full),
        pytest.param(F16, {"quant_type": "nvfp4", "weights_prepacked": 1}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_four_bit_floats(dtype, form):
    g, reference = mixture(dtype, "interleaved", bits=4, block=None, **form)
    check(g, *TOKENS, reference=reference)


@pytest.mark.simulator
@pytest.mark.full
def test_mxfp4_moves_no_more_bytes_than_int4():
    def read(**form):
        g, reference = mixture(F16, "interleaved", bits=4, **form)
        launches = check(g, {"tokens": 1}, reference=reference).launches
        return [(launch["kernel"].split("_")[0], launch["bytes"]["global_read"]) for launch in launches]

    assert read(block=None, quant_type="fp4") == read(block=32)


@pytest.mark.parametrize("bits", [None, 4])
def test_the_cpu_provider_agrees(bits):
    check(mixture(F32, "interleaved", bits=bits)[0], *TOKENS)


def test_ties_zeros_and_infinities_among_the_logits():
    g, reference = mixture(F32, "relu")
    logits = np.random.default_rng(0).choice([-np.inf, -1, -0.0, 0.0, 1e-30, 2], (40, EXPERTS))
    logits[:, -1] = -1
    check(g, {"tokens": 40, "logits": logits}, {"tokens": 3, "logits": logits[:3]}, reference=reference)


def test_the_sparse_mixer():
    """Logits within a few hundredths of each other share the weight."""
    g, reference = mixture(F32, "third", normalize=0, use_sparse_mixer=1)
    logits = np.random.default_rng(0).normal(1, 0.03, (30, EXPERTS)) * np.linspace(-5, 5, 30)[:, None]
    check(g, {"tokens": 30, "logits": logits}, {"tokens": 1}, reference=reference)


def test_nan_logits_give_nan_for_their_token_alone():
    g, reference = mixture(F16, "interleaved", bits=4)
    session, inputs = provider_session(g), random_inputs(g, {"tokens": 20})
    clean = session.run(None, inputs)[0]
    spoiled = inputs["logits"].copy()
    spoiled[3], spoiled[7, 2] = np.nan, np.nan
    result = session.run(None, inputs | {"logits": spoiled})[0]
    assert np.isnan(result[[3, 7]]).all()
    np.testing.assert_array_equal(np.delete(result, [3, 7], 0), np.delete(clean, [3, 7], 0))
    check(g, {"tokens": 20}, reference=reference)


def test_experts_that_no_token_chooses_do_not_matter():
    g, reference = mixture(F16, "relu")
    weights = next(tensor for tensor in g.proto.initializer if list(tensor.dims) == [EXPERTS, INNER, HIDDEN])
    weights.raw_data = np.full((INNER, HIDDEN), np.nan, F16).tobytes() + weights.raw_data[2 * INNER * HIDDEN :]
    logits = np.random.default_rng(0).standard_normal((20, EXPERTS)) - 50 * (np.arange(EXPERTS) == 0)
    check(g, {"tokens": 20, "logits": logits}, reference=reference)


@pytest.mark.parametrize("normalize", [0, 1])
def test_weights_apart_from_the_logits(normalize):
    g = mixture(F32, "interleaved", normalize, bits=4)[0]
    g.proto.node[-1].input.extend(["", g.input(F32, ["tokens", EXPERTS], (0.1, 1))])
    check(g, *TOKENS)


def repacked(g, pack):
    for tensor in g.proto.initializer:
        if tensor.data_type == tensor.UINT8:
            tensor.CopyFrom(onnx.numpy_helper.from_array(pack(onnx.numpy_helper.to_array(tensor)), tensor.name))
    return g


def for_cuda(g, bits):
    return repacked(g, lambda x: packed_for_cuda(x, bits).reshape(EXPERTS, x.shape[2] * 8 // bits, -1))


# With a hidden size of 64 the second layer is square, and with 128 the first.
@pytest.mark.parametrize(("bits", "block", "hidden"), [(4, 32, 64), (8, None, 128)])
def test_weights_packed_for_cuda(bits, block, hidden):
    g, reference = mixture(F16, "interleaved", bits=bits, block=block, hidden=hidden)
    check(for_cuda(g, bits), {"tokens": 1}, {"tokens": 20}, reference=reference)


@pytest.mark.full
def test_square_matrices_are_packed_only_if_that_is_stated():
    """Their shapes cannot show it."""
    g, reference = mixture(F16, "relu", bits=4, hidden=INNER, weights_prepacked=1)
    check(for_cuda(g, 4), {"tokens": 3}, reference=reference)
    check(mixture(F32, "relu", bits=4, hidden=INNER)[0], {"tokens": 3})


def test_the_cpu_provider_reads_that_packing_alike_when_it_is_stated():
    check(for_cuda(mixture(F32, "interleaved", bits=4, hidden=192, weights_prepacked=1)[0], 4), {"tokens": 3})


@pytest.mark.parametrize(
    ("extra", "is_transposed", "message"),
    [
        ({}, True, "qmoe_weights_prepacked=0"),
        ({"use_sparse_mixer": 1}, False, "would ignore use_sparse_mixer"),
        ({"quant_type": "fp4"}, False, "would read its weights as integers"),
    ],
)
def test_what_the_cpu_provider_would_get_wrong_fails_the_opening(extra, is_transposed, message):
    g = mixture(F16, "interleaved", bits=4, **extra)[0]
    if is_transposed:
        repacked(g, lambda x: x.reshape(EXPERTS, x.shape[2] * 2, -1))
    with pytest.raises(Exception, match=message):
        provider_session(g, fallback=True)


@pytest.mark.simulator
def test_packed_weights_are_rearranged_once():
    def traffic(g, reference):
        return [launch["bytes"] for launch in check(g, {"tokens": 1}, reference=reference).launches]

    g, reference = mixture(F16, "interleaved", bits=4, hidden=64)
    assert traffic(g, reference) == traffic(for_cuda(g, 4), reference)


@pytest.mark.simulator
def test_tiles_that_no_token_fills_are_not_multiplied():
    g, reference = mixture(F16, "interleaved", bits=4)
    # Sixteen tokens that all choose the same two experts fill two tiles, and those that differ begin all six.
    alike, spread = (np.cos(np.arange(EXPERTS) + np.arange(16)[:, None] * step) for step in (0, 1))
    few, many = (check(g, {"tokens": 16, "logits": x}, reference=reference).count("wmma") for x in (alike, spread))
    assert 0 < 3 * few == many


@pytest.mark.simulator
@pytest.mark.full
def test_dense_experts_are_not_copied():
    g, reference = mixture(F16, "interleaved")
    launches = check(g, {"tokens": 1}, reference=reference).launches
    assert sum(launch["bytes"]["global_written"] for launch in launches) < 2 * INNER * HIDDEN
