"""Random graphs against the CPU. Faults of fusion hide between operators, where no test of one can find them."""

import onnx

from harness import provider_session
from harness.random_graph import CASES, generate
from harness.random_graph.builder import distance

QUICK, FULL = 16, 400


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        option = metafunc.config.getoption
        count = option("--graphs") or (FULL if option("--full") else QUICK)
        metafunc.parametrize("seed", range(option("--first-seed"), option("--first-seed") + count))


def test_random_graph(seed):
    graph = generate(seed)
    model = graph.model()
    print(onnx.printer.to_text(onnx.GraphProto(input=model.graph.input, node=model.graph.node)))
    session = provider_session(model, optimize=False)
    for case in range(CASES):
        for value, actual in zip(graph.outputs, session.run(None, graph.feeds(case)), strict=True):
            expected, where = value.arrays[case], f"{value.name} in case {case}"
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
            assert distance(actual, expected) <= value.tolerance, where
