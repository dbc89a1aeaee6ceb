"""Helpers for testing the installed provider and tools.

g = Graph()
x = g.input(F16, ["batch", 64])
g.output(g.Relu(g.MatMul(x, g.weight(F16, [64, 32]))))
result = check(g, {"batch": 3}, {"batch": 17})
"""

from harness.compare import Result, assert_close, check, random_inputs, relative_l2
from harness.graph import BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Graph
from harness.install import INSTALL, ROOT, model_path, run_tool
from harness.launches import Launch, record_launches
from harness.sessions import cpu_session, provider_session

__all__ = [
    "BOOL",
    "F16",
    "F32",
    "F64",
    "I8",
    "I16",
    "I32",
    "I64",
    "INSTALL",
    "ROOT",
    "U8",
    "U16",
    "U32",
    "U64",
    "Graph",
    "Launch",
    "Result",
    "assert_close",
    "check",
    "cpu_session",
    "model_path",
    "provider_session",
    "random_inputs",
    "record_launches",
    "relative_l2",
    "run_tool",
]
