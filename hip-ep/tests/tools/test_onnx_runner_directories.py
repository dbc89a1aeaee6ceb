"""hip-onnx-runner -L dir1,dir2."""

import numpy as np
import pytest

from harness import F16, F32, I64, U8, run_tool

NAN, INF = np.nan, np.inf


@pytest.fixture
def compare(tmp_path):
    def run(first, second, *flags, status=0):
        for folder, files in {"a": first, "b": second}.items():
            (tmp_path / folder).mkdir(exist_ok=True)
            for name, array in files.items():
                array.tofile(tmp_path / folder / name)
        return run_tool("hip-onnx-runner", "-L", "a,b", *flags, cwd=tmp_path, status=status)

    return run


def test_the_printed_lines(compare):
    first = {"x_fp32.bin": F32([3, 4, INF]), "n_i64.bin": I64([12, 0]), "e_u8.bin": U8([]), "h_fp16.bin": F16([NAN])}
    second = first | {"x_fp32.bin": F32([0, 0, INF]), "n_i64.bin": I64([0, 0]), "other.txt": U8([1])}
    assert compare(first, second).stdout.splitlines() == [
        "e_u8.bin: L2(diff) = 0 (0 bytes, u8 element-wise)",
        "h_fp16.bin: L2(diff) = 0 (2 bytes, fp16 element-wise; 1 elems compared)",
        "n_i64.bin: L2(diff) = 12 (16 bytes, i64 element-wise; 2 elems)",
        "x_fp32.bin: L2(diff) = 5 (12 bytes, fp32 element-wise; 2 elems compared, 1 element(s) skipped (non-finite))",
        "Combined L2 (stacked diffs): 13 (total_elems: 6, total_used_elems: 5, skipped_nonfinite: 1)",
    ]


def test_the_tolerance_is_relative_to_the_second(compare):
    files = {"x_fp32.bin": F32([101])}, {"x_fp32.bin": F32([100])}
    compare(*files, "--tolerance", "0.01")
    assert "relative L2 = 0.01 " in compare(*files, "--tolerance", "0.00995", status=1).stderr


@pytest.mark.parametrize(("ours", "theirs"), [(NAN, 1), (1, INF), (INF, -INF), (NAN, INF)])
def test_a_non_finite_value_on_one_side_is_a_mismatch(compare, ours, theirs):
    done = compare({"x_fp16.bin": F16([ours])}, {"x_fp16.bin": F16([theirs])}, status=1)
    assert "on one side only" in done.stderr and "no finite pair" in done.stderr
    assert done.stdout.splitlines()[-1].startswith("Combined L2")


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({}, {"x_u8.bin": U8([1])}, "No .bin files in a"),
        ({"x_u8.bin": U8([1])}, {"y_u8.bin": U8([1])}, "Only in first dir:\n  x_u8.bin\nOnly in second dir:\n  y_u8"),
        ({"x_u8.bin": U8([1])}, {"x_u8.bin": U8([1, 2])}, "Size mismatch for x_u8.bin"),
        ({"x_fp32.bin": U8([1])}, {"x_fp32.bin": U8([1])}, "not whole fp32 elements"),
        ({"x_f24.bin": U8([1])}, {"x_f24.bin": U8([1])}, "Unknown element type"),
    ],
)
def test_directories_that_cannot_be_compared(compare, first, second, cause):
    assert cause in compare(first, second, status=1).stderr


def test_a_missing_directory(tmp_path):
    assert "directory lost" in run_tool("hip-onnx-runner", "-L", "lost", "-L", ".", cwd=tmp_path, status=1).stderr
