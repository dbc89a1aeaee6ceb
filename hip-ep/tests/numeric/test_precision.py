"""The option `precision`, and `accuracy_level`: float32 models on matrix cores."""

import ml_dtypes
import numpy as np
import pytest

from harness import F16, F32, I64, U8, Graph, assert_close, check, cpu_session, provider_session, random_inputs
from harness.compare import TOLERANCE

FP16 = {"precision": "fp16"}
HALF = TOLERANCE["float16"]


def families(result):
    return [launch["kernel"].split("_")[0:2] for launch in result.launches]


def weight(g, *shape, gain=1.0):
    return g.const((g.rng.standard_normal(shape) * gain / np.sqrt(shape[0])).astype(F32))


def perceptron(gain=1.0):
    g = Graph()
    hidden = g.Relu(g.MatMul(g.input(F32, ["n", 32], name="x"), weight(g, 32, 96, gain=gain)))
    return g.output(g.MatMul(hidden, weight(g, 96, 48)))


@pytest.mark.simulator
@pytest.mark.parametrize(("precision", "dtype"), [("fp16", F16), ("bf16", ml_dtypes.bfloat16)])
def test_operands_are_rounded_and_sums_are_not(precision, dtype):
    g = Graph()
    weights = g.rng.standard_normal((200, 40)).astype(F32)
    g.output(g.MatMul(g.input(F32, ["n", 200]), weights))
    rounded = lambda x: x.astype(dtype).astype(np.float64)  # noqa: E731
    reference = lambda x: (rounded(x) @ rounded(weights)).astype(F32)  # noqa: E731
    assert check(g, {"n": 3}, {"n": 70}, reference=reference, options={"precision": precision}).count("wmma")


@pytest.mark.simulator
def test_the_default_is_exact_and_the_option_beats_the_variable(monkeypatch):
    assert not check(perceptron(), {"n": 20}).count("wmma")
    monkeypatch.setenv("HIP_EP_PRECISION", "FP16 ")
    assert check(perceptron(), {"n": 20}, tolerance=HALF).count("wmma")
    assert not check(perceptron(), {"n": 20}, options={"precision": "exact"}).count("wmma")
    with pytest.raises(Exception, match="precision must be exact, fp16 or bf16, not 'int8'"):
        provider_session(perceptron(), options={"precision": "int8"})
    monkeypatch.setenv("HIP_EP_PRECISION", "half")
    with pytest.raises(Exception, match="HIP_EP_PRECISION must be exact, fp16 or bf16, not 'half'"):
        provider_session(perceptron())


@pytest.mark.simulator
def test_convolutions_pass_halves_to_each_other():
    g = Graph()
    x = g.input(F32, ["n", 3, 12, 12])
    for channels in (3, 32, 32):
        x = g.Relu(g.Conv(x, g.weight(F32, [32, channels, 3, 3], (-0.2, 0.2)), g.weight(F32, [32]), pads=[1] * 4))
    result = check(g.output(x), {"n": 2}, tolerance=HALF, options=FP16)
    assert families(result)[-3:] == [["mma", "f16"]] * 3
    assert result.launches[-2]["bytes"]["global_written"] == 2 * 32 * 144 * 2


def attention(spelled, gain=1.0):
    g = Graph(opset=23)
    q, k, v = (g.input(F32, [1, 2, "n", 32]) for _ in range(3))
    v = g.Mul(v, gain)
    if not spelled:
        return g.output(g.Attention(q, k, v, is_causal=1))
    return g.output(g.MatMul(g.Softmax(g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), 0.2)), v))


@pytest.mark.simulator
@pytest.mark.parametrize("spelled", [False, True])
def test_attention_stores_no_scores_and_stays_wide_for_large_values(spelled):
    assert ["attention", "f16"] in families(check(attention(spelled), {"n": 70}, tolerance=HALF, options=FP16))
    result = check(attention(spelled, 1e6), {"n": 70}, options=FP16)
    assert ["attention", "float"] in families(result)


@pytest.mark.simulator
def test_a_tensor_that_overflows_stays_wide_from_then_on():
    g = perceptron(gain=1000)
    large = random_inputs(g, {"n": 20})["x"] * 1000
    assert ["gemm", "float"] not in families(check(g, {"n": 20}, tolerance=HALF, options=FP16))
    result = check(g, {"n": 20}, {"x": large}, {"n": 20}, tolerance=HALF, options=FP16)
    assert families(result)[-2:] == [["mma", "f16"], ["gemm", "float"]]


