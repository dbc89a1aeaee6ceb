"""hip-mlir-opt beyond what LIT covers: LLVM's own parser, and files that are not clean text."""

import os
import shutil
import subprocess

import pytest

from harness import F16, F32, I64, ROOT, U8, Graph, run_tool

SAMPLES = [ROOT / "lit/tests/text" / name for name in ("onnx.mlir", "primitives.mlir")]


def llvm_mlir_opt(text):
    program = os.environ.get("MLIR_OPT") or shutil.which("mlir-opt-22")
    assert program, "LLVM's mlir-opt-22 is missing; `cargo xtask test` fetches it, or set MLIR_OPT"
    command = [program, "--allow-unregistered-dialect", "--split-input-file"]
    command += ["--mlir-print-debuginfo", "--mlir-print-local-scope"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def reprint(text):
    return run_tool("hip-mlir-opt", "--split-input-file", stdin=text).stdout


def assert_llvm_keeps_the_meaning(text):
    assert "func.func @main_graph" in text
    assert reprint(llvm_mlir_opt(text)) == reprint(text)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_llvm_reads_what_we_print_and_we_read_what_it_prints(sample):
    assert_llvm_keeps_the_meaning(reprint(sample.read_text()))


def test_llvm_reads_the_providers_dumps(tmp_path):
    g = Graph()
    x = g.Gather(g.weight(F16, [40, 64]), g.input(I64, ["batch", "length"], name='ids "é"'))
    x = g.LayerNormalization(x, g.weight(F16, [64]), g.weight(F16, [64]))
    scores = g.Softmax(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1])))
    packed = [g.weight(U8, [32, 2, 16]), g.weight(F16, [64])]
    y = g.MatMulNBits(g.MatMul(scores, x), *packed, domain="com.microsoft", K=64, N=32, bits=4, block_size=32)
    z = g.ScatterND(g.input(F32, [9, 8]), g.input(I64, [2, 1]), g.input(F32, [2, 8]), reduction="add")
    g.output(y, *g.TopK(g.CumSum(z, 1), [3], outputs=2)).save(tmp_path / "m.onnx")
    run_tool("hip-onnx-runner", "-m", "m.onnx", "--no-run", "--dump-compiler-mlir", "--mlir-dump-dir=.", cwd=tmp_path)
    dumps = [path.read_text("utf-8") for path in sorted(tmp_path.glob("*.mlir"))]
    for operation in ["onnx.Custom", "hip.attention", "hip.quantized_contract", "hip.scatter", "hip.scan", "hip.sort"]:
        assert any(f'"{operation}"' in text for text in dumps), operation
    for text in dumps:
        assert reprint(text) == text
        assert llvm_mlir_opt(text).count('"hip.') == text.count('"hip.')


def test_windows_text_reads_like_clean_text(tmp_path):
    for sample in [*SAMPLES, ROOT / "lit/tests/text/errors.mlir"]:
        (tmp_path / "w.mlir").write_bytes(b"\xef\xbb\xbf" + sample.read_bytes().replace(b"\n", b"\r\n"))
        shutil.copy(sample, tmp_path / "c.mlir")
        flags = ["--split-input-file", "--verify-diagnostics"]
        windows, clean = (run_tool("hip-mlir-opt", tmp_path / name, *flags) for name in ("w.mlir", "c.mlir"))
        assert windows.stdout == clean.stdout


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "bad.mlir:1:1: error: there is no function @main_graph"),
        (b"module {\n  func.func @main_graph(%x: tensor<4xf32", "bad.mlir:2:41: error: expected '>', found the end"),
        (b"ML\xefR\x0d", "MLIR bytecode"),
        ("module {}".encode("utf-16"), "UTF-16"),
        (b"\x08\x07\n\x12\x87\x80", "bad.mlir:2:2: error: this is not MLIR text"),
    ],
)
def test_a_bad_file_leaves_the_output_alone(tmp_path, contents, message):
    (tmp_path / "bad.mlir").write_bytes(contents)
    (tmp_path / "out.mlir").write_text("precious")
    assert message in run_tool("hip-mlir-opt", "bad.mlir", "-o", "out.mlir", cwd=tmp_path, status=1).stderr
    assert (tmp_path / "out.mlir").read_text() == "precious"


def test_the_command_line():
    assert "--convert-onnx-to-hip" in run_tool("hip-mlir-opt", "-help").stdout
    assert "hip,onnx" in run_tool("hip-mlir-opt", "--show-dialects").stdout
    assert "lost.mlir" in run_tool("hip-mlir-opt", "lost.mlir", status=1).stderr
    assert "--no-such-pass" in run_tool("hip-mlir-opt", "--no-such-pass", status=1).stderr
    assert "unknown GPU architecture 'gfx9999'" in run_tool("hip-mlir-opt", "--hip-arch=gfx9999", status=1).stderr
