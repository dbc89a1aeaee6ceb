"""Opens ONNX Runtime sessions on the provider, and on the CPU for reference."""

import functools
import os
from pathlib import Path
from typing import Any

# ONNX Runtime reads this when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import onnxruntime as ort

from harness.graph import Graph
from harness.install import provider_library

NAME = "hipgpu"

Model = Graph | onnx.ModelProto | Path


@functools.cache
def provider_device() -> Any:
    """Registers the provider, once in each process, on the device that HIP_EP_DEVICE names."""
    # The Python package may have.
    if not any(device.ep_name == NAME for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(NAME, str(provider_library()))
    devices = [device for device in ort.get_ep_devices() if device.ep_name == NAME]
    assert devices, f"the provider offers no device with HIP_EP_DEVICE={os.environ.get('HIP_EP_DEVICE')}"
    return devices[0]


def provider_session(
    model: Model,
    *,
    fallback: bool = False,
    optimize: bool = True,
    options: dict[str, str] | None = None,
    config: dict[str, str] | None = None,
    fixed: dict[str, int] | None = None,
    **attributes: Any,
) -> ort.InferenceSession:
    """`options` go to the provider and `config` to the session. Without `optimize`, ORT rewrites nothing first.

    `fixed` gives sizes to dynamic dimensions, by name. Other arguments are attributes of `SessionOptions`.
    """
    settings = _settings(optimize, {"session.disable_cpu_ep_fallback": "0" if fallback else "1", **(config or {})})
    for name, size in (fixed or {}).items():
        settings.add_free_dimension_override_by_name(name, size)
    for name, value in attributes.items():
        setattr(settings, name, value)
    settings.add_provider_for_devices([provider_device()], options or {})
    # Python's wrapper would otherwise answer a failure by trying again on the CPU.
    return ort.InferenceSession(_source(model), settings, enable_fallback=False)


def cpu_session(model: Model, threads: int = 1, quiet: bool = False) -> ort.InferenceSession:
    """A `quiet` session does not log the errors that it raises.

    On a processor without VNNI, it saturates products of u8 by s8, unless the s8 values have only seven bits.
    """
    settings = _settings(False, {"session.intra_op.allow_spinning": "0"})
    settings.intra_op_num_threads = threads
    if quiet:
        settings.log_severity_level = 4
    return ort.InferenceSession(_source(model), settings, providers=["CPUExecutionProvider"], enable_fallback=False)


def _settings(optimize: bool, config: dict[str, str]) -> ort.SessionOptions:
    settings = ort.SessionOptions()
    settings.log_severity_level = 3
    # Idle pool threads spin, which would take the processors from the simulator.
    settings.intra_op_num_threads = 1
    if not optimize:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in config.items():
        settings.add_session_config_entry(key, value)
    return settings


def _source(model: Model) -> str | bytes:
    if isinstance(model, Path):
        return str(model)
    serialized: bytes = (model.model() if isinstance(model, Graph) else model).SerializeToString()
    return serialized
