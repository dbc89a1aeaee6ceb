"""Einsum, determinants, Fourier transforms and losses."""

import numpy as np
import pytest

from harness import F32, F64, I64, Graph, check

SIZES = {"b": "n", "i": 5, "j": 7, "k": 4, "h": 3}


@pytest.mark.parametrize(
    "equation", ["bihk,bjhk->bhij", "ij,jk,kb", "bii->bi", "bi,j->jb", "...ij,...jk->...ki", "bij,k->", "bi,bi->b"]
)
def test_einsum(equation):
    g = Graph()
    terms = equation.partition("->")[0].replace("...", "bh").split(",")
    g.output(g.Einsum(*(g.input(F64, [SIZES[letter] for letter in term]) for term in terms), equation=equation))
    check(g, {"n": 6}, {"n": 1}, reference=lambda *operands: np.einsum(equation, *operands))


def test_determinants_pivot():
    g = Graph()
    g.output(g.Det(g.input(F64, [3, "n", "n"], name="x")))
    singular_and_swapped = [np.ones((3, 3)), np.eye(3)[[1, 0, 2]], np.eye(3)[[1, 2, 0]] * 2]
    check(g, {"n": 9}, {"n": 1}, {"x": singular_and_swapped}, reference=np.linalg.det)


def parts(z):
    return np.stack([z.real, z.imag], -1).astype(F32)


def test_fourier_transforms():
    g = Graph()
    real, both = g.input(F32, [2, "n", 3, 1]), g.input(F32, [2, "n", 3, 2])
    g.output(g.DFT(real, None, 1, onesided=1), g.DFT(both, 20, 1), g.DFT(both, inverse=1))
    g.output(g.DFT(both, None, 1, inverse=1, onesided=1))

    def reference(real, both):
        z = both[..., 0] + 1j * both[..., 1].astype(F64)
        spectra = [np.fft.rfft(real[..., 0], axis=1), np.fft.fft(z, 20, axis=1), np.fft.ifft(z)]
        return [*map(parts, spectra), np.fft.irfft(z, axis=1)[..., None].astype(F32)]

    check(g, {"n": 16}, {"n": 45}, reference=reference)


def test_a_mel_spectrogram():
    g = Graph()
    spectra = g.STFT(g.input(F32, [2, "n", 1]), 16, g.HannWindow(g.input(I64, [], name="size")))
    g.output(g.MatMul(g.ReduceSumSquare(spectra, [-1], keepdims=0), g.MelWeightMatrix(6, 64, 8000, 60.0, 3800.0)))
    check(g, {"n": 300, "size": 64}, optimize=False)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_cross_entropy(reduction):
    g = Graph()
    inputs = g.input(F32, ["n", 6, 4]), g.input(I64, ["n", 4], (0, 6)), g.input(F32, [6], (0.5, 2))
    g.output(*g.SoftmaxCrossEntropyLoss(*inputs, ignore_index=2, reduction=reduction, outputs=2))
    check(g, {"n": 9})
