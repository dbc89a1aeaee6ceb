"""Settings for tests that run many steps or a large model."""

import pytest

from harness.install import provider_library


@pytest.fixture
def unchecked(monkeypatch: pytest.MonkeyPatch) -> None:
    """Turns off the simulator's race check and counters, which make it several times slower."""
    monkeypatch.delenv("HIP_EP_SIM_CHECK")
    monkeypatch.delenv("HIP_EP_SIM_STATS")


@pytest.fixture
def strict(monkeypatch: pytest.MonkeyPatch) -> None:
    """The provider may leave no node to the CPU, and logs each run."""
    monkeypatch.setenv("HIPDNN_EP_STRICT", "1")
    monkeypatch.setenv("HIPDNN_EP_DEBUG", "1")


@pytest.fixture
def amdgpu(monkeypatch: pytest.MonkeyPatch, strict: None) -> None:
    """Points onnxruntime-genai's AMDGPU route at the provider."""
    monkeypatch.setenv("AMDGPU_EP_PATH", str(provider_library()))
