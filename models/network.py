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

    def export(self, path: Path) -> None:
        inputs = self.inputs(2)
        with warnings.catch_warnings(), torch.no_grad(), self.exporting():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                self.module,
                tuple(inputs.values()),
                str(path),
                input_names=list(inputs),
                output_names=[self.output],
                dynamic_axes=self.dynamic_axes,
                opset_version=17,
                dynamo=False,
            )
        if next(self.module.parameters()).dtype == torch.float16:
            _require_half_weights(path)


def _require_half_weights(path: Path) -> None:
    """One stray float32 value makes the exporter promote the layers after it, weights included."""
    for weight in onnx.load(path).graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT and math.prod(weight.dims) > 1:
            raise ModelError(f"{path.name} should be float16, but its weight {weight.name} was exported as float32")
