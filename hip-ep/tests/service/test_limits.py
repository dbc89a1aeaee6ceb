"""Large graphs and tensors work, and those beyond the limits of docs/service.md are refused."""

import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

from harness import BOOL, F32, I64, ROOT, Graph, check, provider_session
from harness.processes import run_python

UNCHECKED = {"HIP_EP_SIM_CHECK": None, "HIP_EP_SIM_STATS": None}


def test_the_limit_on_rank():
    def negation(rank):
        g = Graph()
        return g.output(g.Neg(g.input(F32, [2] * rank)))

    check(negation(12))
    with pytest.raises(Exception, match="has more than 12 dimensions"):
        provider_session(negation(13))


def test_nesting_goes_as_deep_as_a_model_file_can():
    """Protobuf refuses the next level."""

    def nested(g, depth):
        if depth == 0:
            return g.Neg(x)
        then, otherwise = g.subgraph(), g.subgraph()
        return g.If(
            flag, then_branch=then.output(nested(then, depth - 1)), else_branch=otherwise.output(otherwise.Abs(x))
        )

    g = Graph()
    x, flag = g.input(F32, [4]), g.input(BOOL, [], name="flag")
    check(g.output(nested(g, 32)), {"flag": True}, {"flag": False})


# In 64 bits the last two have no elements, and four.
@pytest.mark.parametrize("shape", [[1 << 24, 1 << 24], [1 << 32, 1 << 32], [5, 5581, 8681, 49477, 384773, 4]])
def test_the_limit_on_size(shape):
    def total(fixed):
        g = Graph()
        sizes = shape if fixed else g.input(I64, [len(shape)], name="shape")
        return g.output(g.ReduceSum(g.Expand(g.input(F32, [], name="x"), sizes), keepdims=0))

    with pytest.raises(Exception, match=r"too large: the limits are 2\^40 for a dimension and 2\^48 for a tensor"):
        provider_session(total(fixed=True), optimize=False)
    session, x = provider_session(total(fixed=False)), np.array(3, F32)
    with pytest.raises(Exception, match=r"too large: a tensor would reach 2\^48 elements"):
        session.run(None, {"x": x, "shape": np.array(shape)})
    assert session.run(None, {"x": x, "shape": np.full(len(shape), 2)})[0] == 3 * 2 ** len(shape)


def test_the_limit_on_positions():
    g = Graph()
    x = g.Expand(g.input(F32, [1], name="x"), g.input(I64, [1], name="size"))
    with pytest.raises(Exception, match=r"it numbers 2147483648 positions, past its limit of 2\^31"):
        provider_session(g.output(g.ArgMax(x))).run(None, {"x": np.ones(1, F32), "size": np.array([1 << 31])})


def test_views_that_double_at_every_step():
    """A prefix sum by shifts. As one kernel, it would read its input 2^24 times."""
    g = Graph()
    x = g.input(F32, [50])
    for step in range(24):
        x = g.Add(x, g.Slice(g.Pad(x, [1 + step % 4, 0]), [0], [50]))
    check(g.output(x))


def test_a_size_that_is_halved_a_hundred_times():
    g = Graph()
    x = g.input(F32, ["n"])
    for _ in range(100):
        x = g.Pad(g.Slice(x, [1], [10**6], [0], [2]), [2, 1])
    check(g.output(g.Shape(x)), {"n": 4}, {"n": 1000})


@pytest.mark.full
@pytest.mark.simulator
def test_graphs_of_five_thousand_nodes():
    script = [sys.executable, ROOT / "benchmarks/graph_size.py", "--nodes", "5000", "--check"]
    done = subprocess.run(script, capture_output=True, text=True)
    kernels = [int(count) for count in re.findall(r"(\d+) kernels", done.stdout)]
    assert done.returncode == 0 and len(kernels) == 4 and max(kernels) < 40, done.stdout + done.stderr


@pytest.mark.full
@pytest.mark.parametrize("fixed", [False, True])
def test_a_stored_tensor_past_two_to_the_31(fixed):
    code = f"""
    rows, columns = 32800, 65536
    g = Graph()
    a, b = g.input(U8, [rows if {fixed} else "rows", 1], name="a"), g.input(U8, [columns], name="b")
    g.output(g.BitwiseXor(a, b))
    inputs = random_inputs(g, {{}} if {fixed} else {{"rows": rows}})
    (actual,) = provider_session(g).run(None, inputs)
    assert actual.shape == (rows, columns)
    for start in range(0, rows, 800):
        assert (actual[start : start + 800] == inputs["a"][start : start + 800] ^ inputs["b"]).all()
    """
    run_python(code, **UNCHECKED)


@pytest.mark.full
def test_a_model_past_two_gigabytes(tmp_path):
    """One weight of 2.3 GB, which starts past 4 GB in a sparse file. Only the rows that are used are written."""
    rows, columns, offset = 140_000, 4096, 5 << 30
    chosen = np.array([0, 70_000, 131_071, 131_072, rows - 1])
    values = np.random.default_rng(0).standard_normal((len(chosen), columns)).astype(F32)
    with (tmp_path / "weights").open("wb") as file:
        for row, value in zip(chosen, values, strict=True):
            file.seek(offset + row * value.nbytes)
            file.write(value.tobytes())
    np.savez(tmp_path / "case", chosen=chosen, values=values)

    g = Graph()
    table = g.proto.initializer.add(name="table", data_type=onnx.TensorProto.FLOAT, dims=[rows, columns])
    table.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": "weights", "offset": offset, "length": rows * columns * 4}.items():
        table.external_data.add(key=key, value=str(value))
    g.output(g.Gather("table", g.input(I64, ["n"], name="rows"))).save(tmp_path / "model.onnx")
    code = f"""
    import pathlib
    folder = pathlib.Path({str(tmp_path)!r})
    case, export = np.load(folder / "case.npz"), {{"ep.context_enable": "1", "ep.context_embed_mode": "0"}}
    for name, config in [("model.onnx", export), ("model_ctx.onnx", {{}})]:
        (actual,) = provider_session(folder / name, config=config).run(None, {{"rows": case["chosen"]}})
        np.testing.assert_array_equal(actual, case["values"])
    """
    try:
        run_python(code, **UNCHECKED)
    finally:
        (tmp_path / "model_ctx.onnx_MORPHIZEN.bin").unlink(missing_ok=True)
