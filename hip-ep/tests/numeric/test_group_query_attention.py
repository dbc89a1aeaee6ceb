"""GroupQueryAttention, with caches that are separate or updated in place."""

import numpy as np
import onnxruntime as ort
import pytest

from harness import (
    F16,
    F32,
    I8,
    I32,
    I64,
    Graph,
    assert_close,
    check,
    cpu_session,
    provider_session,
    random_inputs,
    record_launches,
)

HEADS, KEY_HEADS = 6, 2


def model(dtype, size=32, packed=False, extra=(), keys="new", **attributes):
    g = Graph()
    counts = [HEADS + 2 * KEY_HEADS] if packed else [HEADS, KEY_HEADS, KEY_HEADS]
    inputs = [g.input(dtype, ["batch", keys if at else "new", count * size]) for at, count in enumerate(counts)]
    inputs += [None] * (3 - len(counts))
    kind = attributes.get("k_quant_type")
    inputs += [
        g.input(I8 if kind else dtype, ["batch", KEY_HEADS, "past", size], name=name)
        for name in ("past_key", "past_value")
    ]
    inputs += [g.input(I32, ["batch"], name="lengths"), g.input(I32, [], name="total")]
    inputs += [g.weight(dtype, [400, size // 2], (-1, 1)) if attributes.get("do_rotary") else None for _ in range(2)]
    inputs += [
        g.input(I64, ["batch", "new"], (0, 400)) if "positions" in extra else None,
        g.input(dtype, [1, HEADS, "new", "keys"]) if "bias" in extra else None,
        g.weight(dtype, [HEADS]) if "sink" in extra else None,
    ]
    scales = {"PER_TENSOR": [1], "PER_CHANNEL": [1, KEY_HEADS, 1, size]}
    inputs += [g.input(F32, scales[kind], name=name) if kind else None for name in ("key_scale", "value_scale")]
    inputs += [g.input(dtype, [size], name=name) if "norms" in extra else None for name in ("q_norm", "k_norm")]
    inputs += [g.input(I32, ["batch"], name="counts")] if "counts" in extra else []
    while inputs[-1] is None:
        inputs.pop()
    attributes |= {"num_heads": HEADS, "kv_num_heads": KEY_HEADS, "domain": "com.microsoft"}
    return g.output(*g.GroupQueryAttention(*inputs, outputs=3, **attributes))


def step(past, new, batch=1):
    return {"batch": batch, "new": new, "past": past, "lengths": [past + new - 1] * batch, "total": past + new}


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(
    "form",
    [
        {"size": 128},
        {"size": 256, "scale": 0.05},
        {"size": 64, "packed": True, "do_rotary": 1, "extra": ["sink"], "local_window_size": 20},
        {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 2.0},
        {"smooth_softmax": 1},
    ],
    ids=str,
)
def test_prompt_chunk_and_decode(dtype, form):
    check(model(dtype, **form), step(0, 45, batch=2), step(45, 70), step(300, 1, batch=2), step(0, 1))


@pytest.mark.parametrize("dtype", [F16, F32])
def test_positions_and_a_bias(dtype):
    g = model(dtype, do_rotary=1, extra=["positions", "bias"])
    check(g, {**step(20, 9), "keys": 29}, {**step(130, 1), "keys": 131}, {**step(0, 5, batch=2), "keys": 5})


@pytest.mark.parametrize(("dtype", "keys"), [(F16, "keys"), (F32, 0)])
def test_a_cache_that_another_layer_has_filled(dtype, keys):
    cases = [step(8, 1, batch=2) | {"past": 9}, step(20, 3) | {"past": 30}, step(0, 4) | {"past": 4}]
    if keys:
        cases = [case | {"keys": 0} for case in cases] + [step(8, 2) | {"keys": 2}]
    check(model(dtype, keys=keys, do_rotary=1), *cases)


@pytest.mark.parametrize("dtype", [F16, F32])
def test_the_unfilled_end_of_a_separate_present_is_zero(dtype):
    uneven = {"batch": 3, "new": 1, "past": 40, "lengths": [30, 0, 7], "total": 31}
    check(model(dtype, do_rotary=1), uneven, uneven | {"past": 30}, step(0, 5) | {"past": 9})


def filled(cache, lengths):
    return np.concatenate([cache[batch, :, : length + 1] for batch, length in enumerate(lengths)], axis=1)


def run_in_place(session, inputs):
    """Runs with each cache in device memory, bound as both past and present."""
    binding, caches = session.io_binding(), []
    names = [output.name for output in session.get_outputs()]
    for name, array in inputs.items():
        if not name.startswith("past"):
            binding.bind_cpu_input(name, array)
    binding.bind_output(names[0])
    for name, present in zip(("past_key", "past_value"), names[1:], strict=True):
        caches.append(ort.OrtValue.ortvalue_from_numpy(inputs[name], "gpu", 0, 0x1002))
        binding.bind_ortvalue_input(name, caches[-1])
        binding.bind_ortvalue_output(present, caches[-1])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


UNEVEN = {"batch": 3, "new": 1, "past": 256, "lengths": [200, 0, 77], "total": 201}


@pytest.mark.parametrize("dtype", [F16, F32])
def test_an_uneven_batch_updates_its_cache_in_place_and_never_reads_the_unfilled_part(dtype):
    g = model(dtype, do_rotary=1)
    inputs = random_inputs(g, UNEVEN)
    expected = cpu_session(g).run(None, inputs)
    for batch, length in enumerate(UNEVEN["lengths"]):
        inputs["past_key"][batch, :, length:] = inputs["past_value"][batch, :, length:] = np.nan
    actual = run_in_place(provider_session(g), inputs)
    assert_close(actual[0], expected[0])
    for ours, theirs in zip(actual[1:], expected[1:], strict=True):
        assert_close(filled(ours, UNEVEN["lengths"]), filled(theirs, UNEVEN["lengths"]))


@pytest.mark.simulator
def test_a_cache_bound_to_itself_is_not_copied():
    g = model(F16)
    session = provider_session(g)
    with record_launches() as launches:
        run_in_place(session, random_inputs(g, UNEVEN))
    assert [launch["kernel"].split("_")[0] for launch in launches] == ["scatter", "attention", "rows"]


@pytest.mark.simulator
def test_two_layers_with_heads_of_512_share_a_cache_in_place():
    """As in Gemma 4, the second layer brings no keys, and reads what the first has just written."""
    g = model(F16, size=512)
    (y, *cache), empty = g.proto.node[-1].output, g.Slice(g.proto.input[1].name, [0], [0], [1])
    sizes = {"num_heads": HEADS, "kv_num_heads": KEY_HEADS, "domain": "com.microsoft"}
    g.proto.output[0].name = g.GroupQueryAttention(y, empty, empty, *cache, "lengths", "total", outputs=3, **sizes)[0]
    session, cpu = provider_session(g), cpu_session(g)
    for case in (step(20, 9), step(70, 1, batch=2)):
        inputs = random_inputs(g, case | {"past": 80})
        with record_launches() as launches:
            actual = run_in_place(session, inputs)
        assert_close(actual[0], cpu.run(None, inputs)[0])
        assert not any(launch["kernel"].startswith(("copy", "pointwise")) for launch in launches)


@pytest.mark.parametrize("length", [256, 2**31 - 1, -5])
def test_a_length_outside_the_cache_fails_that_run_alone(length):
    g = model(F16)
    session, inputs = provider_session(g), random_inputs(g, UNEVEN)
    with pytest.raises(Exception, match="out of range"):
        session.run(None, inputs | {"lengths": np.array([5, length, 9], I32)})
    assert_close(session.run(None, inputs)[0], cpu_session(g).run(None, inputs)[0])


@pytest.mark.parametrize("dtype", [F16, F32])
def test_a_prompt_padded_on_the_right(dtype):
    g, lengths = model(dtype, do_rotary=1), [39, 6, 0]
    inputs = random_inputs(g, {"batch": 3, "new": 40, "past": 64, "lengths": lengths, "total": 40})
    expected, session = cpu_session(g).run(None, inputs), provider_session(g)
    # onnxruntime-genai gives the cache's length as the total.
    for total in (40, 64):
        actual = run_in_place(session, inputs | {"total": np.array(total, I32)})
        assert_close(filled(actual[0][:, None], lengths), filled(expected[0][:, None], lengths))
        for ours, theirs in zip(actual[1:], expected[1:], strict=True):
            assert_close(filled(ours, lengths), filled(theirs, lengths))


def test_chunks_padded_on_the_right():
    g, counts, lengths = model(F16, do_rotary=1, extra=["counts"]), [8, 3, 1], [27, 2, 399]
    inputs = random_inputs(g, {"batch": 3, "new": 8, "past": 410, "lengths": lengths, "total": 410, "counts": counts})
    actual = run_in_place(provider_session(g), inputs)
    cpu = cpu_session(model(F16, do_rotary=1))
    for row, count in enumerate(counts):
        alone = {name: x[row : row + 1] for name, x in inputs.items() if name not in ("counts", "total")}
        alone |= {name: x[:, :count] for name, x in alone.items() if x.ndim == 3}
        expected = cpu.run(None, alone | {"total": np.array(lengths[row] + 1, I32)})
        assert_close(actual[0][row, :count], expected[0][0])
        assert_close(actual[1][row, :, : lengths[row] + 1], expected[1][0, :, : lengths[row] + 1])


@pytest.mark.parametrize(("dtype", "run"), [(F16, run_in_place), (F32, lambda session, x: session.run(None, x))])
@pytest.mark.parametrize("capacity", [8, 13, 64])
def test_a_cache_of_the_window(dtype, run, capacity):
    g = model(dtype, do_rotary=1, extra=["sink"], local_window_size=8, sliding_window_cache=1)
    session, cpu, total, caches = provider_session(g), cpu_session(g), 0, {}
    for new in [5, 1, 1, 1, 1, 4, 1, 30, 1, 1, 1, 1, 1, 1, 3]:
        inputs = random_inputs(g, step(total, new) | {"past": capacity} | caches, seed=total)
        actual, expected, total = run(session, inputs), cpu.run(None, inputs), total + new
        assert_close(actual[0], expected[0])
        held = next(count for count in range(total, 0, 7 - capacity) if count <= capacity)
        for ours, theirs in zip(actual[1:], expected[1:], strict=True):
            assert_close(ours[:, :, :held], theirs[:, :, :held])
            ours[:, :, held:] = 0
        caches = {"past_key": actual[1], "past_value": actual[2]}


@pytest.mark.simulator
def test_a_cache_of_the_window_that_is_long_enough_is_not_copied():
    g = model(F16, local_window_size=8, sliding_window_cache=1)
    session = provider_session(g)
    with record_launches() as launches:
        run_in_place(session, random_inputs(g, UNEVEN | {"past": 4096}))
    assert sum(launch["bytes"]["global_written"] for launch in launches) < 100_000


@pytest.mark.parametrize(("dtype", "kind"), [(F16, "PER_CHANNEL"), (F32, "PER_TENSOR")])
def test_a_cache_of_int8(dtype, kind):
    g = model(dtype, k_quant_type=kind, v_quant_type=kind, kv_cache_bit_width=8)
    inputs = random_inputs(g, step(70, 3))
    # Powers of two, so that the reference can work on exactly the values that the cache stands for.
    scales = [inputs[name] for name in ("key_scale", "value_scale")]
    for scale in scales:
        scale[...] = 2.0 ** np.random.default_rng(scale.size).integers(-6, -4, scale.shape)
    actual = provider_session(g).run(None, inputs)

    plain = {name: x for name, x in inputs.items() if "scale" not in name}
    for name, past, scale, cache in zip(list(inputs)[1:3], ["past_key", "past_value"], scales, actual[1:], strict=True):
        new = np.clip(np.rint(inputs[name].reshape(1, 3, KEY_HEADS, -1).swapaxes(1, 2) / scale), -128, 127)
        assert_close(cache, np.concatenate([inputs[past], new.astype(I8)], 2))
        plain[name] = (new * scale).swapaxes(1, 2).reshape(1, 3, -1).astype(dtype)
        plain[past] = (inputs[past] * scale).astype(dtype)
    assert_close(actual[0], cpu_session(model(dtype)).run(None, plain)[0])


@pytest.mark.parametrize("dtype", [F16, F32])
def test_norms_of_queries_and_keys(dtype):
    g = model(dtype, extra=["norms"], qk_norm_epsilon=0.1)
    cpu = cpu_session(model(dtype))

    def normal(x, weight):
        heads = x.reshape(*x.shape[:2], -1, len(weight)).astype(F32)
        return (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 0.1) * weight).reshape(x.shape).astype(dtype)

    def reference(q, k, *rest):
        inputs = [normal(q, rest[-2]), normal(k, rest[-1]), *rest[:-2]]
        return cpu.run(None, {value.name: x for value, x in zip(cpu.get_inputs(), inputs, strict=True)})

    check(g, step(0, 20, batch=2), step(70, 1), reference=reference)


@pytest.mark.simulator
@pytest.mark.parametrize("size", [64, 128])
def test_a_long_cache_is_decoded_by_many_workgroups_with_little_lds(size):
    result = check(model(F16, size), step(700, 5), step(700, 6), step(1100, 1), step(2100, 1))
    (launch,) = (launch for launch in result.launches if launch["kernel"].startswith("attention"))
    assert launch["grid"][0] == 32 * KEY_HEADS
    assert launch["lds_size"] <= 16 << 10
