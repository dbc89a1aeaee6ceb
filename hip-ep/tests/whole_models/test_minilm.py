"""all-MiniLM-L6-v2, as published: right results, one compilation, and its spelled-out operators fused."""

import re
from collections import Counter

import numpy as np
import onnx
import pytest

from harness import check, model_path, run_tool

LAYERS = 6


def tokens(batch, length):
    rng = np.random.default_rng([batch, length])
    filled = np.maximum(length - 3 * np.arange(batch), 1)
    return {
        "input_ids": rng.integers(0, 30522, (batch, length)),
        "attention_mask": np.arange(length) < filled[:, None],
        "token_type_ids": rng.integers(0, 2, (batch, length)),
    }


def test_matches_the_cpu():
    check(model_path("minilm"), tokens(1, 128), tokens(3, 11), tokens(1, 1), tolerance=1e-4)


def test_other_shapes_compile_nothing(tmp_path):
    def run(batch, length, status=0, **env):
        sizes = f"batch_size:{batch},sequence_length:{length}"
        env["HIP_EP_CACHE_DIR"] = str(tmp_path)
        return run_tool("hip-onnx-runner", "-m", model_path("minilm"), "-f", sizes, "-L", env=env, status=status)

    # The switch does stop a compilation.
    assert "HIP_EP_FORBID_COMPILE" in run(1, 8, status=1, HIP_EP_FORBID_COMPILE="1").stderr
    run(1, 8)
    cached = sorted(tmp_path.rglob("*"))
    for batch, length in [(2, 5), (1, 67)]:
        run(batch, length, HIP_EP_FORBID_COMPILE="1")
    assert sorted(tmp_path.rglob("*")) == cached


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """For each kernel of the fused graph, how often it holds each primitive, and the ONNX nodes they came from."""
    folder = tmp_path_factory.mktemp("dump")
    arguments = ["-m", model_path("minilm"), "--no-run", "--dump-compiler-mlir", "--mlir-dump-dir", folder]
    run_tool("hip-onnx-runner", *arguments)
    (fused,) = folder.glob("morphizen.*hip-fuse.mlir")
    (folder / "mlir_bytecode_dump.mlir").unlink()
    bodies = re.findall(r'"hip\.kernel"\(.*?\n(.*?)"hip\.yield"', fused.read_text(), re.DOTALL)
    return [
        (
            Counter(re.findall(r'"hip\.(\w+)"', body) + re.findall(r'fn = "(\w+)"', body)),
            set(re.findall(r'loc\("(.*?)"\)', body)),
        )
        for body in bodies
    ]


def test_layer_norm_gelu_and_softmax_each_lie_in_one_kernel(kernels):
    groups = {}
    for node in onnx.load(model_path("minilm")).graph.node:
        group = re.match(r".*/(LayerNorm|intermediate_act_fn|Softmax)", node.name)
        if group and node.op_type != "Constant":
            groups.setdefault(group[0], set()).add(node.name)
    assert len(groups) == (2 * LAYERS + 1) + LAYERS + LAYERS
    for name, nodes in groups.items():
        assert sum(1 for _, sources in kernels if sources & nodes) == 1, name


def test_no_kernel_only_moves_data(kernels):
    moves = {"reshape", "transpose", "view", "refine", "materialize"}
    layout_nodes = {
        node.name for node in onnx.load(model_path("minilm")).graph.node if node.op_type in ("Reshape", "Transpose")
    }
    assert any(sources & layout_nodes for _, sources in kernels)
    for primitives, sources in kernels:
        assert not (sources & layout_nodes and primitives.keys() <= moves), sources
