"""The kernel cache and the compiler's worker processes."""

import stat

import pytest

from harness import assert_close, check, cpu_session, provider_session, random_inputs
from harness.processes import partial_install, run_python
from harness.samples import perceptron

LIBRARIES = ("lib/libhipgpu.so", "lib/libhip_ep_sim.so", "lib/rocm")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HIP_EP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels-v1"


def test_a_warm_start_compiles_nothing(cache, monkeypatch):
    monkeypatch.setenv("HIP_EP_FORBID_COMPILE", "1")
    with pytest.raises(Exception, match="not in the cache, and HIP_EP_FORBID_COMPILE is set"):
        provider_session(perceptron())
    monkeypatch.setenv("HIP_EP_FORBID_COMPILE", "0")
    provider_session(perceptron())
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
    monkeypatch.setenv("HIP_EP_FORBID_COMPILE", "1")
    check(perceptron(seed=1), {"n": 3})


def test_new_shapes_compile_nothing(cache):
    model = perceptron()
    session = provider_session(model)
    for entry in list(cache.iterdir()):
        entry.unlink()
    for n in (1, 0, 7, 64, 300):
        inputs = random_inputs(model, {"n": n})
        assert_close(session.run(None, inputs)[0], cpu_session(model).run(None, inputs)[0])
    assert not list(cache.iterdir())


def test_a_cache_that_others_can_write_is_not_trusted(cache, monkeypatch, capfd):
    provider_session(perceptron())
    cache.chmod(0o777)
    monkeypatch.setenv("HIP_EP_FORBID_COMPILE", "1")
    with pytest.raises(Exception, match="not in the cache"):
        provider_session(perceptron())
    assert "other users can write to it" in capfd.readouterr().err


def test_kernels_compile_in_workers(cache):
    loaded = run_python("check(perceptron(), {'n': 2}); print(open('/proc/self/maps').read())").stdout
    assert "libhipgpu" in loaded and "libhiprtc" not in loaded and "libnvrtc" not in loaded
    assert list(cache.iterdir())


@pytest.mark.simulator
def test_a_library_deployed_alone_compiles_in_process(cache, tmp_path):
    alone = partial_install(tmp_path / "alone", *LIBRARIES)
    code = "check(perceptron(), {'n': 2}); print(open('/proc/self/maps').read())"
    assert "libhiprtc" in run_python(code, HIP_EP_INSTALL_DIR=alone).stdout
