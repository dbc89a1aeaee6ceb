"""Linear attention and the causal convolution before it."""

from contextlib import nullcontext

import numpy as np
import onnxruntime as ort
import pytest

from harness import F16, F32, I32, Graph, assert_close, check, cpu_session, provider_session, random_inputs
from harness.compare import TOLERANCE
from harness.devices import is_simulated
from harness.resources import counted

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


def run_in_place(g, case):
    """Checks a run whose state is bound as its own result, and returns the simulator's totals for it."""
    session, inputs = provider_session(g), random_inputs(g, case)
    binding, state = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(inputs["past"], "gpu", 0, 0x1002)
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    binding.bind_ortvalue_input("past", state)
    binding.bind_output(session.get_outputs()[0].name)
    binding.bind_ortvalue_output(session.get_outputs()[1].name, state)
    with counted() if is_simulated() else nullcontext({}) as totals:
        session.run_with_iobinding(binding)
    for actual, expected in zip(binding.copy_outputs_to_cpu(), cpu_session(g).run(None, inputs), strict=True):
        assert_close(actual, np.asarray(expected))
    return totals


@pytest.mark.parametrize("build", [attention, convolution])
def test_a_state_may_be_bound_as_its_own_result(build):
    run_in_place(build(F32), {"n": 1})


@pytest.mark.simulator
@pytest.mark.parametrize("tokens", [1, 17])
def test_a_bound_state_is_not_copied(tokens):
    state_bytes = 2 * 4 * 128 * 24 * 2
    g = attention(F16, heads=(2, 4), depth=128)
    others = sum(array.nbytes for name, array in random_inputs(g, {"n": tokens}).items() if name != "past")
    assert run_in_place(g, {"n": tokens})["copied_bytes"] < others + state_bytes


@pytest.mark.parametrize("turn", [0, 1])
def test_many_small_states_are_replaced_by_one_kernel(turn):
    g, layers = Graph(), 5
    x, pasts = g.input(F32, ["b", 512, "n"], name="x"), [g.input(F32, ["b", 512, 3]) for _ in range(layers)]
    for past in pasts:
        weights = g.weight(F32, [512, 1, 4])
        x, present = g.CausalConvWithState(x, weights, None, past, outputs=2, domain="com.microsoft")
        g.output(present)
    # The first state is read again after its successor has been computed.
    g.output(g.Add(x, g.ReduceSum(pasts[0], [2])))
    session, inputs = provider_session(g), random_inputs(g, {"b": 2, "n": 1})
    binding, states = (
        session.io_binding(),
        [ort.OrtValue.ortvalue_from_numpy(inputs[it], "gpu", 0, 0x1002) for it in pasts],
    )
    binding.bind_cpu_input("x", inputs["x"])
    for layer, (past, present) in enumerate(zip(pasts, session.get_outputs(), strict=False)):
        binding.bind_ortvalue_input(past, states[layer])
        binding.bind_ortvalue_output(present.name, states[(layer + turn) % layers])
    binding.bind_output(session.get_outputs()[-1].name)
    with counted() if is_simulated() else nullcontext() as totals:
        session.run_with_iobinding(binding)
    for actual, expected in zip(binding.copy_outputs_to_cpu(), cpu_session(g).run(None, inputs), strict=True):
        assert_close(actual, np.asarray(expected))
    assert turn or not totals or totals["copied_bytes"] < inputs[pasts[0]].nbytes


@pytest.mark.parametrize("dtype", [F16, F32])
def test_gates(dtype):
    g, microsoft = Graph(), {"domain": "com.microsoft"}
    x, y, scale = g.input(dtype, [2, "n", 48]), g.input(dtype, [2, "n", 48]), g.weight(dtype, [16])
    g.output(*g.LinearAttentionGate(x, g.weight(F32, [48]), g.weight(F32, [48]), y, outputs=2, **microsoft))
    g.output(g.GatedRMSNorm(x, scale, y, **microsoft), g.GatedAdd(x, y, g.input(dtype, [2, "n", 1]), **microsoft))
    g.output(g.GatedRMSNorm(x, scale, y, activation="sigmoid", epsilon=0.1, **microsoft))
    check(g, *LENGTHS)


