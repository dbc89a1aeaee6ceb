"""Views, gathers, scatters and shape arithmetic."""

import numpy as np
import pytest

from harness import F16, F32, I32, I64, U8, Graph, check

END = 2**63 - 1


@pytest.mark.parametrize("shape", [[4, 6, 10], ["a", "b", "c"]])
def test_slices(shape):
    g = Graph()
    x = g.input(F32, shape)
    for start, end, step in [(1, END, 1), (0, -1, 2), (-1, -END, -1), (5, 1, -3), (-100, 100, 3), (3, 2, 1)]:
        g.output(g.Slice(x, [start, 1], [end, 3], [-1, 0], [step, 1]))
    sizes = [{"a": 4, "b": 6, "c": 10}, {"a": 1, "b": 2, "c": 1}, {"a": 3, "b": 1, "c": 0}]
    check(g, *(sizes if "a" in shape else []))


def test_parameters_that_arrive_as_data():
    g = Graph()
    x = g.input(F32, [4, 6, 10])
    start, end, axis, step, shape = (g.input(I64, [2], name=name) for name in ["start", "end", "axis", "step", "shape"])
    g.output(
        g.Slice(x, start, end, axis, step), g.Reshape(x, shape), g.Unsqueeze(x, axis), g.ReduceSum(x, axis, keepdims=0)
    )
    check(
        g,
        {"start": [1, -2], "end": [END, 0], "axis": [0, -1], "step": [2, -3], "shape": [0, -1]},
        {"start": [0, 0], "end": [3, 3], "axis": [2, 1], "step": [1, 1], "shape": [-1, 5]},
    )


def test_reshapes_and_transposes_compose():
    g = Graph()
    x = g.input(F16, ["n", 6, "m", 8])
    y = g.Transpose(g.Reshape(g.Transpose(x, perm=[0, 2, 3, 1]), [0, -1, 4, 3]), perm=[3, 0, 2, 1])
    g.output(y, g.Flatten(y, axis=2), g.Squeeze(g.Unsqueeze(y, [0, -1]), [0]), g.Reshape(y, [-1]))
    check(g, {"n": 2, "m": 5}, {"n": 1, "m": 1})


def test_shape_arithmetic():
    g = Graph()
    x = g.input(F32, ["n", "m", 4])
    n, m = (g.Gather(g.Shape(x), axis) for axis in (0, 1))
    flat = g.Concat(g.Unsqueeze(g.Mul(n, m), [0]), [2, -1], axis=0)
    g.output(g.Reshape(x, flat), g.Range(g.Neg(n), m, 2), g.Size(x), g.Shape(x, start=-2), g.Div(g.Sub(n, m), 2))
    leading = g.Shape(x, end=2)
    g.output(g.ConstantOfShape(leading, value=np.array([7], I32)), g.Expand(1.5, leading))
    check(g, {"n": 3, "m": 8}, {"n": 6, "m": 1})


@pytest.mark.parametrize("count", [3, 40])
def test_concat_and_split(count):
    g = Graph()
    parts = [g.input(F16, ["n", 1 + part % 3, 8]) for part in range(count)]
    whole = g.Concat(*parts, axis=1)
    g.output(whole, g.Concat(whole, whole, axis=-1), *g.Split(whole, axis=2, num_outputs=3, outputs=3))
    check(g, {"n": 3}, {"n": 0})


@pytest.mark.parametrize("index_type", [I32, I64])
def test_gathers(index_type):
    g = Graph()
    x, rows = g.input(F32, [7, 5, 8]), g.input(index_type, ["n", 3], (-5, 5))
    elements = g.input(index_type, [7, 2, 8], (-5, 5))
    g.output(
        *(g.Gather(x, rows, axis=axis) for axis in (0, 1, -1)), g.Gather(x, -2), g.GatherElements(x, elements, axis=1)
    )
    check(g, {"n": 4}, {"n": 0})


def test_an_index_out_of_range_fails_that_run_alone():
    g = Graph()
    g.output(g.Gather(g.weight(F32, [10, 4]), g.input(I64, [3], (0, 10), name="index")))
    result = check(g)
    for bad in (10, -11, 2**40):
        with pytest.raises(Exception, match="out of range"):
            result.session.run(None, {"index": np.array([0, bad, 1])})
    np.testing.assert_array_equal(result.session.run(None, result.inputs)[0], result.outputs[0])


def test_outputs_that_are_inputs_constants_or_each_other():
    g = Graph()
    x = g.input(F32, ["n"])
    y = g.Relu(x)
    g.output(g.Identity(x), y, g.Identity(y), g.Identity(g.weight(F32, [100])))
    check(g, {"n": 5}, {"n": 9}, optimize=False)


@pytest.mark.parametrize(("dtype", "reduction"), [(F32, "add"), (F32, "mul"), (I64, "max"), (U8, "add"), (I32, "min")])
def test_scatters_that_collide(dtype, reduction):
    g = Graph()
    x = g.input(dtype, [5, 7])
    g.output(g.ScatterElements(x, g.input(I64, [9, 7], (-5, 5)), g.input(dtype, [9, 7]), reduction=reduction))
    g.output(g.ScatterND(x, g.input(I64, [6, 1], (0, 5)), g.input(dtype, [6, 7]), reduction=reduction))
    check(g)


def test_scatter_replaces():
    g = Graph()
    indices = g.input(I64, [3, 2], name="indices")
    g.output(g.Neg(g.ScatterND(g.Relu(g.input(F16, ["n", 4, 8])), indices, g.input(F16, [3, 8]))))
    check(g, {"n": 5, "indices": [[4, 0], [0, -1], [2, 2]]})
