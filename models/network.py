"""A PyTorch module with what it takes to feed and export it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Network:
    module: torch.nn.Module
    # Seeded inputs for a batch size, by name, in the order of the module's arguments.
    inputs: Callable[[int], dict[str, torch.Tensor]]
    output: str
    # For each input and for the output, the names of the dimensions that stay dynamic.
    dynamic_axes: dict[str, dict[int, str]]

    def export(self, path: Path) -> None:
        inputs = self.inputs(2)
        with warnings.catch_warnings(), torch.no_grad():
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
