"""Linear attention and the causal convolution before it."""

import numpy as np
import onnxruntime as ort
import pytest

from harness import F16, F32, Graph, assert_close, check, cpu_session, provider_session, random_inputs

DOMAINS = ["", "com.microsoft"]
LENGTHS = [{"n": 1}, {"n": 2}, {"n": 37}]


def attention(dtype, rule="gated_delta", heads=(4, 4), depth=16, past=True, per_key=False, domain="com.microsoft"):
    g, (query_heads, state_heads) = Graph(opset=21 if domain else 27), heads
    small = (-(depth**-0.5), depth**-0.5)
    inputs = [
        g.input(dtype, [2, "n", query_heads * depth]),
        g.input(dtype, [2, "n", min(heads) * depth], small),
        g.input(dtype, [2, "n", state_heads * 24]),
        g.input(dtype, [2, state_heads, depth, 24], name="past") if past else None,
        g.input(dtype, [2, "n", state_heads * (depth if per_key else 1)], (-1, 0)) if "gated" in rule else None,
        g.input(dtype, [2, "n", state_heads], (0, 1)) if "delta" in rule else None,
    ]
    sizes = {"q_num_heads": query_heads, "kv_num_heads": state_heads}
    return g.output(*g.LinearAttention(*inputs, update_rule=rule, outputs=2, domain=domain, **sizes))


def convolution(dtype, domain="com.microsoft", past=True, **attributes):
    g = Graph(opset=21 if domain else 27)
    inputs = [g.input(dtype, [2, 40, "n"]), g.weight(dtype, [40, 1, 4]), g.weight(dtype, [40])]
    inputs.append(g.input(dtype, [2, 40, 3], name="past") if past else None)
    return g.output(*g.CausalConvWithState(*inputs, outputs=2, domain=domain, **attributes))


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(
    "form",
    [
        {"heads": (2, 4), "depth": 128},
        {"heads": (6, 2), "rule": "gated", "per_key": True, "depth": 10},
        {"rule": "delta", "past": False},
        {"rule": "linear", "domain": ""},
        {"heads": (4, 2), "domain": ""},
    ],
    ids=str,
)
def test_linear_attention(dtype, form):
    check(attention(dtype, **form), *LENGTHS)


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("domain", DOMAINS)
@pytest.mark.parametrize(("past", "activation"), [(True, "silu"), (False, "none")])
def test_causal_convolution(dtype, domain, past, activation):
    check(convolution(dtype, domain, past, activation=activation), *LENGTHS)


@pytest.mark.parametrize("build", [attention, convolution])
def test_a_state_may_be_bound_as_its_own_result(build):
    g = build(F32)
    session, inputs = provider_session(g), random_inputs(g, {"n": 1})
    binding, state = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(inputs["past"], "gpu", 0, 0x1002)
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    binding.bind_ortvalue_input("past", state)
    binding.bind_output(session.get_outputs()[0].name)
    binding.bind_ortvalue_output(session.get_outputs()[1].name, state)
    session.run_with_iobinding(binding)
    for actual, expected in zip(binding.copy_outputs_to_cpu(), cpu_session(g).run(None, inputs), strict=True):
        assert_close(actual, np.asarray(expected))


@pytest.mark.parametrize("dtype", [F16, F32])
def test_gates(dtype):
    g, microsoft = Graph(), {"domain": "com.microsoft"}
    x, y, scale = g.input(dtype, [2, "n", 48]), g.input(dtype, [2, "n", 48]), g.weight(dtype, [16])
    g.output(*g.LinearAttentionGate(x, g.weight(F32, [48]), g.weight(F32, [48]), y, outputs=2, **microsoft))
    g.output(g.GatedRMSNorm(x, scale, y, **microsoft), g.GatedAdd(x, y, g.input(dtype, [2, "n", 1]), **microsoft))
    g.output(g.GatedRMSNorm(x, scale, y, activation="sigmoid", epsilon=0.1, **microsoft))
    check(g, *LENGTHS)
