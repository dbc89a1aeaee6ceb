"""Sends the sessions and the genai models that a program opens to the provider, whatever providers it names."""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from onnxruntime_ep_hip import _require_devices, get_ep_name
from onnxruntime_ep_hip._imports import when_imported

_DEFAULTS = {"announce": "1", "progress_bar": "1"}
_options: dict[str, str] = {}
_has_started = False
_lock = threading.Lock()


def start(provider_options: Mapping[str, object]) -> None:
    """Loads nothing: a program may yet fork, set variables, or import a PyTorch whose HIP runtime we should share."""
    global _options, _has_started
    with _lock:
        _options = {key: str(value) for key, value in provider_options.items()}
        is_first, _has_started = not _has_started, True
    if is_first:
        when_imported("onnxruntime", _redirect_sessions)
        when_imported("onnxruntime_genai", _redirect_genai)


def _providers(named: Any, their_options: Any) -> list[tuple[str, dict[str, str]]]:
    """Ours alone, with any options that the program gave it. ONNX Runtime adds the CPU's."""
    _require_devices()
    pairs = [entry if isinstance(entry, tuple) else (entry, {}) for entry in named or []]
    given = dict(zip(named, their_options, strict=False) if named and their_options else pairs)
    return [(get_ep_name(), _DEFAULTS | given.get(get_ep_name(), {}) | _options)]


@contextmanager
def _overriding(sess_options: Any) -> Iterator[None]:
    """While a session opens with our provider in place of those in `sess_options`."""
    saved = sess_options and sess_options.optimized_model_filepath
    if sess_options and sess_options.has_providers():
        warnings.filterwarnings("ignore", "Specified 'providers'/'provider_options' when creating InferenceSession")
    try:
        if saved:
            sess_options.optimized_model_filepath = ""
        yield
    finally:
        if saved:
            sess_options.optimized_model_filepath = saved


def _redirect_sessions(ort: ModuleType) -> None:
    # The class itself changes, so that its subclasses and the names already bound to it follow.
    session = ort.InferenceSession
    create, set_providers = session.__init__, session.set_providers

    @functools.wraps(create)
    def create_on_gpu(
        self: Any,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        if kwargs.pop("hip_ep_has_provider", False):
            create(self, path_or_bytes, sess_options, providers, provider_options, **kwargs)
            return
        ours = _providers(providers, provider_options)
        if sess_options and sess_options.optimized_model_filepath:
            # ONNX Runtime cannot save nodes that a provider has compiled, so a session on the CPU writes the file.
            create(self, path_or_bytes, sess_options, ["CPUExecutionProvider"], **kwargs)
        with _overriding(sess_options):
            # ONNX Runtime would otherwise answer an error by moving the whole model to the CPU.
            create(self, path_or_bytes, sess_options, ours, **kwargs | {"enable_fallback": False})

    @functools.wraps(set_providers)
    def stay_on_gpu(self: Any, providers: Any = None, provider_options: Any = None) -> None:
        if get_ep_name() not in self.get_providers():
            set_providers(self, _providers(providers, provider_options))

    session.__init__, session.set_providers = create_on_gpu, stay_on_gpu


def _redirect_genai(og: ModuleType) -> None:
    create: Callable[..., None] = og.Model.__init__
    read: Callable[..., None] = og.Config.__init__

    def read_for_gpu(self: Any, folder: Any) -> None:
        from onnxruntime_ep_hip import _genai

        read(self, _genai.adapted(folder, _DEFAULTS | _options) if isinstance(folder, str) else folder)

    def create_on_gpu(self: Any, config: Any) -> None:
        from onnxruntime_ep_hip import _genai

        config = config if isinstance(config, og.Config) else og.Config(config)
        create(self, _genai.on_gpu(config, _DEFAULTS | _options))

    og.Config.__init__, og.Model.__init__ = read_for_gpu, create_on_gpu
