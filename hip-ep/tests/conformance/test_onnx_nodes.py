"""ONNX's node tests, with CPU fallback off. Each passes, or is declined for the reason in declined.toml."""

import dataclasses
import tomllib
import zlib
from pathlib import Path

import pytest

from harness import cpu_session, node_cases, provider_session

# Without --full, one case in this many runs.
QUICK_SHARE = 12

LISTS = tomllib.loads(Path(__file__).with_name("declined.toml").read_text("utf-8"))
DECLINED = {name: group["reason"] for group in LISTS["declined"] for name in group["cases"]}
# ONNX computed these outputs in float16, step by step, which uses up most of the tolerance before any provider has
# rounded anything. They are held to the CPU provider's outputs instead, with the same tolerance.
ROUNDED_REFERENCE = {"attention_4d_fp16", "attention_4d_causal_fp16_expanded"}


def load_cases(config):
    return node_cases.load(config.cache.mkdir("onnx-node-cases"))


def pytest_generate_tests(metafunc):
    def parameter(case):
        is_quick = zlib.crc32(case.name.encode()) % QUICK_SHARE == 0
        return pytest.param(case, id=case.name, marks=[] if is_quick else [pytest.mark.full])

    if "case" in metafunc.fixturenames:
        metafunc.parametrize("case", [parameter(case) for case in load_cases(metafunc.config)])


def test_node(case):
    if case.name in ROUNDED_REFERENCE:
        cpu = cpu_session(case.model())
        case = dataclasses.replace(case, runs=[(inputs, cpu.run(None, inputs)) for inputs, _ in case.runs])
    # ONNX Runtime would otherwise fold and fuse some of the nodes away.
    if case.name not in DECLINED:
        case.verify(provider_session(case.model(), optimize=False))
        return
    with pytest.raises(Exception, match="cannot compute node") as declined:
        provider_session(case.model(), optimize=False)
    assert DECLINED[case.name] in str(declined.value)


def test_at_most_one_case_in_twenty_is_declined(pytestconfig):
    names = {case.name for case in load_cases(pytestconfig)}
    assert len(names) > 1300
    assert len(names & DECLINED.keys()) <= 0.05 * len(names)
