"""Repeated and failing runs."""

import re

import numpy as np
import pytest

from harness import F32, I64, Graph, assert_close, check, cpu_session, provider_session, random_inputs
from harness.samples import perceptron


def counters(capfd, name):
    return [int(count) for count in re.findall(rf"\] run \d+:.* {name}=(\d+)", capfd.readouterr().err)]


def test_a_shape_that_recurs_is_replayed(monkeypatch, capfd):
    monkeypatch.setenv("HIPDNN_EP_DEBUG", "1")
    check(perceptron(), *({"n": n} for n in [5, 5, 5, 2, 5]))
    assert counters(capfd, "replayed")[:3] == [0, 1, 1]
    check(perceptron(), *[{"n": 5}] * 3, options={"graph_replay": "0"})
    assert counters(capfd, "replayed") == [0, 0, 0]


@pytest.mark.simulator
def test_the_device_sees_the_graph():
    launches = check(perceptron(), *[{"n": 5}] * 3).launches
    assert [launch["graph"] for launch in launches] == [True, True]


def test_a_growing_size_shares_graphs(monkeypatch, capfd):
    monkeypatch.setenv("HIPDNN_EP_DEBUG", "1")
    check(perceptron(), *({"n": n} for n in range(100, 140)))
    assert sum(counters(capfd, "replayed")) >= 35


def test_more_shapes_than_graphs_are_kept():
    g = Graph()
    x = g.input(F32, ["rows", "columns"])
    g.output(g.Sub(x, g.ReduceMean(g.Softmax(x, axis=1), [0])))
    sizes = [
        {"rows": rows, "columns": columns}
        for rows in (150, 1, 9, 20, 33, 70, 99)
        for columns in (3, 40, 70, 130, 200, 300)
    ]
    check(g, *(size for size in sizes + sizes[:3] for _ in range(2)))


def test_a_bad_index_fails_one_run():
    g = Graph()
    table = np.arange(20, dtype=F32).reshape(5, 4)
    session = provider_session(g.output(g.Gather(g.const(table), g.input(I64, [2], name="i"))))
    for _ in range(3):
        with pytest.raises(Exception, match="an index is out of range"):
            session.run(None, {"i": np.array([1, 5])})
        np.testing.assert_array_equal(session.run(None, {"i": np.array([1, -1])})[0], table[[1, -1]])


def test_inconsistent_shapes_fail_one_run():
    g = Graph()
    g.output(g.MatMul(g.input(F32, [2, "k"], name="a"), g.input(F32, ["j", 2], name="b")))
    session = provider_session(g)
    with pytest.raises(Exception, match=r"input '[ab]' has shape .* but its dimension \d must be [34], as dimension"):
        session.run(None, {"a": np.ones((2, 3), F32), "b": np.ones((4, 2), F32)})
    assert (session.run(None, {"a": np.ones((2, 3), F32), "b": np.ones((3, 2), F32)})[0] == 3).all()


def test_a_failed_check_is_not_remembered_as_passed():
    g = Graph()
    session = provider_session(g.output(g.Add(g.input(F32, ["n"], name="a"), g.input(F32, ["m"], name="b"))))
    for _ in range(2):
        assert session.run(None, {"a": np.ones(3, F32), "b": np.ones(1, F32)})[0].tolist() == [2, 2, 2]
        for _ in range(2):
            with pytest.raises(Exception, match="broadcast"):
                session.run(None, {"a": np.ones(3, F32), "b": np.ones(2, F32)})


@pytest.mark.simulator
@pytest.mark.parametrize("call", ["hipMemcpyAsync", "hipModuleLaunchKernel", "hipStreamSynchronize", "hipGraphLaunch"])
def test_a_failed_driver_call_fails_one_run(call, monkeypatch):
    model = perceptron()
    inputs = random_inputs(model, {"n": 6})
    session, expected = provider_session(model), cpu_session(model).run(None, inputs)[0]
    for nth in (1, 2):
        monkeypatch.setenv("HIP_EP_SIM_FAIL", f"{call}:{nth}")
        errors = []
        for _ in range(4):
            try:
                assert_close(session.run(None, inputs)[0], expected)
            except Exception as error:
                errors.append(str(error))
        assert len(errors) == 1 and f"{call} failed" in errors[0]
        monkeypatch.delenv("HIP_EP_SIM_FAIL")
        session = provider_session(model)
