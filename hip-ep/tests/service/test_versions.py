"""Other versions of ONNX Runtime than the pinned one, which every other test uses. They are fetched into .deps."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness import ROOT
from harness.processes import run_python

pytestmark = pytest.mark.full


def python_path(version):
    folder = ROOT / ".deps" / f"onnxruntime-{version}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            target = Path(scratch, "target")
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target]
            subprocess.run([*pip, f"onnxruntime=={version}"], check=True)
            target.rename(folder)
    return f"{folder}:{ROOT / 'hip-ep/tests'}"


def test_an_older_version_gets_a_message():
    # The only one whose Python can load a plugin.
    version = "1.23.2"
    code = f"""
    import pytest
    from harness.sessions import provider_device
    with pytest.raises(Exception, match="hip-ep needs ONNX Runtime 1.24 or later, not {version}"):
        provider_device()
    cpu_session(perceptron()).run(None, random_inputs(perceptron(), {{"n": 3}}))
    """
    run_python(code, PYTHONPATH=python_path(version))


@pytest.mark.parametrize("version", ["1.24.1", "1.27.0"])
def test_a_supported_version_works(version, tmp_path):
    code = f"""
    import onnx, pathlib, pytest
    assert ort.__version__ == "{version}"
    check(perceptron(), {{"n": 3}}, {{"n": 3}}, {{"n": 0}}, {{"n": 40}})
    check(split_by_foreign(), {{"n": 5}}, fallback=True)

    path = pathlib.Path({str(tmp_path)!r}, "model.onnx")
    onnx.save(perceptron().model(), path, save_as_external_data=True, size_threshold=0)
    check(path, {{"n": 3}}, config={{"ep.context_enable": "1"}})
    result = check(path.with_name("model_ctx.onnx"), {{"n": 3}}, reference=perceptron())

    binding = result.session.io_binding()
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(result.inputs["x"], "gpu", 0, vendor_id=0x1002))
    binding.bind_output(result.session.get_outputs()[0].name)
    result.session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu()[0], result.outputs[0])

    g = Graph()
    with pytest.raises(Exception, match="an index is out of range"):
        provider_session(g.output(g.Gather([1.0], g.input(I64, [1], name="i")))).run(None, {{"i": np.array([1])}})
    """
    run_python(code, PYTHONPATH=python_path(version))
