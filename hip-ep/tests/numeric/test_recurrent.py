"""RNN, GRU and LSTM."""

import numpy as np
import pytest

from harness import F16, F32, I32, Graph, check, provider_session, random_inputs, record_launches
from harness.runs import logged_runs

WIDTH = 5
GATES_AND_STATES = {"RNN": (1, 1), "GRU": (3, 1), "LSTM": (4, 2)}
BOTH = {"direction": "bidirectional"}
CASES = [
    {"steps": 7, "batch": 4, "lengths": [7, 3, 0, 1]},
    {"steps": 1, "batch": 1, "lengths": [1]},
    {"steps": 3, "batch": 6, "lengths": [3, 2, 1, 0, 3, 2]},
]
LAYERS = [
    ("RNN", F32, {"direction": "reverse", "activations": ["LeakyRelu"], "activation_alpha": [0.3]}),
    ("GRU", F32, BOTH),
    ("GRU", F16, {"linear_before_reset": 1}),
    ("LSTM", F32, BOTH),
    ("LSTM", F32, {"clip": 0.8, "input_forget": 1}),
    ("RNN", F32, {**BOTH, "activations": ["Relu", "Tanh"]}),
]


def padded(operator, dtype, settings, hidden):
    """A layer with every optional input and output."""
    g = Graph()
    directions = 2 if settings.get("direction") == "bidirectional" else 1
    gates, states = GATES_AND_STATES[operator]

    def weight(*shape):
        return g.weight(dtype, [directions, *shape], (-1.7 / hidden**0.5, 1.7 / hidden**0.5))

    inputs = [g.input(dtype, ["steps", "batch", WIDTH]), weight(gates * hidden, WIDTH), weight(gates * hidden, hidden)]
    inputs += [weight(2 * gates * hidden), g.input(I32, ["batch"], name="lengths")]
    inputs += [g.input(dtype, [directions, "batch", hidden]) for _ in range(states)]
    inputs += [weight(3 * hidden)] if operator == "LSTM" else []
    return g.output(*g.op(operator, *inputs, hidden_size=hidden, outputs=1 + states, **settings))


def bare(operator, hidden, batch, **settings):
    g = Graph()
    gates, _ = GATES_AND_STATES[operator]
    weights = [g.weight(F32, [2, gates * hidden, size], (-(size**-0.5), size**-0.5)) for size in (WIDTH, hidden)]
    x = g.input(F32, ["steps", batch, WIDTH])
    return g.output(g.op(operator, x, *weights, hidden_size=hidden, **BOTH, **settings))


def kernels(result):
    return [launch["kernel"].rsplit("_", 1)[0] for launch in result.launches]


@pytest.mark.parametrize(("operator", "dtype", "settings"), LAYERS)
def test_padded_sequences(operator, dtype, settings):
    check(padded(operator, dtype, settings, 12), *CASES)


def test_a_wide_state_goes_step_by_step_or_in_a_large_batch_through_tiles():
    large = {"steps": 2, "batch": 67, "lengths": np.arange(67) % 3}
    check(padded("GRU", F32, BOTH, 290), CASES[1], CASES[2], large)


@pytest.mark.full
@pytest.mark.parametrize("hidden", [1, 67, 128, 520])
@pytest.mark.parametrize(("operator", "dtype", "settings"), [*LAYERS, ("LSTM", F16, BOTH)])
def test_states_of_any_width(operator, dtype, settings, hidden):
    large = {"steps": 2, "batch": 67, "lengths": np.arange(67) % 3}
    check(padded(operator, dtype, settings, hidden), *CASES, large)


