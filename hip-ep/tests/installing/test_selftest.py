"""`hip-ep doctor` and `hip-ep selftest`, on a simulator that is sound and on one with defects."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys

import pytest

from harness import INSTALL, ROOT

pytestmark = pytest.mark.stand_in


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel's package around the installation, in a Python that cannot import onnx."""
    folder = tmp_path_factory.mktemp("Zoë's secret project")
    package = shutil.copytree(ROOT / "hip-ep/python/onnxruntime_ep_hip", folder / "onnxruntime_ep_hip")
    for name in ("bin", "lib"):
        (package / name).symlink_to(INSTALL / name)
    (folder / "onnx.py").write_text("raise ImportError('the wheel does not depend on onnx')")
    return folder


@pytest.fixture
def hip_ep(site, tmp_path):
    def run(*arguments, status=0, **variables):
        ours = {"PYTHONPATH": site, "HIP_EP_SIM_STATS": tmp_path / "launches", "HIP_EP_SIM_CHECK": 0, **variables}
        environment = os.environ | {name: str(value) for name, value in ours.items()}
        command = [sys.executable, "-m", "onnxruntime_ep_hip", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done

    return run


def rows(report):
    """The words after each check's name."""
    return {line.split()[0]: line.split()[1:3] for line in report.splitlines() if re.match("[a-z]", line)}


def launches(folder):
    return [json.loads(line) for line in (folder / "launches").read_text().splitlines()]


def test_the_doctor_describes_the_gpus_and_what_to_know_of_them(hip_ep):
    text = hip_ep("doctor", HIP_EP_SIM_ARCH="gfx1151,gfx1030,gfx1100", HIP_EP_SIM_VERSION=70253211).stdout
    assert re.findall(r"(\S+) +Device .*?(gfx\d+)", text) == [("-", "gfx1030"), ("ok", "gfx1100"), ("ok", "gfx1151")]
    assert (text.count("HIP 7.2.53211"), text.count("stale data"), text.count("ttm.pages_limit")) == (2, 2, 1)
    assert re.search("PROBLEM +Device .*'gfx1030'", hip_ep("doctor", status=1, HIP_EP_SIM_ARCH="gfx1030").stdout)


def test_the_doctor_outlives_a_runtime_that_crashes(hip_ep, tmp_path):
    (tmp_path / "lib").mkdir()
    source = "#include <stdlib.h>\n__attribute__((constructor)) static void crash(void) { abort(); }"
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", tmp_path / "lib/libamdhip64.so"], input=source.encode(), check=True
    )
    text = hip_ep("doctor", status=1, THEROCK_DIST=tmp_path, HIP_EP_DEVICE="hip").stdout
    assert re.search("PROBLEM +Device +the driver crashes", text) and "Kernel cache" in text
    report = hip_ep("selftest", "--device", "hip", status=1, THEROCK_DIST=tmp_path).stdout
    assert "FAILED: no device could be opened\n    crash: Aborted" in report


def test_a_sound_device_passes_and_the_report_names_no_one(hip_ep, site, tmp_path):
    private = {"HIP_PATH": site / "rocm", "ROCR_VISIBLE_DEVICES": "GPU-3f50506172fc1a63"}
    done = hip_ep("selftest", "scan", "bandwidth", **private)
    report = (tmp_path / "hip-ep-selftest.txt").read_text()
    assert report == done.stdout and report.startswith("hip-ep selftest, report format 1") and "\nPASSED" in report
    assert rows(report)["scan"] == ["ok", "ok"] and float(rows(report)["bandwidth"][1]) > 0
    assert {launch["graph"] for launch in launches(tmp_path) if "scan" in launch["kernel"]} == {False, True}
    assert "libhipgpu.so" in report and "HIP_EP_DEVICE=sim" in report
    for secret in ("secret", "3f5050", str(ROOT), str(tmp_path), os.environ["HIP_EP_CACHE_DIR"]):
        assert secret not in report


def test_paths_and_names_are_taken_out_of_messages(site):
    public = "/opt/rocm-7.2.1/lib/libhiprtc.so; --device /dev/kfd --device /dev/dri; 3 GB/s and/or"
    cases = {
        "cannot load /srv/Zoë Smith/my rocm/lib/libamdhip64.so: gone": "cannot load .../libamdhip64.so: gone",
        r"cannot load C:\Users\Zoë Smith\rocm\amdhip64_7.dll": "cannot load .../amdhip64_7.dll",
        "/home/zoe/work/x.so; /home/zoe": ".../x.so; ...",
        public: public,
        f"zoe at {platform.node()}": "<name> at <name>",
    }
    code = "import sys, onnxruntime_ep_hip._selftest.privacy as p\nfor text in sys.argv[1:]: print(p.scrub(text))"
    environment = {"PYTHONPATH": str(site), "HOME": "/home/zoe", "USER": "zoe", "PYTHONUTF8": "1"}
    printed = subprocess.check_output([sys.executable, "-c", code, *cases], env=environment, encoding="utf-8")
    assert printed.splitlines() == list(cases.values())


