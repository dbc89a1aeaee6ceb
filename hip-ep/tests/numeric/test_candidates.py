"""Every config that a family of kernels lists computes the right result.

`HIP_EP_CANDIDATE=N` has each problem of a model use its candidate N, counted round and round.
"""

import functools
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest

from harness import F16, F32, I8, I32, Graph, check, provider_session, run_tool
from harness.quantize import quantized
from harness.sessions import provider_device

MICROSOFT = {"domain": "com.microsoft"}
# For each test, so that workers share a long list.
SLICES = 4

MODELS = {}
# These have many kernels, and are left to the long tests.
LONG = ["merge", "suppress"]


def model(name, *arguments, cases=({},)):
    def register(grow):
        def make():
            g = Graph(opset=23)
            outputs = grow(g, *arguments)
            return g.output(*([outputs] if isinstance(outputs, str) else outputs))

        MODELS[name] = functools.cache(make), cases
        return grow

    return register


@model("pointwise", F16, [37, 200])
@model("pointwise-dynamic", F32, ["n", 64], cases=[{"n": 1}, {"n": 130}])
def _(g, dtype, shape):
    return g.Tanh(g.Add(g.input(dtype, shape), g.input(dtype, shape[-1:])))


@model("rows", F16, [9, 776], -1)
@model("rows-dynamic", F32, ["n", "m"], -1, cases=[{"n": 3, "m": 1}, {"n": 7, "m": 1031}])
@model("rows-across", F32, [3, 70, 40], 1)
def _(g, dtype, shape, axis):
    return g.Softmax(g.input(dtype, shape), axis=axis)


@model("ordered")
def _(g):
    x = g.input(F32, [3, 700])
    return g.CumSum(g.Abs(x), 1), *g.TopK(x, [5], outputs=2)


@model("merge")
def _(g):
    return g.TopK(g.input(I32, [2, 4500], (0, 900)), [4500], outputs=2)


@model("suppress")
def _(g):
    return g.NonMaxSuppression(g.input(F32, [1, 150, 4]), g.input(F32, [1, 2, 150]), [100], [0.3])


@model("gemm", F16, 264, 200, 264)
@model("gemm-gate", F16, 3, 1064, 24)
@model("gemm-f32", F32, 136, 40, 136)
@model("gemm-dynamic", F16, "n", 72, 40, cases=[{"n": 1}, {"n": 70}])
def _(g, dtype, rows, depth, columns):
    y = g.MatMul(g.input(dtype, [rows, depth]), g.weight(dtype, [depth, columns]))
    return g.Relu(g.Add(y, g.input(dtype, [columns])))


@model("gemm-ragged-batch")
def _(g):
    return g.MatMul(g.Transpose(g.input(F16, [2, 35, 71]), perm=[0, 2, 1]), g.input(F16, [2, 35, 67]))


@model("gemm-integers")
def _(g):
    return g.MatMulInteger(g.input(I8, [70, 48]), g.weight(I8, [48, 40]))


@model("conv-bytes")
def _(g):
    return g.ConvInteger(g.input(I8, [1, 32, 9, 9]), g.weight(I8, [40, 32, 3, 3]), I8(7), pads=[1] * 4)


@model("conv")
def _(g):
    y = g.Relu(g.Conv(g.input(F16, [1, 8, 11, 9]), g.weight(F16, [72, 8, 3, 3], (-0.2, 0.2)), pads=[1] * 4))
    return g.Conv(y, g.weight(F16, [40, 72, 1, 1], (-0.2, 0.2)))


@model("depthwise")
def _(g):
    x, weights = g.input(F16, [2, 8, 19, 13]), g.weight(F16, [8, 1, 3, 3])
    return g.Conv(x, weights, g.weight(F16, [8]), group=8, strides=[1, 2], dilations=[2, 1], pads=[2, 1, 1, 0])


@model("conv-strided")
def _(g):
    x = g.Transpose(g.input(F16, [2, 21, 37, 32]), perm=[0, 3, 1, 2])
    return g.Conv(x, g.weight(F16, [24, 32, 3, 3], (-0.2, 0.2)), pads=[1] * 4, strides=[2, 2])


@model("split-k")
def _(g):
    y = g.MatMul(g.input(F16, [1, 20, 1536]), g.weight(F16, [1536, 40], (-0.1, 0.1)))
    return g.LayerNormalization(g.Add(y, g.input(F16, [1, 20, 40])), g.weight(F16, [40]))


