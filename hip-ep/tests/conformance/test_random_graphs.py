"""Random graphs against the CPU. Faults of fusion hide between operators, where no test of one can find them."""

import itertools
import json
import re

import onnx
import pytest

from harness import provider_session, record_launches, run_tool
from harness.random_graph import CASES, GENERAL_MOVES, MOVES, generate
from harness.random_graph.builder import distance

QUICK, FULL = len(MOVES), 400


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        option = metafunc.config.getoption
        count = option("--graphs") or (FULL if option("--full") else QUICK)
        metafunc.parametrize("seed", range(option("--first-seed"), option("--first-seed") + count))


def compare(graph):
    model = graph.model()
    print(onnx.printer.to_text(onnx.GraphProto(input=model.graph.input, node=model.graph.node)))
    session = provider_session(model, optimize=False)
    for case in range(CASES):
        for value, actual in zip(graph.outputs, session.run(None, graph.feeds(case)), strict=True):
            expected, where = value.arrays[case], f"{value.name} in case {case}"
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
            assert distance(actual, expected) <= value.tolerance, where


def test_random_graph(seed):
    compare(generate(seed))


@pytest.mark.parametrize("rare", [4413, 4909], ids=["attention", "grouped convolution"])
def test_a_shared_offset_that_is_computed_in_the_vector_unit(rare):
    compare(generate(rare, GENERAL_MOVES))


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
    "a pair of products interleaves": r'hip\.contract"[^\n]*-> \(',
    "a quantised pair interleaves": r'hip\.quantized_contract"[^\n]*-> \(',
    "a quantised product has an epilogue": r"hip\.quantized_contract.*hip\.map",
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
    "hip-split-depth",
]
# The products that stand side by side in one, after the pass that merges them.
FAMILIES = {"three products merge": "hip.contract", "three quantised products merge": "hip.quantized_contract"}
# What only a kernel's source shows.
SPELLINGS = {"a product absorbs a normalisation": "DEVICE void first(", "erf takes its sum": "= erf_plus_one("}


def rules_that_fire(seed, folder):
    graph, model = generate(seed), folder / f"{seed}.onnx"
    onnx.save(graph.model(), model)
    options = {"dump_compiler_mlir": "1", "dump_dir": str(folder / str(seed))}
    session = provider_session(model, optimize=False, options=options, config={"ep.context_enable": "1"})
    dumps = [(path.name.split(".")[-2], path.read_text("utf-8")) for path in sorted(folder.glob(f"{seed}/morphizen.*"))]
    changes = {name: (before, after) for (_, before), (name, after) in itertools.pairwise(dumps) if before != after}
    kernels = KERNEL.findall(dumps[-1][1])
    fired = {rule for rule, sign in RULES.items() if any(re.search(sign, text, re.DOTALL) for text in kernels)}

    # A pair keeps both its results, and a family only one.
    before, after = changes.get("hip-merge-siblings", ("", ""))
    for rule, operator in FAMILIES.items():
        results = (re.findall(rf'"{operator}"[^\n]*-> ([^\n]*)', text) for text in (before, after))
        old, new = ("".join(types).count("tensor") for types in results)
        fired |= {rule} if new < old else set()

    with record_launches() as launches:
        for case in range(CASES):
            session.run(None, graph.feeds(case))
    sources = kernel_sources(folder / f"{seed}_ctx.onnx")
    ran = "".join(sources[launch["kernel"]] for launch in launches)
    return fired | changes.keys() | {rule for rule, sign in SPELLINGS.items() if sign in ran}


def kernel_sources(context):
    report = json.loads(run_tool("hip-inspect", context, "--json", "--source").stdout)
    return {kernel["name"]: kernel["source"] for kernel in report["targets"][0]["kernels"]}


@pytest.mark.simulator
def test_every_rule_fires_in_the_quick_graphs(tmp_path):
    fired = set().union(*(rules_that_fire(seed, tmp_path) for seed in range(QUICK)))
    assert {*RULES, *PASSES, *FAMILIES, *SPELLINGS} - fired == set()