@pytest.mark.parametrize(
    ("defect", "status", "detail"),
    [
        ({"HIP_EP_SIM_DEFECT": "skip:graph"}, "wrong", "off by"),
        ({"HIP_EP_SIM_DEFECT": "crash:graph"}, "crash", "Aborted; HIP_EP_SIM_DEFECT: crashing in kernel"),
        ({"HIP_EP_SIM_DEFECT": "hang:graph"}, "hang", "no answer in 4 s"),
        ({"HIP_EP_SIM_FAIL": "hipGraphLaunch:1"}, "error", "hipGraphLaunch failed"),
    ],
)
def test_a_broken_graph_is_caught_and_the_test_goes_on(hip_ep, defect, status, detail):
    timeout = ["--timeout", "4"] if status == "hang" else []
    report = hip_ep("selftest", "scan", "bandwidth", *timeout, status=1, **defect).stdout
    assert (rows(report)["scan"], rows(report)["bandwidth"][0]) == (["ok", status], "ok")
    assert detail in report and "workaround: HIP_EP_GRAPH_REPLAY=0\n" in report and "\nFAILED: scan (" in report


def test_a_graph_that_was_never_built_does_not_pass(hip_ep):
    report = hip_ep("selftest", "scatter", status=1, HIP_EP_SIM_FAIL="hipGraphCreate:1").stdout
    assert rows(report)["scatter"] == ["ok", "error"] and "built no graph" in report


def test_a_setting_that_mends_direct_launches_is_found(hip_ep):
    report = hip_ep("selftest", "sort", status=1, HIP_EP_SIM_DEFECT="skip:unified", HIP_EP_SIM_ARCH="gfx1151").stdout
    assert rows(report)["sort"] == ["wrong", "wrong"] and "workaround: HIP_EP_UNIFIED_MEMORY=0\n" in report


def test_a_broken_kernel_is_worked_around_with_another_config(hip_ep, tmp_path):
    hip_ep("selftest", "gemm-int8")
    (kernel,) = {launch["kernel"] for launch in launches(tmp_path) if "mma" in launch["kernel"]}
    report = hip_ep("selftest", "gemm-int8", status=1, HIP_EP_SIM_DEFECT=f"skip:{kernel}").stdout
    assert rows(report)["gemm-int8"] == ["wrong", "wrong"] and "workaround: HIP_EP_CANDIDATE=1\n" in report


def test_bad_arguments_are_named(hip_ep):
    assert "no check is named scam; there are pointwise" in hip_ep("selftest", "scam", status=1).stderr
    assert "--timeout" in hip_ep("selftest", "--timeout", "0", status=2).stderr
    assert "absent" in hip_ep("selftest", "-o", "absent/report.txt", status=1).stderr


@pytest.mark.full
def test_every_family_of_kernels_is_checked(hip_ep, tmp_path):
    assert re.search(r"\nPASSED \(", hip_ep("selftest").stdout)
    table = (ROOT / "docs/architecture.md").read_text().split("## Kernels")[1].split("\n## ")[0]
    families = {*re.findall(r"(?m)^\| `(\w+)` ", table.split("| Family |")[1].split("\n\n")[0])}
    for graph in (False, True):
        launched = {launch["kernel"].split("_")[0] for launch in launches(tmp_path) if launch["graph"] == graph}
        assert launched >= families | {"scan", "sort", "scatter", "recurrence", "patch", "skinny", "dot"}
    assert "rows" in families


@pytest.mark.full
@pytest.mark.parametrize(("defect", "status"), [("skip", "wrong"), ("crash", "crash")])
def test_a_family_that_nothing_mends_fails_alone(hip_ep, defect, status):
    report = hip_ep("selftest", "scan", "sort", status=1, HIP_EP_SIM_DEFECT=f"{defect}:scan").stdout
    assert (rows(report)["scan"], rows(report)["sort"]) == ([status] * 2, ["ok"] * 2)
    assert "workaround: none found" in report


@pytest.mark.full
def test_every_check_sees_stale_results(hip_ep):
    report = hip_ep("selftest", status=1, HIP_EP_SIM_DEFECT="skip:graph").stdout
    checks = rows(report.split("\nCheck")[1].split("\nTiming")[0])
    assert len(checks) >= 25 and all(
        direct == "ok" and graph in ("wrong", "error") for direct, graph in checks.values()
    )
