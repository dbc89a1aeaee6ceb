"""Grows a graph node by node, running each on the CPU as it is added.

So every value has its contents at hand, and a move needs no shape rules: a node that the CPU refuses is dropped.
A node is also dropped if rounding could change its result by much, which a second run on disturbed inputs shows.
"""

import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from harness.graph import F16, F32, F64, I32, I64, Array, element_type
from harness.sessions import cpu_session

OPSET = 21
# Each graph runs with this many sets of sizes.
CASES = 3
MOST_ELEMENTS, MOST_RANK, LARGEST = 60_000, 6, 200

# A dimension's size in each case.
Dim = tuple[int, ...]

ROUNDING = {"float16": 5e-4, "float32": 3e-7, "float64": 1e-12}
TOLERANCE = {"float16": 1e-2, "float32": 1e-4, "float64": 1e-6}
# Sums and products of a few multiples of this are exact in any order.
GRID = 1 / 16


class RejectedError(Exception):
    """The move does not apply."""


def require(condition: object) -> None:
    if not condition:
        raise RejectedError


def fixed(size: int) -> Dim:
    return (size,) * CASES


def is_fixed(dim: Dim) -> bool:
    return len(set(dim)) == 1


def distance(actual: Array, expected: Array) -> float:
    """The larger of the relative L2 error and a fifth of the worst. Values are about 1, which sets a floor."""
    if not expected.size:
        return 0.0
    error, size = np.abs(actual.astype(F64) - expected.astype(F64)), np.abs(expected.astype(F64))
    l2 = np.sqrt(np.mean(error**2)) / max(np.sqrt(np.mean(size**2)), 0.25)
    return float(np.max([l2, error.max() / max(size.max(), 1) / 5]))


@dataclass(eq=False)
class Value:
    name: str
    # One for each case.
    arrays: list[Array]
    disturbed: list[Array]
    # Zero if every correct provider gives the same bits.
    tolerance: float = 0
    # A parameter, such as a scale, which no provider rounds.
    is_setting: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.arrays[0].dtype

    @property
    def shape(self) -> list[Dim]:
        return list(zip(*(array.shape for array in self.arrays), strict=True))

    @property
    def rank(self) -> int:
        return self.arrays[0].ndim

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_exact(self) -> bool:
        return self.tolerance == 0

    @property
    def is_ever_empty(self) -> bool:
        return not all(array.size for array in self.arrays)


