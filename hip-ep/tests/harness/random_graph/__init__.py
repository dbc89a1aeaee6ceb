"""Seeded random graphs, with the outputs that ONNX Runtime's CPU provider gives for a few sets of sizes."""

import contextlib

from harness.random_graph.builder import CASES, Builder, RejectedError, Value
from harness.random_graph.layers import LAYER_MOVES
from harness.random_graph.moves import GENERAL_MOVES, Move

__all__ = ["CASES", "GENERAL_MOVES", "MOVES", "Builder", "Value", "generate"]

MOVES = GENERAL_MOVES | LAYER_MOVES
FEWEST_NODES, MOST_NODES = 10, 60


def generate(seed: int, among: dict[Move, float] = MOVES) -> Builder:
    b = Builder(seed)
    moves, weights = list(among), [weight * b.random.choice([0, 1, 1, 1, 3]) + 0.01 for weight in among.values()]
    # Each graph favours one move, so that a few graphs in a row have them all.
    weights[seed % len(moves)] += sum(weights) / 4
    wanted = b.random.randint(FEWEST_NODES, MOST_NODES)
    while len(b.nodes) < wanted:
        with contextlib.suppress(RejectedError), b.attempt(MOST_NODES):
            b.random.choices(moves, weights)[0](b, b.pick())
    b.choose_outputs()
    return b
