"""What genai's AMDGPU route does to the provider's memory, and the provider survives."""

import numpy as np
import onnxruntime as ort
import pytest

from harness import F32, assert_close, cpu_session, provider_session, random_inputs
from harness.genai import write_folder
from harness.processes import run_python
from harness.samples import perceptron
from models.decoders import SHAPES


def test_a_cache_outlives_the_allocator_that_a_second_model_drops(tmp_path, amdgpu, unchecked):
    code = f"""
    import os, pathlib
    from harness.genai import *
    folder = pathlib.Path({str(write_folder(SHAPES["llama-3.1-8b"].small(), tmp_path))!r})
    prompts = [5, 6, 7], [90, 80, 70, 60]
    ours = [start(og.Model(str(folder)), prompt) for prompt in prompts]
    for generator, prompt in zip(ours, prompts):
        assert_same_steps(generate(generator, 3), generate(start(cpu_model(folder), prompt), 3))
    # genai would free the first cache through an object of ORT's that it has deleted.
    os._exit(0)
    """
    run_python(code)


@pytest.mark.full
@pytest.mark.stand_in
def test_a_block_is_freed_through_its_released_allocator_or_through_another():
    code = """
    import ctypes
    from ctypes import byref, c_size_t
    from harness.install import provider_library
    from harness.ort_api import api_base, call_entry, get
    from harness.resources import simulator_report
    CREATE_ALLOCATOR, RELEASE_ALLOCATOR, ALLOC, FREE = 9, 10, 1, 2

    library, factory, info = ctypes.CDLL(str(provider_library())), c_size_t(), get("CreateMemoryInfo", b"Hip", 0, 0, 0)
    assert not library.CreateEpFactories(b"hipgpu", c_size_t(api_base()), None, byref(factory), 1, byref(c_size_t()))

    def create():
        allocator = c_size_t()
        assert not call_entry(factory.value, CREATE_ALLOCATOR, factory, info, None, byref(allocator))
        return allocator.value

    first = create()
    blocks = [call_entry(first, ALLOC, first, 4 << 20) for _ in range(2)]
    call_entry(factory.value, RELEASE_ALLOCATOR, factory, first)
    second = create()
    blocks.append(call_entry(second, ALLOC, second, 4 << 20))
    assert len(set(blocks)) == 3
    for allocator, block in zip([second, first, second], blocks):
        call_entry(allocator, FREE, allocator, block)
    call_entry(factory.value, RELEASE_ALLOCATOR, factory, second)
    assert not library.ReleaseEpFactory(factory)
    assert simulator_report()["live"]["allocations"] == 0
    """
    assert run_python(code).stderr == ""


def test_slices_of_device_tensors_that_are_labelled_as_the_hosts():
    """They are too large to lie in an integrated GPU's host memory, so the host cannot touch them."""
    model, rows = perceptron(), 40_000
    session, x = provider_session(model), random_inputs(model, {"n": rows})["x"]
    given, taken = (
        ort.OrtValue.ortvalue_from_numpy(array, "gpu", 0, vendor_id=0x1002) for array in (x, np.zeros((rows, 8), F32))
    )
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, F32, [5, 16], given.data_ptr() + 3 * 16 * 4)
    binding.bind_output(session.get_outputs()[0].name, "cpu", 0, F32, [5, 8], taken.data_ptr() + 7 * 8 * 4)
    session.run_with_iobinding(binding)
    expected = np.zeros((rows, 8), F32)
    expected[7:12] = cpu_session(model).run(None, {"x": x[3:8]})[0]
    assert_close(taken.numpy(), expected)
