"""Builds a graph whose seeded weights go straight to an external file, so that none is ever whole in memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

Array = NDArray[Any]

BLOCK = 32
# Drawing billions of numbers is slow, so each weight cycles through a pool from a place of its own.
# The length is prime, so that no two rows of a matrix are equal.
POOL = 1048573
# The root mean square of a uniform 4-bit integer less its zero point, 8.
NIBBLE_SIZE = math.sqrt(21.5)


class Writer:
    """Floats are rounded to float16 whatever `dtype` is, so both precisions hold the same function."""

    def __init__(self, data: BinaryIO, dtype: DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        self.graph = onnx.GraphProto(name="main_graph")
        self._data = data
        self._rng = np.random.default_rng(0)
        self._pools: dict[object, Array] = {}

    def input(self, name: str, shape: Sequence[int | str], dtype: DTypeLike | None = None) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, self.element(dtype), shape))
        return name

    def output(self, name: str, shape: Sequence[int | str]) -> str:
        self.graph.output.append(helper.make_tensor_value_info(name, self.element(), shape))
        return name

    def element(self, dtype: DTypeLike | None = None) -> int:
        return helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))

    def node(
        self, operator: str, name: str, inputs: Sequence[Any], outputs: Sequence[str] = (), **attributes: Any
    ) -> str:
        """Adds a node, and returns its first result. An input that is not a name becomes a small constant."""
        domain, _, operator = operator.rpartition(".")
        name = f"{name}/{operator}"
        operands = [
            value if isinstance(value, str) else self._constant(f"{name}/input_{position}", value)
            for position, value in enumerate(inputs)
        ]
        results = list(outputs) or [f"{name}/output_0"]
        self.graph.node.append(helper.make_node(operator, operands, results, name, domain=domain, **attributes))
        return results[0]

    def table(self, name: str, values: Array) -> str:
        return self._store(name, values.shape, self.dtype, [values.astype(np.float16).astype(self.dtype)])

    def normal(
        self, name: str, shape: Sequence[int], deviation: float, mean: float = 0, dtype: DTypeLike | None = None
    ) -> str:
        def draw() -> Array:
            return self._rng.normal(mean, deviation, POOL).astype(np.float16).astype(dtype or self.dtype)

        return self._random(name, shape, (deviation, mean, dtype), draw)

    def quantized(self, name: str, rows: Sequence[int], depth: int, row_shape: Sequence[int]) -> list[str]:
        """Packed weights and their scales, for a product that keeps the size of its input's elements."""

        def nibbles() -> Array:
            return self._rng.integers(0, 256, POOL, np.uint8)

        def scales() -> Array:
            signed = self._rng.uniform(0.5, 1.5, POOL) * self._rng.choice([-1, 1], POOL)
            return np.asarray(signed / (NIBBLE_SIZE * math.sqrt(depth)), np.float16).astype(self.dtype)

        return [
            self._random(f"{name}.weight_Q4", [*rows, *row_shape], "nibbles", nibbles),
            self._random(f"{name}.weight_scales", [*rows, depth // BLOCK], depth, scales),
        ]

    def model(self) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(self.graph, opset_imports=opsets, ir_version=10)

    def _constant(self, name: str, value: Any) -> str:
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def _random(self, name: str, shape: Sequence[int], kind: object, draw: Callable[[], Array]) -> str:
        if kind not in self._pools:
            self._pools[kind] = draw()
        pool = self._pools[kind]

        def pieces(start: int, left: int) -> Iterator[Array]:
            while left:
                piece = pool[start : start + left]
                yield piece
                start, left = 0, left - len(piece)

        return self._store(name, shape, pool.dtype, pieces(int(self._rng.integers(POOL)), math.prod(shape)))

    def _store(self, name: str, shape: Sequence[int], dtype: DTypeLike, pieces: Iterable[Array]) -> str:
        self._data.write(bytes(-self._data.tell() % 4096))
        offset = self._data.tell()
        for piece in pieces:
            self._data.write(piece.data)
        tensor = self.graph.initializer.add(name=name, dims=shape, data_type=self.element(dtype))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        place = {"location": Path(self._data.name).name, "offset": offset, "length": self._data.tell() - offset}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        return name
