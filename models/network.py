"""A PyTorch module with what it takes to feed and export it."""

import math
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch

from models.manifest import ModelError


@dataclass(frozen=True)
class Network:
    module: torch.nn.Module
    # Seeded inputs for a batch size, by name, in the order of the module's arguments.
    inputs: Callable[[int], dict[str, torch.Tensor]]
    output: str
    # For each input and for the output, the names of the dimensions that stay dynamic.
    dynamic_axes: dict[str, dict[int, str]]
    # Puts the module in the state in which it is exported.
    exporting: Callable[[], AbstractContextManager[None]] = nullcontext
    # The names of the outputs after the first.
    more_outputs: tuple[str, ...] = ()

    def export(self, path: Path, exporter: str = "torchscript") -> None:
        """`exporter` is one of PyTorch's two: `torchscript`, which traces, or `dynamo`."""
        inputs = self.inputs(2)
        settings: dict[str, dict[str, object]] = {
            "torchscript": {"dynamo": False, "opset_version": 17, "dynamic_axes": self.dynamic_axes},
            "dynamo": {
                "dynamo": True,
                "opset_version": 20,
                "dynamic_shapes": [self.dynamic_axes.get(name) for name in inputs],
                "external_data": False,
                "verbose": False,
            },
        }
        with warnings.catch_warnings(), torch.no_grad(), self.exporting():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                self.module,
                tuple(inputs.values()),
                str(path),
                input_names=list(inputs),
                output_names=[self.output, *self.more_outputs],
                **settings[exporter],
            )
        if next(self.module.parameters()).dtype == torch.float16:
            _require_half_weights(path)


def seeded_normal(*shape: int, dtype: str) -> torch.Tensor:
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1)).to(getattr(torch, dtype))


def seed_vectors(module: torch.nn.Module) -> None:
    """Biases start as zeros and scales as ones, which would hide an operator that ignores them."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)


def _require_half_weights(path: Path) -> None:
    """One stray float32 value makes the exporter promote the layers after it, weights included."""
    for weight in onnx.load(path).graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT and math.prod(weight.dims) > 1:
            raise ModelError(f"{path.name} should be float16, but its weight {weight.name} was exported as float32")
