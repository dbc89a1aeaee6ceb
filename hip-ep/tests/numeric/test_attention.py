"""The attention operators, rotary embeddings and KV caches."""

import numpy as np
import onnx
import pytest

from harness import (
    BOOL,
    F16,
    F32,
    F64,
    I32,
    I64,
    Graph,
    assert_close,
    check,
    cpu_session,
    provider_session,
    random_inputs,
)
from harness.devices import is_simulated

MICROSOFT = {"domain": "com.microsoft"}


@pytest.mark.parametrize(
    ("depth", "width"), [(8, 8), (32, 24), (64, 64), (80, 80), (128, 128), (256, 256), (72, 200), (20, 36)]
)
@pytest.mark.parametrize("causal", [0, 1])
def test_head_sizes(depth, width, causal):
    g = Graph(opset=23)
    q, k, v = g.input(F16, [2, 4, "m", depth]), g.input(F16, [2, 2, "n", depth]), g.input(F16, [2, 2, "n", width])
    g.output(g.Attention(q, k, v, is_causal=causal))
    result = check(g, {"m": 70, "n": 70}, {"m": 3, "n": 150}, {"m": 1, "n": 1})
    # Two waves share a wide head, which one could not keep in its registers.
    assert width < 256 or not is_simulated() or not result.count("scratch")


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("mask", [BOOL, None])
def test_masks_softcap_and_a_past(dtype, mask):
    g = Graph(opset=23)
    q, k, v = g.input(dtype, [2, 5, 128]), g.input(dtype, [2, 5, 64]), g.input(dtype, [2, 5, 64])
    past = [g.input(dtype, [2, 2, 200, 32]) for _ in range(2)]
    attributes = {"q_num_heads": 4, "kv_num_heads": 2, "softcap": 3.0, "scale": 0.3, "is_causal": 1}
    g.output(*g.Attention(q, k, v, g.input(mask or dtype, [5, 205]), *past, outputs=3, **attributes))
    check(g)


@pytest.mark.parametrize("slope", [0.02, 0.12, 3.0, -0.12])
def test_logits_that_drift_from_tile_to_tile(slope):
    """The running maximum lags by up to a few units, for a different number of tiles in each query."""
    g = Graph(opset=23)
    drift = slope * np.outer(np.linspace(0, 1, 40), np.arange(400))
    g.output(g.Attention(*(g.input(F16, [1, 2, rows, 64]) for rows in (40, 400, 400)), drift.astype(F16)))

    def exact(q, k, v):
        scores = q.astype(F64) @ k.astype(F64).swapaxes(2, 3) / 8 + drift.astype(F16)
        weights = np.exp(scores - scores.max(3, keepdims=True))
        return (weights @ v / weights.sum(3, keepdims=True)).astype(F16)

    check(g, reference=exact)