def project(g, x, dtype, depth, columns, bits=4, block=32, zero_points=None):
    words, scales, zeros, _ = quantized(dtype, columns, depth, bits, block, zero_points)
    operands = [words.reshape(columns, depth // block, -1), scales, *([] if zeros is None else [zeros])]
    return g.MatMulNBits(x, *operands, K=depth, N=columns, bits=bits, block_size=block, **MICROSOFT)


@model("gemv", F16, 1, 2048, 72)
@model("gemv-fives", F16, 1, 1280, 24)
@model("gemv-pair", F16, 2, 1088, 41)
@model("gemv-rows-f32", F32, 3, 512, 41, 8, 64, "packed")
@model("skinny", F16, 7, 1088, 41, 8, 64, "packed")
@model("gemm-int4", F16, 70, 256, 136)
def _(g, dtype, rows, depth, columns, *packing):
    return project(g, g.input(dtype, [rows, depth]), dtype, depth, columns, *packing)


@model("gemv-normalised-pair", cases=[{"n": 1}, {"n": 2}, {"n": 19}])
def _(g):
    x = g.RMSNormalization(g.input(F16, [1, "n", 512]), g.weight(F16, [512], (0.1, 0.2)))
    return g.Mul(g.Sigmoid(project(g, x, F16, 512, 64)), project(g, x, F16, 512, 64))


@model("experts", cases=[{"n": 1}, {"n": 40}])
def _(g):
    inputs = [g.input(F32, ["n", 64]), g.input(F32, ["n", 4])]
    for rows in (128, 64):
        inputs += [g.weight(F32, [4, rows, 64], (-0.2, 0.2)), g.weight(F32, [4, rows])]
    return g.MoE(*inputs, k=2, activation_type="swiglu", swiglu_fusion=1, normalize_routing_weights=1, **MICROSOFT)


@model("attention", F16, 64, False)
@model("attention-causal", F16, 40, True)
@model("attention-f32", F32, 24, False)
@model("attention-f32-causal", F32, 72, True)
def _(g, dtype, head, causal):
    q, k, v = (g.input(dtype, [1, 2, 150, head]) for _ in range(3))
    return g.Attention(q, k, v, None if causal else g.input(dtype, [1, 1, 150, 150]), is_causal=int(causal))


def filled(new, past):
    return {"new": new, "past": past, "last": np.array([past + new - 1]), "total": np.array(past + new)}


@model("attention-with-a-cache", cases=[filled(1, 300), filled(1, 2), filled(35, 0)])
def _(g):
    inputs = [g.input(F16, [1, "new", heads * 64]) for heads in (4, 2, 2)]
    inputs += [g.input(F16, [1, 2, "past", 64]) for _ in range(2)]
    inputs += [g.input(I32, [1], name="last"), g.input(I32, [], name="total")]
    return g.GroupQueryAttention(*inputs, num_heads=4, kv_num_heads=2, outputs=3, **MICROSOFT)


@model("recurrence")
def _(g):
    inputs = [g.input(F16, [1, 37, 2 * size], (-0.2, 0.2)) for size in (64, 64, 48)] + [g.input(F16, [1, 2, 64, 48])]
    inputs += [g.input(F16, [1, 37, 2], (-1, 0)), g.input(F16, [1, 37, 2], (0, 1))]
    return g.LinearAttention(*inputs, update_rule="gated_delta", q_num_heads=2, kv_num_heads=2, outputs=2, **MICROSOFT)


@model("rnn", cases=[{"n": 3, "batch": 5}])
def _(g):
    weights = [g.weight(F32, [2, 3 * 44, size], (-0.2, 0.2)) for size in (8, 44)]
    return g.GRU(g.input(F32, ["n", "batch", 8]), *weights, hidden_size=44, direction="bidirectional", outputs=2)


@functools.cache
def listed(name):
    """The words of each candidate of each of a model's problems."""
    with tempfile.TemporaryDirectory() as folder:
        provider_session(MODELS[name][0](), optimize=False, options={"dump_compiler_mlir": "1", "dump_dir": folder})
        flags = ["--onnx-to-hip-pipeline", "--hip-split-depth", "--hip-fuse", "--hip-plan-kernels=candidates"]
        arch = provider_device().ep_metadata["arch"]
        printed = run_tool("hip-mlir-opt", Path(folder, "mlir_bytecode_dump.mlir"), *flags, "--hip-arch", arch).stdout
    plans = re.findall(r"^// (\w.*)\n((?://  .*\n)*)", printed, re.MULTILINE)
    return {problem: [line.split() for line in re.findall(r" candidate \d+: (.*)", lines)] for problem, lines in plans}


def candidates(name):
    return {problem: len(configs) for problem, configs in listed(name).items()}


def first_with(name, words):
    wanted = set(words.split())
    return min(at for configs in listed(name).values() for at, config in enumerate(configs) if wanted <= set(config))


def run(name, numbers, monkeypatch):
    make, cases = MODELS[name]
    for number in numbers:
        monkeypatch.setenv("HIP_EP_CANDIDATE", str(number))
        print("candidate", number)
        check(make(), *cases, optimize=False)


def families_with_choices(names):
    return {problem.split()[0] for name in names for problem, count in candidates(name).items() if count > 1}


@pytest.mark.full
def test_merging_and_suppression_have_choices():
    assert families_with_choices(LONG) >= {"merge", "suppress"}


def test_the_models_have_choices_in_every_family():
    assert families_with_choices(MODELS.keys() - LONG) == {
        *("pointwise", "rows", "scan", "sort", "gemm", "attention", "recurrence", "rnn", "depthwise"),
        *("split_k", "key_split", "expert_tile", "absorb"),
    }


@pytest.mark.simulator
def test_a_candidate_is_another_kernel(monkeypatch):
    shapes = set()
    for number in range(4):
        monkeypatch.setenv("HIP_EP_CANDIDATE", str(number))
        (launch,) = check(MODELS["pointwise"][0]()).launches
        shapes.add(str((launch["grid"], launch["block"])))
    assert len(shapes) > 2


@pytest.mark.simulator
def test_fixed_sizes_get_the_tile_that_spreads_them_best():
    """All are ragged, and between them they have one stage and two, of plain and of quantised weights."""
    tiles = set()
    for m, n, quantised in [(1270, 1016, 0), (1270, 1016, 1), (630, 500, 0), (630, 500, 1), (310, 250, 0), (30, 90, 0)]:
        g = Graph()
        x = g.input(F16, [m, 224])
        result = check(g.output(project(g, x, F16, 224, n) if quantised else g.MatMul(x, g.weight(F16, [224, n]))))
        tiles.add((result.launches[-1]["kernel"].split("_")[2], result.launches[-1]["lds_size"]))
    assert len(tiles) >= 5, tiles


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gemm", "direct=true waves_n=2"),
        ("gemm-dynamic", "direct=true reversed=true"),
        ("gemm-int4", "direct=true"),
        ("conv-bytes", "direct=true engine=mma"),
        ("conv-strided", "direct=true engine=patch"),
        ("gemv-fives", "unroll_k=5"),
    ],
)
def test_what_few_defaults_have(name, words, monkeypatch):
    run(name, [first_with(name, words)], monkeypatch)


@pytest.mark.simulator
def test_a_direct_epilogue_writes_nothing_to_lds(monkeypatch):
    (configs,) = (configs for problem, configs in listed("gemm").items() if problem.startswith("gemm"))
    pairs = ((config, [word for word in config if word != "direct=true"]) for config in configs)
    written = []
    for config in next((direct, staged) for direct, staged in pairs if staged != direct and staged in configs):
        monkeypatch.setenv("HIP_EP_CANDIDATE", str(configs.index(config)))
        written.append(check(MODELS["gemm"][0](), optimize=False).launches[-1]["bytes"]["lds_written"])
    assert written[1] - written[0] >= 4 * 264 * 264


@pytest.mark.parametrize("name", [name for name in MODELS if name not in LONG])
def test_a_sample(name, monkeypatch):
    count = max(candidates(name).values())
    run(name, {count // 3, count - 1}, monkeypatch)


@pytest.mark.full
@pytest.mark.parametrize("first", range(SLICES))
@pytest.mark.parametrize("name", MODELS)
def test_all(name, first, monkeypatch):
    run(name, range(first, max(SLICES, *candidates(name).values()), SLICES), monkeypatch)
