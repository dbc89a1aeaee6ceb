"""hip-ep, an ONNX Runtime execution provider for AMD GPUs.

session = onnxruntime_ep_hip.create_session("model.onnx")
"""

import os
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from onnxruntime_ep_hip._short_names import in_ascii

if TYPE_CHECKING:
    import onnxruntime as ort
    import onnxruntime_genai as og

__all__ = [
    "create_session",
    "genai_config",
    "get_devices",
    "get_ep_name",
    "get_ep_names",
    "get_library_path",
    "install",
]

_registering = threading.Lock()


def get_library_path() -> str:
    """The library to give to `onnxruntime.register_execution_provider_library`."""
    folder = Path(__file__).parent
    if (folder.parent / "hatch_build.py").is_file():
        # In a clone, the package has no library of its own.
        folder = Path(os.environ.get("HIP_EP_INSTALL_DIR", folder.parents[2] / "install")).absolute()
    return str(in_ascii(folder / ("bin/hipgpu.dll" if sys.platform == "win32" else "lib/libhipgpu.so")))


def get_ep_name() -> str:
    """The name to register the library under, which then is the provider's."""
    return "hipgpu"


def get_ep_names() -> list[str]:
    """The names of all providers in the library."""
    return [get_ep_name()]


def get_devices() -> "list[ort.OrtEpDevice]":
    """The GPUs that the provider offers, discrete ones first. Registers the library if need be."""
    import onnxruntime as ort

    def offered() -> "list[ort.OrtEpDevice]":
        return [device for device in ort.get_ep_devices() if device.ep_name == get_ep_name()]

    with _registering:
        if not offered():
            ort.register_execution_provider_library(get_ep_name(), get_library_path())
            if not offered():
                # So that the next call looks again.
                ort.unregister_execution_provider_library(get_ep_name())
        return offered()


def _require_devices() -> "list[ort.OrtEpDevice]":
    if devices := get_devices():
        return devices
    raise RuntimeError("hip-ep found no GPU; HIP_EP_DEVICE=sim selects the simulator, and `hip-ep doctor` says more")


def install(provider_options: Mapping[str, object] | None = None) -> None:
    """Puts every `InferenceSession` and genai `Model` that this process opens from now on on the GPU.

    The providers that they name are ignored. A later call replaces the options. With no GPU it raises an error.
    """
    from onnxruntime_ep_hip import _redirect

    _require_devices()
    _redirect.start(provider_options or {})


def create_session(
    model: str | bytes | os.PathLike[str],
    provider_options: Mapping[str, str] | None = None,
    *,
    gpu: int | None = None,
    cpu_fallback: bool = True,
    session_options: "ort.SessionOptions | None" = None,
) -> "ort.InferenceSession":
    """Opens `model`, a path or a serialised model, on the GPU with the ordinal `gpu`, or on the first.

    Without `cpu_fallback`, a node that the provider declines is an error. The provider is added to `session_options`,
    so those serve one call.
    """
    import onnxruntime as ort

    devices = {int(device.ep_metadata["ordinal"]): device for device in _require_devices()}
    if gpu is not None and gpu not in devices:
        raise ValueError(f"hip-ep offers no GPU {gpu}, only {', '.join(map(str, sorted(devices)))}")
    options = ort.SessionOptions() if session_options is None else session_options
    if not cpu_fallback:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices(
        [devices[next(iter(devices)) if gpu is None else gpu]], dict(provider_options or {})
    )
    # ONNX Runtime's wrapper would otherwise answer an error by moving the whole model to the CPU. It ignores the last
    # argument, which keeps `install` from choosing another GPU.
    return ort.InferenceSession(model, options, enable_fallback=False, hip_ep_has_provider=True)


def genai_config(folder: str | os.PathLike[str], **provider_options: object) -> "og.Config":
    """A config for `onnxruntime_genai.Model` that runs the folder on the GPU, whatever providers the folder names.

    Its cache lies in host memory, where the GPU uses it. With no GPU it raises an error.
    """
    import onnxruntime_genai as og

    from onnxruntime_ep_hip import _genai

    return _genai.on_gpu(og.Config(_genai.adapted(os.fspath(folder), provider_options)), provider_options)
