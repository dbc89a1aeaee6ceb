"""ONNX's node tests: those on plain numeric tensors that ONNX Runtime's CPU provider passes."""

import ctypes
import os
import pickle
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

from harness.graph import Array
from harness.sessions import cpu_session

# Raise it when `NodeCase` or the choice of cases changes.
CACHE_VERSION = 1

_INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
PLAIN = {getattr(TensorProto, name) for name in ["BOOL", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE", *_INTEGERS]}


def run(session: ort.InferenceSession, inputs: dict[str, Array]) -> list[Array]:
    """Like `session.run`, which cannot pass bfloat16."""

    def to_value(array: Array) -> ort.OrtValue:
        if array.dtype.name == "bfloat16":
            return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), TensorProto.BFLOAT16)
        return ort.OrtValue.ortvalue_from_numpy(array)

    def to_array(value: ort.OrtValue) -> Any:
        if value.element_type() != TensorProto.BFLOAT16:
            return value.numpy().copy()
        data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        return np.frombuffer(data, helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)).reshape(value.shape())

    arrays = {name: np.array(array, order="C") for name, array in inputs.items()}
    values = session.run_with_ort_values(None, {name: to_value(array) for name, array in arrays.items()})
    return [to_array(value) for value in values]


@dataclass(frozen=True)
class NodeCase:
    name: str
    serialized: bytes
    # Inputs by name, and the outputs that they must give.
    runs: list[tuple[dict[str, Array], list[Array]]]
    rtol: float
    atol: float

    def model(self) -> onnx.ModelProto:
        return onnx.load_from_string(self.serialized)

    def verify(self, session: ort.InferenceSession) -> None:
        """Compares as ONNX's own runner does, with the case's tolerances."""
        for inputs, outputs in self.runs:
            for actual, expected in zip(run(session, inputs), outputs, strict=True):
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
                if expected.dtype.kind in "biu":
                    np.testing.assert_array_equal(actual, expected)
                    continue
                rtol = max(self.rtol, 2**-6) if expected.dtype.name == "bfloat16" else self.rtol
                np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, self.atol)


def load(folder: Path) -> list[NodeCase]:
    """Generating the cases takes a minute, so they are kept in `folder`."""
    path = folder / f"v{CACHE_VERSION}-onnx{onnx.__version__}-ort{ort.__version__}-numpy{np.__version__}.pickle"
    if not path.exists():
        fresh = path.with_suffix(f".{os.getpid()}")
        fresh.write_bytes(pickle.dumps([case for case in _generate() if _cpu_passes(case)]))
        fresh.replace(path)
    cases: list[NodeCase] = pickle.loads(path.read_bytes())
    return cases


def _generate() -> list[NodeCase]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        generated: list[Any] = collect_testcases(None)

    def arrays(values: list[Any]) -> list[Array]:
        return [numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x) for x in values]

    cases = []
    for case in sorted(generated, key=lambda case: case.name):
        graph = case.model.graph
        if all(value.type.tensor_type.elem_type in PLAIN for value in [*graph.input, *graph.output]):
            names = [value.name for value in graph.input]
            runs = [(dict(zip(names, arrays(given), strict=True)), arrays(wanted)) for given, wanted in case.data_sets]
            name = case.name.removeprefix("test_")
            cases.append(NodeCase(name, case.model.SerializeToString(), runs, case.rtol, case.atol))
    return cases


def _cpu_passes(case: NodeCase) -> bool:
    try:
        case.verify(cpu_session(case.model(), quiet=True))
    except Exception:
        return False
    return True