def test_scores_beyond_the_largest_half():
    g = Graph(opset=23)
    g.output(g.Attention(*(g.input(F16, [1, 1, 20, 64], bounds) for bounds in [(30, 40), (30, 40), None]), scale=1e-3))

    def exact(q, k, v):
        scores = q.astype(F32) @ k.astype(F32).swapaxes(2, 3) * 1e-3
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        return (powers / powers.sum(-1, keepdims=True) @ v).astype(F16)

    check(g, reference=exact)


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("form", ["plain", "causal", "lengths", "mask", "bias", "past", "by head"])
def test_multi_head_attention(dtype, form):
    g = Graph()
    keys = [2, 4, 19, 16] if form == "by head" else [2, 19, 64]
    inputs = [g.input(dtype, [2, 19, 64]), g.input(dtype, keys), g.input(dtype, keys), g.weight(dtype, [192])]
    inputs += {
        "lengths": lambda: [g.input(I32, [2], (1, 20))],
        "mask": lambda: [g.input(I32, [2, 19], (0, 2))],
        "bias": lambda: [None, g.input(dtype, [1, 4, 19, 19])],
        "past": lambda: [None, None, g.input(dtype, [2, 4, 90, 16]), g.input(dtype, [2, 4, 90, 16])],
    }.get(form, list)()
    causal, outputs = int(form in ("causal", "past")), 3 if form == "past" else 1
    results = g.MultiHeadAttention(*inputs, num_heads=4, unidirectional=causal, outputs=outputs, **MICROSOFT)
    g.output(*([results] if outputs == 1 else results))
    check(g)


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("past", [False, True])
def test_attention_with_its_projection(dtype, past):
    g = Graph()
    inputs = [g.input(dtype, [2, 9, 48]), g.weight(dtype, [48, 192], (-0.2, 0.2)), g.weight(dtype, [192])]
    if past:
        g.output(
            *g.Attention(
                *inputs, None, g.input(dtype, [2, 2, 4, 30, 16]), num_heads=4, unidirectional=1, outputs=2, **MICROSOFT
            )
        )
    else:
        g.output(g.Attention(*inputs, g.input(I32, [2], (1, 10)), num_heads=4, **MICROSOFT))
    check(g)


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embeddings(dtype, interleaved):
    g = Graph(opset=23)
    x, heads, positions = g.input(dtype, [2, 5, 96]), g.input(dtype, [2, 3, 5, 32]), g.input(I64, [2, 5], (0, 40))
    full, part = ([g.weight(dtype, [40, pairs]) for _ in range(2)] for pairs in (16, 8))
    partial = {"interleaved": interleaved, "num_heads": 3, "rotary_embedding_dim": 16}
    g.output(
        g.RotaryEmbedding(x, *part, positions, **partial),
        g.RotaryEmbedding(x, positions, *part, **partial, **MICROSOFT),
    )
    g.output(g.RotaryEmbedding(heads, *(g.input(dtype, [2, 5, 16]) for _ in range(2)), interleaved=interleaved))
    g.output(g.RotaryEmbedding(x, g.input(I64, [1], (0, 30)), *full, interleaved=interleaved, **MICROSOFT))
    check(g)


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("layout", [0, 1])
def test_multimodal_rotary_embedding(dtype, layout):
    g = Graph()
    x, positions = g.input(dtype, [2, "n", 192]), g.input(I64, [3, 2, "n"], (0, 40))
    form = {"num_heads": 3, "rotary_embedding_dim": 32, "mrope_section": [7, 5, 4], "mrope_layout": layout}
    g.output(g.MRotaryEmbedding(x, positions, *(g.weight(dtype, [40, 16]) for _ in range(2)), **form, **MICROSOFT))
    check(g, {"n": 5}, {"n": 1})


def plain_attention(q, k, v, bias=0):
    """Of arrays that are `[batch, heads, sequence, size]`, with the heads merged."""
    scores = q.astype(F64) @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]) + bias
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    y = (powers / powers.sum(-1, keepdims=True) @ v).swapaxes(1, 2)
    return y.reshape(*y.shape[:2], -1).astype(q.dtype)


def by_head(x):
    return x.reshape(*x.shape[:2], 4, -1).swapaxes(1, 2)


@pytest.mark.parametrize("dtype", [F16, F32])
def test_packed_inputs(dtype):
    g = Graph()
    qkv, q, kv = g.input(dtype, [2, 19, 4, 3, 16]), g.input(dtype, [2, 5, 64]), g.input(dtype, [2, 70, 4, 2, 16])
    g.output(*(g.MultiHeadAttention(*inputs, num_heads=4, **MICROSOFT) for inputs in ([qkv], [q, kv])))

    def parts(packed):
        return packed.transpose(3, 0, 2, 1, 4)

    check(g, reference=lambda qkv, q, kv: [plain_attention(*parts(qkv)), plain_attention(by_head(q), *parts(kv))])


def test_scores_as_an_output():
    g = Graph()
    inputs = [g.input(F32, [2, 3, 64]), g.input(F32, [2, 30, 64]), g.input(F32, [2, 30, 64])]
    g.output(
        *g.MultiHeadAttention(*inputs, None, None, g.input(F32, [1, 4, 3, 30]), num_heads=4, outputs=4, **MICROSOFT)
    )
    # ONNX Runtime cannot infer it.
    g.proto.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    check(g)


def test_a_mask_of_lengths_and_offsets():
    def masked(size):
        g = Graph()
        inputs = [g.input(F32, [2, 9, 64]) for _ in range(3)]
        mask = g.Slice(g.input(I32, [8], name="mask"), [0], [size])
        return g.output(g.MultiHeadAttention(*inputs, None, mask, num_heads=4, **MICROSOFT))

    check(masked(8), {"mask": [4, 7, 0, 9, 18, 0, 9, 18]}, reference=masked(2))