def test_infinities_and_nans_pass_through():
    x = np.ones((4, 32), F32)
    x[1, 3], x[2, 5] = np.inf, np.nan
    g = Graph()
    check(
        g.output(g.MatMul(g.input(F32, [4, 32], name="x"), weight(g, 32, 16))), {"x": x}, tolerance=HALF, options=FP16
    )


@pytest.mark.parametrize("gain", [1e-7, 1e6])
def test_weights_out_of_range_stay_wide(gain):
    g = Graph()
    check(g.output(g.MatMul(g.input(F32, ["n", 32]), weight(g, 32, 48, gain=gain))), {"n": 9}, options=FP16)


def test_angles_logarithms_counts_and_transforms_stay_exact():
    g = Graph(opset=17)
    x, counts = g.input(F32, ["n", 32], (0, 1)), g.input(I64, ["n", 32], (0, 9999))
    g.output(g.Sin(g.MatMul(x, weight(g, 32, 24))), g.MatMul(g.Cast(counts, to=F32), weight(g, 32, 24)))
    g.output(g.Log(g.MatMul(g.Mul(x, 1e-9), g.weight(F32, [32, 24], (0, 1)))), g.DFT(g.Unsqueeze(x, [2]), axis=1))
    check(g, {"n": 9}, options=FP16)


def test_an_epcontext_keeps_its_precision_and_survives_an_overflow(tmp_path):
    g, context = perceptron(gain=1000), tmp_path / "model_ctx.onnx"
    config = {"ep.context_enable": "1", "ep.context_file_path": str(context)}
    mixed = provider_session(g.save(tmp_path / "model.onnx"), options=FP16, config=config)
    stored, small = provider_session(context), random_inputs(g, {"n": 5})
    np.testing.assert_array_equal(stored.run(None, small)[0], mixed.run(None, small)[0])
    large = {"x": small["x"] * 1000}
    assert_close(stored.run(None, large)[0], cpu_session(g).run(None, large)[0], HALF)


def test_a_native_epcontext_reports_an_overflow(tmp_path):
    g, context = perceptron(gain=1000), tmp_path / "model_ctx.onnx"
    config = {"ep.context_enable": "1", "ep.context_file_path": str(context)}
    provider_session(g.save(tmp_path / "model.onnx"), options=FP16 | {"artifact_format": "NATIVE"}, config=config)
    with pytest.raises(Exception, match="too large for float16"):
        provider_session(context).run(None, {"x": np.full((5, 32), 1e3, F32)})


def quantized(level):
    g = Graph()
    x = g.input(F32, ["n", 128], name="x")
    x = g.LayerNormalization(x, g.input(F32, [1], (1, 2), name="gain"))
    parts = [g.weight(U8, [48, 4, 16], (0, 256)), g.weight(F32, [48 * 4], (0.01, 0.1))]
    return g.output(g.MatMulNBits(x, *parts, K=128, N=48, block_size=32, accuracy_level=level, domain="com.microsoft"))


@pytest.mark.simulator
@pytest.mark.parametrize("level", [0, 1, 2, 3, 4])
def test_an_accuracy_level_permits_matrix_cores(level):
    cases, tolerance = [{"n": 1}, {"n": 4}, {"n": 40}], HALF if level >= 2 else None
    result = check(quantized(level), *cases, reference=quantized(0), tolerance=tolerance)
    assert bool(result.count("wmma")) == (level >= 2)
    check(quantized(level), {"n": 1, "gain": [1e6]}, reference=quantized(0))


@pytest.mark.parametrize("precision", ["exact", "fp16"])
def test_the_profile_says_when_the_option_would_pay(precision, monkeypatch, capfd):
    monkeypatch.setenv("HIPDNN_EP_PERF", "1")
    check(perceptron(), {"n": 200}, tolerance=HALF, options={"precision": precision})
    assert ("precision=fp16 lets them use matrix cores" in capfd.readouterr().err) == (precision == "exact")


@pytest.mark.parametrize("at", [(0, 0), (69, 95), (37, 50)])
def test_one_element_that_overflows_is_noticed_wherever_it_lies(at):
    g = Graph()
    bias = np.zeros((70, 96), F32)
    hidden = g.Add(g.MatMul(g.input(F32, [70, 32]), weight(g, 32, 96)), g.input(F32, bias.shape, name="bias"))
    bias[at] = 1e5
    check(g.output(g.MatMul(hidden, weight(g, 96, 48))), {"bias": bias}, tolerance=HALF, options=FP16)
