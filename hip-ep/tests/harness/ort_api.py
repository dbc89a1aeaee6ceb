"""Those parts of ONNX Runtime's C API that its Python module hides."""

import ctypes
import functools
from ctypes import c_char_p, c_size_t, c_void_p
from pathlib import Path

import onnxruntime as ort

# Places in `OrtApi`.
_ENTRIES = {
    "GetErrorMessage": 2,
    "CreateMemoryInfo": 68,
    "AllocatorAlloc": 75,
    "AllocatorFree": 76,
    "GetAllocatorWithDefaultOptions": 78,
}


def call_entry(table: int, place: int, *arguments: object) -> int:
    """Calls the function in word `place` of a table. Numbers are passed as words, and the result is taken for one."""
    function = ctypes.CFUNCTYPE(c_size_t)(c_size_t.from_address(table + 8 * place).value)
    return int(function(*(c_size_t(value) if isinstance(value, int) else value for value in arguments)))


@functools.cache
def api_base() -> int:
    """That of the library which onnxruntime-genai loads. Python's module has a copy of its own."""
    (library,) = (Path(ort.__file__).parent / "capi").glob("libonnxruntime.so.*")
    function = ctypes.CDLL(str(library)).OrtGetApiBase
    function.restype = c_void_p
    return int(function())


def call(name: str, *arguments: object) -> None:
    api = call_entry(api_base(), 0, 1)
    if status := call_entry(api, _ENTRIES[name], *arguments):
        raise RuntimeError(c_char_p(call_entry(api, _ENTRIES["GetErrorMessage"], status)).value)


def get(name: str, *arguments: object) -> int:
    """As `call`, for a function whose last parameter receives a pointer."""
    result = c_size_t()
    call(name, *arguments, ctypes.byref(result))
    return result.value
