"""Makes random weights that are quantised in blocks."""

import numpy as np
from numpy.typing import DTypeLike

from harness.graph import F64, U8, Array


def pack(values: Array, bits: int) -> Array:
    per_byte = 8 // bits
    padded = np.pad(values, [(0, 0), (0, -values.shape[1] % per_byte)]).reshape(len(values), -1, per_byte)
    return np.asarray((padded << np.arange(per_byte) * bits).sum(-1), U8)


def quantized(
    dtype: DTypeLike, rows: int, depth: int, bits: int, block: int, zero_points: str | None
) -> tuple[Array, Array, Array | None, Array]:
    """The operator's weights, scales and zero points, and the matrix that they stand for."""
    rng, blocks = np.random.default_rng(depth), -(-depth // block)
    values = rng.integers(0, 2**bits, (rows, blocks * block))
    scales = (rng.uniform(0.5, 2, (rows, blocks)) * rng.choice([-1, 1], (rows, blocks)) / 2**bits).astype(dtype)
    zeros, given = np.full((rows, blocks), 2 ** (bits - 1)), None
    if zero_points == "packed":
        given = pack(zeros := rng.integers(0, 2**bits, (rows, blocks)), bits)
    elif zero_points == "float":
        given = zeros = rng.uniform(0, 2**bits, (rows, blocks)).astype(dtype)
    matrix = (values - zeros.repeat(block, 1).astype(F64)) * scales.repeat(block, 1)
    return pack(values, bits), scales, given, matrix[:, :depth]
