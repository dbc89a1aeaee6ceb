"""The attention operators, rotary embeddings and KV caches."""

import numpy as np
import pytest

from harness import BOOL, F16, F32, I32, I64, Graph, check

MICROSOFT = {"domain": "com.microsoft"}


@pytest.mark.parametrize(("depth", "width"), [(8, 8), (32, 24), (64, 64), (80, 80), (128, 128), (256, 256), (20, 36)])
@pytest.mark.parametrize("causal", [0, 1])
def test_head_sizes(depth, width, causal):
    g = Graph(opset=23)
    q, k, v = g.input(F16, [2, 4, "m", depth]), g.input(F16, [2, 2, "n", depth]), g.input(F16, [2, 2, "n", width])
    g.output(g.Attention(q, k, v, is_causal=causal))
    check(g, {"m": 70, "n": 70}, {"m": 3, "n": 150}, {"m": 1, "n": 1})


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("mask", [BOOL, None])
def test_masks_softcap_and_a_past(dtype, mask):
    g = Graph(opset=23)
    q, k, v = g.input(dtype, [2, 5, 128]), g.input(dtype, [2, 5, 64]), g.input(dtype, [2, 5, 64])
    past = [g.input(dtype, [2, 2, 200, 32]) for _ in range(2)]
    attributes = {"q_num_heads": 4, "kv_num_heads": 2, "softcap": 3.0, "scale": 0.3, "is_causal": 1}
    g.output(*g.Attention(q, k, v, g.input(mask or dtype, [5, 205]), *past, outputs=3, **attributes))
    check(g)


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
