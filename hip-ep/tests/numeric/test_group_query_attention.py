"""GroupQueryAttention, with caches that are separate or updated in place."""

import numpy as np
import onnxruntime as ort
import pytest

from harness import (
    F16,
    F32,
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


def model(dtype, size=32, packed=False, extra=(), **attributes):
    g = Graph()
    counts = [HEADS + 2 * KEY_HEADS] if packed else [HEADS, KEY_HEADS, KEY_HEADS]
    inputs = [g.input(dtype, ["batch", "new", count * size]) for count in counts] + [None] * (3 - len(counts))
    inputs += [g.input(dtype, ["batch", KEY_HEADS, "past", size], name=name) for name in ("past_key", "past_value")]
    inputs += [g.input(I32, ["batch"], name="lengths"), g.input(I32, [], name="total")]
    inputs += [g.weight(dtype, [400, size // 2], (-1, 1)) if attributes.get("do_rotary") else None for _ in range(2)]
    inputs += [
        g.input(I64, ["batch", "new"], (0, 400)) if "positions" in extra else None,
        g.input(dtype, [1, HEADS, "new", "keys"]) if "bias" in extra else None,
        g.weight(dtype, [HEADS]) if "sink" in extra else None,
    ]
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
    check(g, {**step(20, 9), "keys": 29}, {**step(130, 1), "keys": 131})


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


@pytest.mark.parametrize("length", [256, 2**31 - 1, -5])
def test_a_length_outside_the_cache_fails_that_run_alone(length):
    g = model(F16)
    session, inputs = provider_session(g), random_inputs(g, UNEVEN)
    with pytest.raises(Exception, match="out of range"):
        session.run(None, inputs | {"lengths": np.array([5, length, 9], I32)})
    assert_close(session.run(None, inputs)[0], cpu_session(g).run(None, inputs)[0])
