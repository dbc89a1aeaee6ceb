"""Builds small ONNX models. Values are their names."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

F16, F32, F64, BOOL = np.float16, np.float32, np.float64, np.bool_
I8, I16, I32, I64 = np.int8, np.int16, np.int32, np.int64
U8, U16, U32, U64 = np.uint8, np.uint16, np.uint32, np.uint64

Array = NDArray[Any]
# A size, or the name of a dynamic one.
Shape = Sequence[int | str]
# The half-open range of uniform random values.
Bounds = tuple[float, float]


def random_array(rng: np.random.Generator, dtype: DTypeLike, shape: Sequence[int], bounds: Bounds | None) -> Array:
    """Without bounds: standard normal floats, fair booleans, and integers of at most 100 in size."""
    kind = np.dtype(dtype).kind
    if kind in "biu":
        low, high = bounds or {"b": (0, 2), "i": (-100, 101), "u": (0, 101)}[kind]
        return np.asarray(rng.integers(int(low), int(high), shape, dtype=np.dtype(dtype)))
    return np.asarray(rng.uniform(*bounds, shape) if bounds else rng.standard_normal(shape)).astype(dtype)


def element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """A model under construction. `g.Add(a, b)` is `g.op("Add", a, b)`."""

    def __init__(self, opset: int = 21, seed: int = 0) -> None:
        self.opset = opset
        self.rng = np.random.default_rng(seed)
        self.proto = onnx.GraphProto(name="test")
        self.bounds: dict[str, Bounds] = {}
        self.domains: set[str] = set()
        self._numbers = itertools.count()

    def input(self, dtype: DTypeLike, shape: Shape, bounds: Bounds | None = None, name: str = "") -> str:
        name = name or self._name("input")
        self.proto.input.append(helper.make_tensor_value_info(name, element_type(dtype), list(shape)))
        if bounds:
            self.bounds[name] = bounds
        return name

    def const(self, value: Any, dtype: DTypeLike | None = None, name: str = "") -> str:
        """An initializer. Python's integers become int64 and its floats float32."""
        array = np.asarray(value, dtype)
        if dtype is None and array.dtype == F64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(F32)
        name = name or self._name("const")
        self.proto.initializer.append(numpy_helper.from_array(array, name))
        return name

    def weight(self, dtype: DTypeLike, shape: Sequence[int], bounds: Bounds | None = None, name: str = "") -> str:
        """An initializer of random values."""
        return self.const(random_array(self.rng, dtype, shape, bounds), name=name)

    def op(self, operator: str, *inputs: Any, outputs: int = 1, domain: str = "", name: str = "", **attrs: Any) -> Any:
        """Adds a node, and returns its result, or a list of them if there are several.

        An input is a value, `None` when absent, or anything that `const` takes. An attribute may also be a NumPy
        type, an array or a `subgraph`.
        """
        name = name or self._name(operator)
        operands = ["" if x is None else x if isinstance(x, str) else self.const(x) for x in inputs]
        results = [f"{name}_out{position}" for position in range(outputs)]
        attributes = {key: _attribute(value) for key, value in attrs.items() if value is not None}
        self.proto.node.append(helper.make_node(operator, operands, results, name, domain=domain, **attributes))
        self.domains.add(domain)
        return results[0] if outputs == 1 else results

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return functools.partial(self.op, operator)

    def output(self, *values: str) -> "Graph":
        """Makes outputs of `values`. ONNX Runtime infers their types."""
        self.proto.output.extend(helper.make_empty_tensor_value_info(value) for value in values)
        return self

    def subgraph(self) -> "Graph":
        """A branch or a loop body, which may use this graph's values."""
        inner = Graph(self.opset)
        inner.rng, inner.domains, inner._numbers = self.rng, self.domains, self._numbers
        return inner

    def model(self) -> onnx.ModelProto:
        opsets = [helper.make_opsetid(domain, 1) for domain in sorted(self.domains - {""})]
        opsets.append(helper.make_opsetid("", self.opset))
        return helper.make_model(self.proto, opset_imports=opsets, ir_version=10)

    def save(self, path: Path) -> Path:
        onnx.save(self.model(), path)
        return path

    def _name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"


def _attribute(value: Any) -> Any:
    if isinstance(value, Graph):
        return value.proto
    if isinstance(value, np.ndarray):
        return numpy_helper.from_array(value)
    return element_type(value) if isinstance(value, type | np.dtype) else value
