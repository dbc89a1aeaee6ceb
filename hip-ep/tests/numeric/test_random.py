"""Random operators: their distributions, and when they repeat."""

import math

import numpy as np

from harness import F16, F32, Graph, provider_session

COUNT = 40_000
# Five standard errors of the mean of that many numbers whose deviation is 1.
SLACK = 5 / math.sqrt(COUNT)


def test_distributions():
    g = Graph()
    x = g.input(F32, ["n"], name="x")
    g.output(
        g.RandomUniformLike(x, low=-1.0, high=3.0, seed=1.0),
        g.RandomNormal(shape=[COUNT], mean=2.0, scale=3.0, seed=2.0),
    )
    g.output(g.RandomUniform(shape=[COUNT], dtype=F16, seed=3.0), g.Bernoulli(x, seed=4.0))
    g.output(g.Multinomial(g.Log([[1.0, 0.0, 3.0, 4.0]]), sample_size=COUNT, seed=5.0))
    g.output(*g.Dropout(x, 0.25, np.array(True), seed=6, outputs=2))
    chances = np.full(COUNT, 0.3, F32)
    uniform, normal, halves, coins, classes, dropped, kept = provider_session(g, optimize=False).run(
        None, {"x": chances}
    )

    def assert_shares(events, shares):
        np.testing.assert_allclose([event.mean() for event in events], shares, atol=SLACK / 2)

    assert_shares([uniform < edge for edge in [-1, 0, 1, 2.5, 3]], [0, 0.25, 0.5, 0.875, 1])
    deviations = [-2, -1, 0, 0.5, 2]
    assert_shares([normal < 2 + 3 * z for z in deviations], [(1 + math.erf(z / math.sqrt(2))) / 2 for z in deviations])
    assert_shares([halves < 0.5, coins == 1, coins == 0, kept], [0.5, 0.3, 0.7, 0.75])
    assert_shares([classes == number for number in range(4)], [0.125, 0, 0.375, 0.5])
    assert halves.max() < 1
    assert 1 not in classes
    np.testing.assert_allclose(dropped, kept * chances / 0.75, rtol=1e-6)
    assert abs(np.corrcoef(uniform[1:], uniform[:-1])[0, 1]) < SLACK


def test_only_a_seed_repeats_and_only_in_another_session():
    g = Graph()
    g.output(g.RandomNormal(shape=[64], seed=7.0), g.RandomNormal(shape=[64]), g.RandomNormal(shape=[64]))
    first, second = (
        [session.run(None, {}) for _ in range(4)] for session in (provider_session(g), provider_session(g))
    )
    np.testing.assert_array_equal([run[0] for run in first], [run[0] for run in second])
    different = [output for run in first for output in run] + [output for run in second for output in run[1:]]
    assert len({output.tobytes() for output in different}) == len(different)


def test_each_turn_of_a_loop_draws_anew():
    g = Graph()
    body = g.subgraph()
    _, going = body.input(np.int64, []), body.input(np.bool_, [])
    body.output(body.Identity(going), body.RandomUniform(shape=[8], seed=1.0))
    (rows,) = provider_session(g.output(g.Loop(5, np.array(True), body=body))).run(None, {})
    assert len(np.unique(rows)) == 40