@pytest.mark.simulator
@pytest.mark.parametrize(("operator", "hidden", "has_weights_in_lds"), [("LSTM", 64, False), ("GRU", 152, True)])
def test_a_small_state_takes_one_launch_for_all_steps(operator, hidden, has_weights_in_lds):
    result = check(bare(operator, hidden, 3), {"steps": 9})
    assert kernels(result)[1:] == ["rnn_sequence"]
    assert (result.launches[-1]["lds_size"] > 32 << 10) == has_weights_in_lds


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("operator", "settings", "launches"),
    [
        ("LSTM", {}, 1),
        pytest.param("GRU", {"linear_before_reset": 1}, 1, marks=pytest.mark.full),
        pytest.param("GRU", {}, 2, marks=pytest.mark.full),
    ],
)
def test_the_steps_of_a_wide_state_replay_as_one_graph(operator, settings, launches, monkeypatch, capfd):
    """Both lengths are rounded up to 20 steps, so that one graph serves them."""
    monkeypatch.setenv("HIPDNN_EP_DEBUG", "1")
    result = check(bare(operator, 256, 1, **settings), {"steps": 20}, {"steps": 20}, {"steps": 19})
    assert kernels(result)[1:] == ["rnn_step"] * 20 * launches
    last = logged_runs(capfd.readouterr().err)[-1]
    assert (last["launched"], last["recorded"], last["replayed"]) == (0, 0, 1)


@pytest.mark.full
@pytest.mark.simulator
def test_a_very_long_sequence_takes_a_few_launches():
    result = check(bare("GRU", 8, 2), {"steps": 4096}, {"steps": 8200})
    assert kernels(result)[1:] == ["rnn_sequence"] * 3


@pytest.mark.full
@pytest.mark.parametrize("hidden", [12, 200])
def test_computed_weights_and_the_last_state_alone(hidden):
    g = Graph()
    weights = [g.Tanh(g.input(F32, [1, 4 * hidden, size], (-0.1, 0.1))) for size in (WIDTH, hidden)]
    _, _, cell = g.LSTM(g.input(F32, [5, 2, WIDTH]), *weights, hidden_size=hidden, outputs=3)
    check(g.output(cell))


@pytest.mark.full
@pytest.mark.parametrize("hidden", [12, 300])
def test_no_steps_leave_the_first_state(hidden):
    g = Graph()
    weights = [g.weight(F32, [1, 3 * hidden, size]) for size in (WIDTH, hidden)]
    x, first = g.input(F32, ["steps", 2, WIDTH]), g.input(F32, [1, 2, hidden])
    g.output(*g.GRU(x, *weights, None, None, first, hidden_size=hidden, outputs=2))
    check(g, {"steps": 0}, reference=lambda _, first: [np.zeros((0, 1, 2, hidden), F32), first])


@pytest.mark.full
def test_a_layer_of_constants():
    g = Graph()
    weights = [g.weight(F32, [1, 6, size]) for size in (WIDTH, 6)]
    y = g.RNN(g.weight(F32, [4, 2, WIDTH]), *weights, hidden_size=6)
    check(g.output(g.Add(y, g.input(F32, [6]))), optimize=False)


@pytest.mark.full
@pytest.mark.simulator
def test_each_step_of_a_long_launch_is_divided(monkeypatch):
    model = bare("LSTM", 256, 24)
    whole = kernels(check(model, {"steps": 3})).count("rnn_step")
    monkeypatch.setenv("HIP_EP_LAUNCH_LIMIT_US", "1")
    assert kernels(check(model, {"steps": 3}, {"steps": 3})).count("rnn_step") > whole == 3


@pytest.mark.full
@pytest.mark.simulator
def test_a_time_limit_ends_a_sequence_between_its_steps():
    model = bare("RNN", 512, 1)
    session = provider_session(model, options={"run_timeout_ms": "3000"})
    with record_launches() as launches, pytest.raises(Exception, match="run_timeout_ms"):
        session.run(None, random_inputs(model, {"steps": 20_000}))
    assert 1 < len(launches) < 20_000


@pytest.mark.full
def test_tuning_tries_whole_sequences_and_steps(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("HIP_EP_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.setenv("HIPDNN_EP_DEBUG", "1")
    check(bare("GRU", 32, 2), {"steps": 6}, {"steps": 6}, options={"tune": "1"})
    log = capfd.readouterr().err
    assert "rnn steps<=8" in log and "its results differ" not in log
