"""Settings for tests that run many steps or a large model."""

import pytest

from harness.install import provider_library


@pytest.fixture
def unchecked(monkeypatch: pytest.MonkeyPatch) -> None:
    """Turns off the simulator's race check and counters, which make it several times slower."""
    monkeypatch.delenv("HIP_EP_SIM_CHECK")
    monkeypatch.delenv("HIP_EP_SIM_STATS")


@pytest.fixture
def amdgpu(monkeypatch: pytest.MonkeyPatch) -> None:
    """Points onnxruntime-genai at the provider, which logs each run."""
    monkeypatch.setenv("AMDGPU_EP_PATH", str(provider_library()))
    monkeypatch.setenv("HIPDNN_EP_STRICT", "1")
    monkeypatch.setenv("HIPDNN_EP_DEBUG", "1")
