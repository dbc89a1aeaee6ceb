"""PagedAttention, which the CPU provider lacks, against a reference in NumPy."""

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest

from harness import F16, F32, F64, I8, I32, Graph, assert_close, check, provider_session, random_inputs, record_launches

PAGES, PAGE_SIZE, POSITIONS = 40, 16, 256
FP8 = ml_dtypes.float8_e4m3fn


def step(*sequences, pages=PAGES):
    """The case of a batch, from each sequence's past length and its number of new tokens."""
    pasts, counts = np.array(sequences).T
    needed = -(-(pasts + counts) // PAGE_SIZE)
    free, table = iter(np.random.default_rng(0).permutation(PAGES)), np.full((len(pasts), needed.max() + 1), -1)
    for row, count in zip(table, needed, strict=True):
        row[:count] = [next(free) for _ in range(count)]
    sizes = {"tokens": counts.sum(), "pages": pages, "page_size": PAGE_SIZE}
    return sizes | {"bounds": np.cumsum([0, *counts]), "pasts": pasts, "table": table}


PROMPT, DECODE = step((0, 37)), step((5, 1), (150, 1), (16, 1))
MIXED = step((70, 1), (3, 41), (9, 0), (0, 16), (31, 2))


def paged(heads=(4, 2), size=32, packed=False, extras=False, cache=F16, scales=None, **attributes):
    """A model, and the function that it computes. `extras` are sinks, and norms of the queries and keys."""
    g, widths = Graph(), [count * size for count in (*heads, heads[1])]
    inputs = [g.input(F16, ["tokens", width]) for width in ([sum(widths)] if packed else widths)] + [None] * 2 * packed
    inputs += [g.input(cache, ["pages", "page_size", heads[1], size], name=name) for name in ("keys", "values")]
    inputs += [g.input(I32, shape, name=name) for name, shape in [("bounds", ["b1"]), ("pasts", ["b"])]]
    angles = g.rng.uniform(0, 6, (POSITIONS, size // 4))
    cos, sin = np.cos(angles).astype(F16), np.sin(angles).astype(F16)
    sinks, *gains = (g.rng.normal(1, 0.3, count).astype(F16) if extras else None for count in (heads[0], size, size))
    shape = {"PER_TENSOR": [1], "PER_CHANNEL": [heads[1], 1, size]}.get(scales)
    steps = [g.rng.uniform(0.02, 0.04, shape).astype(F32) if scales else None for _ in range(2)]
    inputs += [g.input(I32, ["b", "columns"], name="table"), cos, sin, None, sinks, *gains, *steps, np.int32([0, 0])]
    attributes |= {"num_heads": heads[0], "kv_num_heads": heads[1], "k_quant_type": scales, "v_quant_type": scales}
    g.output(*g.PagedAttention(*inputs, outputs=3, domain="com.microsoft", **attributes))

    def embedded(x, gain, positions):
        if extras:
            x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain
        if attributes.get("do_rotary"):
            pairs = np.arange(size // 2)
            first, second = pairs.reshape(-1, 2).T if attributes.get("rotary_interleaved") else pairs.reshape(2, -1)
            turned = (x[..., first] + 1j * x[..., second]) * (cos + 1j * sin.astype(F64))[positions, None]
            x[..., first], x[..., second] = turned.real, turned.imag
        return x

    def reference(*given):
        *parts, keys, values, bounds, pasts, table = given
        parts = np.split(np.concatenate(parts, 1).astype(F64), np.cumsum(widths[:2]), 1)
        q, k, v = (part.reshape(len(part), -1, size) for part in parts)
        caches, y = [keys.copy(), values.copy()], np.zeros_like(q)
        for start, end, past, pages in zip(bounds, bounds[1:], pasts, table, strict=False):
            all_, seen = np.arange(past + end - start), []
            slots, new = pages[all_ // PAGE_SIZE] * PAGE_SIZE + all_ % PAGE_SIZE, all_[past:]
            for pool, x, scale in zip(
                caches, [embedded(k[start:end], gains[1], new), v[start:end]], steps, strict=True
            ):
                pool, scale = pool.reshape(-1, heads[1], size), F32(1) if scale is None else scale.squeeze()
                x = x.astype(F32) / scale
                pool[slots[past:]] = np.clip(np.rint(x), -128, 127) if cache == I8 else x
                seen.append(np.repeat(pool[slots].astype(F64) * scale, heads[0] // heads[1], 1))
            scores = np.einsum("qhd,khd->hqk", embedded(q[start:end], gains[0], new), seen[0])
            scores *= attributes.get("scale", size**-0.5)
            if cap := attributes.get("softcap"):
                scores = np.tanh(scores / cap) * cap
            behind = new[:, None] - all_
            visible = (behind < attributes.get("local_window_size", 1e9)) & (
                (behind >= 0) | (not attributes.get("is_causal", 1))
            )
            weights = np.exp(scores) * visible
            total = weights.sum(-1, keepdims=True) + (np.exp(sinks.astype(F64))[:, None, None] if extras else 0)
            y[start:end] = np.einsum("hqk,khd->qhd", weights / total, seen[1])
        return [y.reshape(len(y), -1).astype(F16), *caches]

    return g, reference


@pytest.mark.parametrize(
    "form",
    [
        {"packed": True, "do_rotary": 1},
        {"heads": (7, 1), "extras": True, "do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 20},
        pytest.param({"heads": (2, 2), "is_causal": 0, "softcap": 2.0, "scale": 0.3}, marks=pytest.mark.full),
        pytest.param({"heads": (2, 1), "size": 512}, marks=pytest.mark.full),
        pytest.param({"cache": I8, "scales": "PER_CHANNEL"}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_prompts_and_steps(form):
    g, reference = paged(**form)
    check(g, PROMPT, DECODE, MIXED, reference=reference)


@pytest.mark.full
def test_a_cache_of_8_bit_floats():
    """ONNX Runtime's Python takes no such arrays, so the model casts to them and back."""
    g, reference = paged(cache=FP8, scales="PER_TENSOR")
    node = g.proto.node.pop()
    for position, value in zip((3, 4), g.proto.input[3:5], strict=True):
        value.type.tensor_type.elem_type = g.proto.input[0].type.tensor_type.elem_type
        node.input[position] = g.Cast(value.name, to=FP8)
    g.proto.node.append(node)
    del g.proto.output[1:]
    g.output(*(g.Cast(present, to=F16) for present in node.output[1:]))

    def rounded(q, k, v, keys, values, *rest):
        return [x.astype(F16) for x in reference(q, k, v, keys.astype(FP8), values.astype(FP8), *rest)]

    check(g, MIXED, reference=rounded)


@pytest.mark.simulator
def test_bound_caches_are_updated_in_place_and_unused_pages_are_not_read():
    g, reference = paged(packed=True, do_rotary=1)
    session, traffic = provider_session(g), []
    for pages in (PAGES, 20 * PAGES):
        inputs, binding = random_inputs(g, DECODE | {"pages": pages}), session.io_binding()
        for name in ("keys", "values"):
            inputs[name][np.setdiff1d(np.arange(pages), inputs["table"])] = np.nan
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output(session.get_outputs()[0].name)
        for name, output in zip(("keys", "values"), session.get_outputs()[1:], strict=True):
            cache = ort.OrtValue.ortvalue_from_numpy(inputs[name], "gpu", 0, 0x1002)
            binding.bind_ortvalue_input(name, cache)
            binding.bind_ortvalue_output(output.name, cache)
        with record_launches() as launches:
            session.run_with_iobinding(binding)
        for actual, expected in zip(binding.copy_outputs_to_cpu(), reference(*inputs.values()), strict=True):
            assert_close(actual, expected)
        traffic.append([launch["bytes"] for launch in launches])
    assert traffic[0] == traffic[1]


def test_malformed_batches_fail_the_run():
    g = paged(packed=True, do_rotary=1)[0]
    session, unmapped = provider_session(g), DECODE["table"].copy()
    unmapped[1, 2] = -1
    for damage in [{"table": unmapped}, {"pasts": [5, 200, 16]}, {"pasts": [-1, 5, 5]}, {"bounds": [0, 1, 2, 2]}]:
        with pytest.raises(Exception, match="out of range"):
            session.run(None, random_inputs(g, DECODE | damage))
