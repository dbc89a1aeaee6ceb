"""Points the configs of onnxruntime-genai at the provider."""

import atexit
import functools
import json
import math
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnxruntime_genai as og

from onnxruntime_ep_hip import _require_devices, get_ep_name, get_library_path
from onnxruntime_ep_hip._short_names import in_ascii

# Not AMDGPU: there genai refuses a second turn and beams, and crashes once a second model opens. Under a name with
# this ending, the provider uses genai's host tensors where they lie.
NAME = f"{get_ep_name()}_host"
CONFIG = "genai_config.json"
DEFAULT_BLOCK_TOKENS = 256

_lock = threading.Lock()


@functools.cache
def _register() -> None:
    og.register_execution_provider_library(NAME, get_library_path())


def on_gpu(config: og.Config, provider_options: Mapping[str, object]) -> og.Config:
    """Moves the decoder, and every session that has no options of its own."""
    _require_devices()
    with _lock:
        _register()
    config.clear_providers()
    config.append_provider(NAME)
    for key, value in provider_options.items():
        config.set_provider_option(NAME, key, str(value))
    return config


def adapted(folder: str, provider_options: Mapping[str, object]) -> str:
    """`folder`, or a stand-in for it with what its config needs besides `on_gpu`."""
    try:
        text = Path(folder, CONFIG).read_text("utf-8-sig")
        config = json.loads(text)
        _move_parts(config["model"], provider_options)
        _size_paged_cache(config)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError):
        # genai says what is wrong with it.
        return folder
    if config == json.loads(text):
        return folder
    source = Path(folder).resolve()
    files = frozenset((path.name, path.lstat().st_mtime_ns) for path in source.iterdir() if path.name != CONFIG)
    return _stand_in(source, files, json.dumps(config, ensure_ascii=False))


def _move_parts(model: dict[str, Any], provider_options: Mapping[str, object]) -> None:
    """genai takes the providers of an encoder and the like only from the file: an overlay merely clears them."""
    for options in _session_options(model):
        if options is not model.get("decoder", {}).get("session_options"):
            options["provider_options"] = [{NAME: {key: str(value) for key, value in provider_options.items()}}]


def _size_paged_cache(config: dict[str, Any]) -> None:
    """genai would size it by the free memory, which off CUDA is an unset variable. It gets room for one context."""
    if (batching := config.get("engine", {}).get("dynamic_batching")) is not None:
        blocks = math.ceil(config["model"]["context_length"] / batching.get("block_size", DEFAULT_BLOCK_TOKENS))
        batching.setdefault("num_blocks", blocks)


def _session_options(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        if isinstance(options := value.get("session_options"), dict):
            yield options
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _session_options(item)


@functools.cache
def _stand_in(source: Path, files: frozenset[tuple[str, int]], config: str) -> str:
    """A folder of links that lasts as long as the process, since genai reads a tokenizer only when asked for one."""
    scratch = Path(tempfile.mkdtemp(prefix="hip-ep-"))
    atexit.register(_remove, scratch, os.getpid())
    folder = scratch / source.name
    folder.mkdir(exist_ok=True)
    for name, _ in files:
        _link(source / name, folder / name)
    (folder / CONFIG).write_text(config, "utf-8")
    return str(in_ascii(folder))


def _remove(scratch: Path, owner: int) -> None:
    """A forked child leaves it to its parent."""
    if os.getpid() == owner:
        shutil.rmtree(scratch, ignore_errors=True)


def _link(source: Path, target: Path) -> None:
    """Windows allows few users a symbolic link, and a hard one only within a volume."""
    try:
        target.symlink_to(source, source.is_dir())
    except OSError:
        if source.is_dir():
            shutil.copytree(source, target, copy_function=_share)
        else:
            _share(source, target)


def _share(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