class Builder:
    def __init__(self, seed: int) -> None:
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[Value] = []
        self.constants: list[Value] = []
        self.results: list[Value] = []
        self.outputs: list[Value] = []
        # The values that each node uses, those of its subgraphs included.
        self._uses: list[list[Value]] = []
        self._numbers = itertools.count()
        mixes: list[list[Any]] = [[F32], [F16], [F32, F16, I32, I64], [F16, F32], [F32, F64, I64]]
        self._dtypes = self.random.choice(mixes)
        self._dims = [fixed(self.size()) for _ in range(5)]
        sizes = [1, 2, 3, 4, 6, 8, 9, 16, 21, 40] + [0, 0] * self.chance(0.25)
        self._dims += [tuple(self.random.choices(sizes, k=CASES)) for _ in range(self.random.choice([0, 2, 4]))]

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def size(self) -> int:
        return self.random.choice([1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 16, 24, 32, 33, 64, 72, 130, 300])

    def dim(self) -> Dim:
        return self.random.choice(self._dims)

    def axis(self, x: Value) -> int:
        """Counted from either end."""
        require(x.rank)
        return self.random.randrange(-x.rank, x.rank)

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def pick(self) -> Value:
        """Mostly the latest value, so that chains grow long, and sometimes an earlier one, so that they branch."""
        if not self.results or self.chance(0.04):
            shape = [self.dim() for _ in range(self.random.choice([0, 1, 2, 2, 3, 3, 3, 4, 4]))]
            return self.leaf(self.random.choice(self._dtypes), shape, constant=self.chance(0.15))
        return self.random.choice(self.random.choice([self.results[-1:]] * 3 + [self.results[-5:], self.known()]))

    def known(self) -> list[Value]:
        return self.inputs + self.results

    def const(self, value: Any, dtype: DTypeLike | None = None) -> Value:
        arrays = [np.asarray(value, dtype)] * CASES
        self.constants.append(Value(self.name(), arrays, arrays, _tolerance_of(arrays)))
        return self.constants[-1]

    def given(self, arrays: list[Array]) -> Value:
        """A new input of the graph."""
        self.inputs.append(Value(self.name(), arrays, arrays, _tolerance_of(arrays)))
        return self.inputs[-1]

    def leaf(self, dtype: DTypeLike, shape: Sequence[Dim], constant: bool = False, scale: float = 1) -> Value:
        """A random input, or a weight if that is asked for and the shape allows it."""
        kind, coarse = np.dtype(dtype).kind, scale == 1 and self.chance(0.5)

        def array(case: int) -> Array:
            sizes = [dim[case] for dim in shape]
            require(np.prod(sizes) <= MOST_ELEMENTS)
            if kind != "f":
                return np.asarray(self.rng.integers(-4 * (kind == "i"), 2 if kind == "b" else 5, sizes), dtype)
            values = self.rng.standard_normal(sizes) * scale
            return np.asarray(np.round(values * 4) / 4 if coarse else values, dtype)

        if constant and all(map(is_fixed, shape)):
            return self.const(array(0))
        return self.given([array(case) for case in range(CASES)])

    @contextmanager
    def attempt(self, most_nodes: int) -> Iterator[None]:
        """Takes back all that the block added if it is rejected."""
        lists: list[list[Any]] = [self.nodes, self._uses, self.inputs, self.constants, self.results]
        lengths = [len(items) for items in lists]
        try:
            yield
            require(len(self.nodes) <= most_nodes)
        except RejectedError:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]
            raise

    def op(self, operator: str, *inputs: Any, **settings: Any) -> Value:
        return self.ops(operator, 1, *inputs, **settings)[0]

    def ops(
        self,
        operator: str,
        count: int,
        *inputs: Any,
        rounds: bool = False,
        hidden: bool = False,
        captures: Sequence[Value] = (),
        **attributes: Any,
    ) -> list[Value]:
        """Adds a node with `count` results. An input that is no value becomes a constant.

        Say that it `rounds` unless it only moves, compares, adds and multiplies. Later moves do not pick what is
        `hidden`.
        """
        operands = [x if x is None or isinstance(x, Value) else self.const(x) for x in inputs]
        names = [self.name() for _ in range(count)]
        node = helper.make_node(operator, [x.name if x else "" for x in operands], names, names[0], **attributes)
        used = list(dict.fromkeys(x for x in [*operands, *captures] if x))
        declared = [helper.make_tensor_value_info(x.name, element_type(x.dtype), [None] * x.rank) for x in used]
        try:
            session = cpu_session(_model([node], declared, names, []), quiet=True)
            runs = [_run(session, {x.name: x.arrays[case] for x in used}) for case in range(CASES)]
        except Exception as error:
            raise RejectedError from error

        results = [Value(name, list(arrays), list(arrays)) for name, *arrays in zip(names, *runs, strict=True)]
        for x in results:
            require(x.rank <= MOST_RANK and all(a.ndim == x.rank and a.size <= MOST_ELEMENTS for a in x.arrays))
            require(all((np.abs(array.astype(F64)) <= (LARGEST if x.is_float else 1e5)).all() for array in x.arrays))
        if rounds or not all(x.is_exact for x in used) or any(_tolerance_of(x.arrays) for x in results):
            self._measure_rounding(session, used, results)
        self.nodes.append(node)
        self._uses.append(used)
        self.results += [] if hidden else results
        return results

    def _measure_rounding(self, session: ort.InferenceSession, used: list[Value], results: list[Value]) -> None:
        def disturb(x: Value, case: int) -> Array:
            array = x.disturbed[case]
            noise = ROUNDING.get(array.dtype.name, 0) * self.rng.standard_normal(array.shape)
            return np.asarray(array * (1 + noise), array.dtype) if x.is_float and not x.is_setting else array

        runs = [_run(session, {x.name: disturb(x, case) for x in used}) for case in range(CASES)]
        inherited = max(x.tolerance or TOLERANCE.get(x.dtype.name, 0) for x in used)
        for x, *arrays in zip(results, *runs, strict=True):
            if x.is_float:
                x.disturbed, x.tolerance = list(arrays), max(inherited, TOLERANCE[x.dtype.name])
                require(all(distance(*pair) <= x.tolerance / 4 for pair in zip(arrays, x.arrays, strict=True)))

    def choose_outputs(self) -> None:
        """Every value that no node uses, and a few that one does."""
        used = {x for uses in self._uses for x in uses}
        self.outputs = [x for x in self.results if x not in used or self.chance(0.05)]
        self.inputs = [x for x in self.inputs if x in used]
        self.constants = [x for x in self.constants if x in used]

    def model(self) -> onnx.ModelProto:
        def declared(x: Value) -> onnx.ValueInfoProto:
            shape = [dim[0] if is_fixed(dim) else "n" + "_".join(map(str, dim)) for dim in x.shape]
            return helper.make_tensor_value_info(x.name, element_type(x.dtype), shape)

        weights = [numpy_helper.from_array(x.arrays[0], x.name) for x in self.constants]
        return _model(self.nodes, [declared(x) for x in self.inputs], [x.name for x in self.outputs], weights)

    def feeds(self, case: int) -> dict[str, Array]:
        return {x.name: x.arrays[case] for x in self.inputs}


def _run(session: ort.InferenceSession, inputs: dict[str, Array]) -> list[Array]:
    return [np.array(result) for result in session.run(None, inputs)]


def _tolerance_of(arrays: list[Array]) -> float:
    if arrays[0].dtype.kind != "f":
        return 0
    on_grid = all((array.astype(F64) % GRID == 0).all() and (np.abs(array) <= 64).all() for array in arrays)
    return 0 if on_grid else TOLERANCE[arrays[0].dtype.name]


def _model(
    nodes: list[onnx.NodeProto], inputs: list[onnx.ValueInfoProto], outputs: list[str], weights: list[onnx.TensorProto]
) -> onnx.ModelProto:
    declared = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(nodes, "random", inputs, declared, weights)
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
