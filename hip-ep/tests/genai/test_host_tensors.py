"""On the route of `genai_config`, the GPU uses genai's tensors where they lie."""

import dataclasses

import onnxruntime_genai as og
import pytest

from harness.genai import assert_same_steps, cpu_model, generate, start, write_folder
from harness.processes import run_python
from models.decoders import SHAPES
from onnxruntime_ep_hip import genai_config

pytestmark = [pytest.mark.simulator, pytest.mark.usefixtures("strict")]

LONGEST = 8192
SHAPE = dataclasses.replace(SHAPES["llama-3.1-8b"].small(), positions=LONGEST)
CACHE_BYTES_PER_TOKEN = SHAPE.layers * 2 * SHAPE.key_heads * SHAPE.head_size * 2
PRELUDE = """
    import ctypes, gc, os, pathlib, onnxruntime_ep_hip as hip, onnxruntime_genai as og
    from harness.genai import *
    from harness.ort_api import call, get
    from harness.resources import counted, simulator_report
    folder = pathlib.Path(os.environ["FOLDER"])
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(SHAPE, tmp_path_factory.mktemp("decoder"))


@pytest.mark.parametrize("arch", ["gfx1151", pytest.param("gfx1100", marks=pytest.mark.full)])
def test_a_step_copies_no_more_for_a_longer_cache(folder, arch, unchecked):
    """An integrated GPU's host copies tensors of up to 1 MB itself, uncounted, so each of the cache's is larger."""
    code = f"""
    def copied(model, context, max_length):
        generator = start(model, 1 + np.arange(context) % 499, max_length)
        first = generate(generator, 3)
        with counted() as totals:
            last = generate(generator, 1)
        return totals["copied_bytes"], (first[0] + last[0], first[1] + last[1])

    ours, cpu = og.Model(hip.genai_config(folder)), cpu_model(folder)
    least, _ = copied(ours, 4, 64)
    for context, max_length in [(4, {LONGEST}), (520, {LONGEST})]:
        count, steps = copied(ours, context, max_length)
        assert count <= least <= 4096, (count, least)
        assert_same_steps(steps, copied(cpu, context, max_length)[1])

    # The count does see a cache that travels, as it does under any other name.
    og.register_execution_provider_library("plain", hip.get_library_path())
    config = og.Config(str(folder))
    config.clear_providers()
    config.append_provider("plain")
    del ours
    assert copied(og.Model(config), 4, {LONGEST})[0] >= 2 * {LONGEST * CACHE_BYTES_PER_TOKEN}
    """
    run_python(PRELUDE + code, FOLDER=folder, HIP_EP_SIM_ARCH=arch)


@pytest.mark.full
def test_beams_and_a_cache_that_grows_are_not_copied(folder, unchecked):
    """genai makes such a cache anew at each step. Without unified memory, the driver makes every copy."""
    code = """
    ours, cpu = og.Model(hip.genai_config(folder)), cpu_model(folder)
    for beams in (1, 2):
        search = {"num_beams": beams, "past_present_share_buffer": False}
        generator, reference = (start(model, range(1, 41), 64, **search) for model in (ours, cpu))
        for _ in range(3):
            with counted() as totals:
                generator.generate_next_token()
            reference.generate_next_token()
        # One of the cache's four tensors has 10 KB for each beam.
        assert 0 < totals["copied_bytes"] < 4096, totals
        assert generator.get_sequence(0).tolist() == reference.get_sequence(0).tolist()
    """
    run_python(PRELUDE + code, FOLDER=folder, HIP_EP_UNIFIED_MEMORY=0)


def test_memory_that_comes_back_is_used_afresh(folder):
    """Caches are freed and their addresses reused, beside one that lives on, and by a model on the CPU."""
    ours, cpu = og.Model(genai_config(folder)), cpu_model(folder)
    lasting = [start(model, [3, 4, 5]) for model in (ours, cpu)]
    for turn in range(4):
        prompt = range(10 * turn + 1, 10 * turn + 6)
        assert_same_steps(*(generate(start(model, prompt, 32 << turn % 2), 3) for model in (ours, cpu)))
        assert_same_steps(*(generate(generator, 1) for generator in lasting))


@pytest.mark.stand_in
def test_the_default_allocator_is_served_only_while_a_session_is_open(folder):
    code = """
    def allocate(size):
        '''An address, and whether the driver was asked for it.'''
        before = simulator_report()["live"]["allocations"]
        address = get("AllocatorAlloc", allocator, size)
        ctypes.memset(address, 7, size)
        return address, simulator_report()["live"]["allocations"] > before

    allocator = get("GetAllocatorWithDefaultOptions")
    early = get("AllocatorAlloc", allocator, 1 << 20)
    model = og.Model(hip.genai_config(folder))
    small, large = allocate(4095), allocate(3 << 20)
    assert (small[1], large[1]) == (False, True)
    if not os.fork():
        os._exit(allocate(5 << 20)[1])
    assert os.wait()[1] == 0

    os.environ["HIP_EP_SIM_FAIL"] = "hipHostMalloc:1"
    retried = allocate(7 << 20)
    try:
        raise SystemExit(get("AllocatorAlloc", allocator, 1 << 60))
    except RuntimeError as error:
        assert "alloc" in str(error), error

    del model
    late = allocate(9 << 20)
    assert not late[1] and ctypes.string_at(large[0], 3 << 20) == b"\\7" * (3 << 20)
    for address in (early, small[0], large[0], retried[0], late[0]):
        call("AllocatorFree", allocator, address)
    # Closing a session gives the driver all that is idle.
    og.Model(hip.genai_config(folder))
    assert simulator_report()["live"]["allocations"] == 0
    """
    assert "each run will copy a tensor" in run_python(PRELUDE + code, FOLDER=folder).stderr


@pytest.mark.full
@pytest.mark.parametrize("ending", ["pass", "ctypes.CDLL(None).exit(0)"])
def test_exiting_with_a_live_generator(folder, ending):
    code = f"""
    generator = start(og.Model(hip.genai_config(folder)), [1, 2, 3])
    generate(generator, 2)
    {ending}
    """
    assert "hip-ep:" not in run_python(PRELUDE + code, FOLDER=folder).stderr


@pytest.mark.full
def test_the_first_of_several_gpus_serves(folder):
    code = """
    steps = [generate(start(model, [1, 2, 3]), 3) for model in (og.Model(hip.genai_config(folder)), cpu_model(folder))]
    assert_same_steps(*steps)
    """
    run_python(PRELUDE + code, FOLDER=folder, HIP_EP_SIM_ARCH="gfx1151,gfx1100")
