"""Decoders with seeded int4 weights, in the form that onnxruntime-genai's builder emits. They need only `onnx`."""

from models.decoders.layers import write
from models.decoders.shapes import SHAPES, Shape

__all__ = ["SHAPES", "Shape", "write"]
