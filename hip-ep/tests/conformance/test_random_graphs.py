"""Random graphs against the CPU. Faults of fusion hide between operators, where no test of one can find them."""

import itertools
import re

import onnx

from harness import provider_session
from harness.random_graph import CASES, MOVES, generate
from harness.random_graph.builder import distance

QUICK, FULL = len(MOVES), 400
# In their attention and their grouped convolution, an offset that all threads share is computed in the vector unit.
RARE = [4413, 4909]


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        option = metafunc.config.getoption
        count = option("--graphs") or (FULL if option("--full") else QUICK)
        seeds = range(option("--first-seed"), option("--first-seed") + count)
        metafunc.parametrize("seed", seeds if option("--graphs") else [*seeds, *RARE])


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


KERNEL = re.compile(r'"hip\.kernel"\(.*?\n\s*\}\) \{kind = [^\n]*', re.DOTALL)
# Each rule of fusion, with what it leaves in a kernel's text.
RULES = {
    "maps share a pointwise kernel": r'hip\.map.*hip\.map.*kind = "pointwise"',
    "a view floats into its user": r"hip\.view.*hip\.map",
    "a join floats into its user": r"hip\.join.*hip\.map",
    "a gather floats into its user": r"hip\.gather.*hip\.map",
    "a reduction has a prologue": r"hip\.map.*hip\.reduce",
    "a reduction has an epilogue": r"hip\.reduce.*hip\.map",
    "reductions share their rows": r"hip\.reduce.*hip\.reduce",
    "a contraction has a prologue": r"hip\.map.*hip\.contract",
    "a contraction has an epilogue": r"hip\.contract.*hip\.map",
    "an epilogue follows a transpose": r"hip\.contract.*hip\.transpose.*hip\.map",
    "a scan takes its neighbours": r"hip\.map.*hip\.scan|hip\.scan.*hip\.map",
    "a scatter is an anchor": r"hip\.scatter",
    "a sort is an anchor": r"hip\.sort",
    "attention is an anchor": r"hip\.attention",
    "a pointwise kernel stores several values": r'kind = "pointwise".*home.*home',
    "a rows kernel stores several values": r'kind = "rows".*home.*home',
    "an anchored kernel stores several values": r'hip\.contract.*kind = "anchored".*home.*home',
    "a buffer is not row-major": r'layouts = \[[^\]]*"i\d \+ \d+\*i\d',
    "a long chain is cut": r"\A(?>.*?hip\.map){125}",
}
PASSES = [
    "canonicalize",
    "cse",
    "dce",
    "hip-form-attention",
    "hip-merge-siblings",
    "hip-split-reductions",
    "hip-pack-weights",
]


def rules_that_fire(seed, folder):
    model = folder / f"{seed}.onnx"
    onnx.save(generate(seed).model(), model)
    provider_session(model, optimize=False, options={"dump_compiler_mlir": "1", "dump_dir": str(folder / str(seed))})
    dumps = [(path.name.split(".")[-2], path.read_text("utf-8")) for path in sorted(folder.glob(f"{seed}/morphizen.*"))]
    changed = {name for (_, before), (name, after) in itertools.pairwise(dumps) if before != after}
    kernels = KERNEL.findall(dumps[-1][1])
    return changed | {rule for rule, sign in RULES.items() if any(re.search(sign, text, re.DOTALL) for text in kernels)}


def test_every_rule_fires_in_the_quick_graphs(tmp_path):
    fired = set().union(*(rules_that_fire(seed, tmp_path) for seed in range(QUICK)))
    assert {*RULES, *PASSES} - fired == set()