def shared_cache(dtype, form):
    """The self-attention of Whisper's decoder, and the function that it computes."""
    g = Graph()
    inputs = [*(g.input(dtype, [4, "new", 64]) for _ in range(3)), None]
    inputs += (
        [g.input(I32, [4, "total"], (0, 3)), g.input(dtype, [1, 4, "new", "total"])] if form == "masked" else [None] * 2
    )
    inputs += [g.input(dtype, [4, 4, 448, 16]) for _ in range(2)] + [g.input(I32, [1], name="past")]
    inputs += [g.input(I32, [2, 2, 448], (0, 2))] if form == "beams" else []
    g.output(*g.MultiHeadAttention(*inputs, num_heads=4, unidirectional=1, outputs=3, **MICROSOFT))

    def reference(q, k, v, *rest):
        bias = np.where(rest[0][:, None, None] > 0, 0, -10000) + rest[1] if form == "masked" else 0
        keys, values, (past,), *origins = rest[2:] if form == "masked" else rest
        total, caches = past + q.shape[1], [keys.copy(), values.copy()]
        caches[0][:, :, past:total], caches[1][:, :, past:total] = by_head(k), by_head(v)
        seen = [cache[:, :, :total].copy() for cache in caches]
        for row, step in np.ndindex(4, past if origins else 0):
            for own, cache in zip(seen, caches, strict=True):
                own[row, :, step] = cache[row // 2 * 2 + origins[0][row // 2, row % 2, step], :, step]
        causal = np.where(np.arange(total) <= np.arange(past, total)[:, None], 0, -np.inf)
        return [plain_attention(by_head(q), *seen, bias + causal), *caches]

    return g, reference


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("form", ["plain", "masked", "beams"])
def test_a_shared_cache(dtype, form):
    g, reference = shared_cache(dtype, form)
    steps = [(9, 4), (200, 1), (447, 1)] + ([] if form == "masked" else [(0, 4)])
    cases = [{"past": [past], "new": new} | ({"total": past + new} if form == "masked" else {}) for past, new in steps]
    check(g, *cases, reference=reference)


@pytest.mark.parametrize("past", [448, 2**31 - 1, -1])
def test_a_length_outside_a_shared_cache_fails_that_run_alone(past):
    g, reference = shared_cache(F16, "plain")
    session, inputs = provider_session(g), random_inputs(g, {"past": [30], "new": 1})
    with pytest.raises(Exception, match="out of range"):
        session.run(None, inputs | {"past": np.array([past], I32)})
    assert_close(session.run(None, inputs)[0], reference(*inputs.values())[0])


def test_attention_with_its_projection_and_a_shared_cache():
    def model(capacity, **shared):
        g = Graph()
        inputs = [g.input(F32, [2, 3, 48]), g.weight(F32, [48, 192], (-0.2, 0.2)), g.weight(F32, [192]), None]
        inputs += [g.input(F32, [2, 2, 4, capacity, 16], name="past"), *([None, g.const(30, I32)] if shared else [])]
        return g.output(*g.Attention(*inputs, num_heads=4, unidirectional=1, outputs=2, **shared, **MICROSOFT))

    def reference(x, past):
        y, present = cpu_session(model(30)).run(None, {"input0": x, "past": past[:, :, :, :30]})
        return [y, np.concatenate([present, past[:, :, :, 33:]], 3)]

    check(model(50, past_present_share_buffer=1), reference=reference)


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("dtype", "head", "width"),
    [(F32, 5, 7), (F32, 32, 32), (F32, 64, 64), (F32, 80, 34), (F32, 512, 512), (F16, 512, 320)],
)
def test_attention_in_float32_or_with_wide_heads_stores_no_scores(dtype, head, width):
    g = Graph(opset=23)
    shapes = [("queries", head), ("keys", head), ("keys", width)]
    operands = [g.input(dtype, [1, "heads", *shape]) for shape in shapes]
    g.output(g.Attention(*operands, g.input(dtype, ["queries", "keys"]), is_causal=1))
    many = {"heads": 20 if head <= 80 else 1, "queries": 70, "keys": 70}
    result = check(g, {"heads": 2, "queries": 3, "keys": 130}, {"heads": 1, "queries": 150, "keys": 150}, many)
    assert [launch["kernel"].split("_")[0] for launch in result.launches] == ["attention"]


@pytest.mark.simulator
@pytest.mark.parametrize(("depth", "width"), [(8, 24), (32, 64), (64, 32), (64, 128), (96, 96), (128, 64), (192, 128)])
def test_one_block_of_queries_takes_little_lds(depth, width):
    g = Graph(opset=23)
    shapes = [(3, 5, depth), (1, "keys", depth), (1, "keys", width)]
    g.output(g.Attention(*(g.input(F16, [2, *shape]) for shape in shapes), g.input(F16, [5, "keys"])))
    (launch,) = check(g, {"keys": 1}, {"keys": 16}, {"keys": 77}).launches
    assert launch["lds_size"] <= (16 if depth <= 128 else 24) << 10