def gated_delta_net(dtype, layout="batch", per_key=False, depth=32, past=True, **attributes):
    """The layout is `batch`, or all tokens on one axis: `uniform`, `packed` into one input, or `ragged`."""
    g, rule = Graph(), attributes.get("update_rule", "gated_delta")
    tokens, small = [2, "n"] if layout == "batch" else ["n"], (-(depth**-0.5), depth**-0.5)
    inputs = [g.input(dtype, [*tokens, 2, depth]), g.input(dtype, [*tokens, 2, depth], small, name="keys")]
    inputs += [g.input(dtype, [*tokens, 4, 24]), g.input(I32, [3], name="bounds") if layout == "ragged" else None]
    if layout == "packed":
        del g.proto.input[:]
        inputs = [g.input(dtype, ["n", 4 * depth + 4 * 24]), None, None, None]
    inputs.append(g.input(dtype, [*tokens, 4, *[depth] * per_key], (-1, 0)) if "gated" in rule else None)
    inputs.append(g.input(dtype, [*tokens, 4], (0, 1)) if "delta" in rule else None)
    inputs.append(g.input(F32, [2, 4, 24, depth], name="past") if past else None)
    if "gate_activation" in attributes:
        inputs += [g.weight(F32, [4]), g.weight(F32, [4, *[depth] * per_key])]
    return g.output(*g.GatedDeltaNet(*inputs, outputs=2, domain="com.microsoft", **attributes))


FUSED = {"qk_l2_norm": 1, "gate_activation": "qwen", "beta_activation": "sigmoid"}
RAGGED = [{"n": end, "bounds": [0, middle, end]} for middle, end in [(1, 2), (30, 31), (3, 22)]]


@pytest.mark.parametrize(
    ("dtype", "form"),
    [
        (F16, {"depth": 128, **FUSED}),
        (F16, {"layout": "ragged", "depth": 24, **FUSED}),
        (F32, {"layout": "packed", "per_key": True, **FUSED, "gate_activation": "kda", "gate_lower_bound": -2.0}),
        pytest.param(F16, {"layout": "uniform", "update_rule": "gated", "scale": 0.5}, marks=pytest.mark.full),
        pytest.param(F32, {"update_rule": "delta", "depth": 6, "past": False}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_gated_delta_net(dtype, form):
    """The state is always float32, and as exact as the type of the keys."""
    cases = RAGGED if form.get("layout") == "ragged" else [{"n": 2}, {"n": 38}]
    check(gated_delta_net(dtype, **form), *cases, tolerance=TOLERANCE[np.dtype(dtype).name])


def test_keys_of_almost_no_length_are_normalised_as_on_the_cpu():
    keys = np.random.default_rng(0).standard_normal((9, 2, 32)) * np.logspace(-9, -1, 9)[:, None, None]
    check(gated_delta_net(F32, layout="ragged", **FUSED), {"n": 9, "bounds": [0, 4, 9], "keys": keys})


@pytest.mark.parametrize("dtype", [F16, F32])
def test_decays_that_underflow_or_last(dtype):
    """Heads that forget everything at once, almost everything, a little, and nothing."""
    g = attention(dtype)
    decays = np.random.default_rng(0).uniform(0.5, 1, (2, 300, 4)) * [-200, -9, -1e-3, 0]
    decays[:, ::7, 0] = -np.inf
    check(g, {"n": 300, g.proto.input[4].name: decays})


@pytest.mark.simulator
def test_a_prompt_of_halves_goes_through_matrix_cores_even_if_its_keys_repeat():
    g, keys = attention(F16), np.tile(np.random.default_rng(0).choice([-0.25, 0.25], 64), (2, 50, 1))
    assert check(g, {"n": 1}).count("wmma") == 0
    case = {"n": 50, g.proto.input[1].name: keys, g.proto.input[5].name: np.full((2, 50, 4), 0.98)}
    assert check(g, case).count("wmma") > 0


@pytest.mark.parametrize(("dtype", "taps", "dilation"), [(F16, 4, 1), (F32, 6, 2)])
def test_causal_convolution_without_padding(dtype, taps, dilation):
    """The reference is the CPU provider's convolution of each sequence by itself."""
    g, alone, attributes = Graph(), Graph(), {"activation": "silu", "dilation": dilation, "domain": "com.microsoft"}
    weights, bias = (g.rng.standard_normal(shape).astype(dtype) for shape in ([40, 1, taps], [40]))
    x, bounds = g.input(dtype, ["n", 40]), g.input(I32, [3], name="bounds")
    past = g.input(dtype, [2, 40, (taps - 1) * dilation])
    g.output(*g.VarlenCausalConvWithState(x, weights, bounds, bias, past, outputs=2, **attributes))
    x, past = (alone.input(dtype, [1, 40, name], name=name) for name in ("x", "past"))
    cpu = cpu_session(alone.output(*alone.CausalConvWithState(x, weights, bias, past, outputs=2, **attributes)))

    def reference(x, bounds, past):
        parts = zip(np.split(x, bounds[1:-1]), past, strict=True)
        y, present = zip(*(cpu.run(None, {"x": x.T[None], "past": past[None]}) for x, past in parts), strict=True)
        return [np.concatenate(y, 2)[0].T, np.concatenate(present)]

    check(g, *RAGGED, reference=reference)
