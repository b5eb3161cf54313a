"""`make gpu-check` itself."""

import importlib.util
import os
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def check():
    spec = importlib.util.spec_from_file_location(
        "check", HERE.parents[1] / "benchmarks/gpu_check.py"
    )
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_every_file_with_a_test_for_a_gpu_is_in_a_stage(check):
    staged = {Path(word).name for words in check.STAGES.values() for word in words}
    simulated = {
        f"test_{name}.py" for name in ("bindings", "build", "compiling", "gpu_check", "real_sizes")
    }
    assert {file.name for file in HERE.glob("test_*.py")} - staged == simulated


@pytest.mark.parametrize(("gpus", "result"), [(1, "skipped: it needs two GPUs"), (2, "passed")])
def test_nccl_is_skipped_with_one_gpu(check, gpus, result, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "FOLDER", tmp_path)
    monkeypatch.setitem(check.STAGES, "nccl", ["-c", ""])
    monkeypatch.setattr("sys.argv", ["gpu_check.py", "nccl"])
    monkeypatch.setattr("os.environ", os.environ.copy())
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    with pytest.raises(SystemExit, match="False"):
        check.main()
    assert f"| nccl | {result}" in (tmp_path / "gpu/report.md").read_text()


def test_one_report_has_stages_that_passed_failed_hung_and_did_not_run(check, tmp_path):
    for name, code, seconds in [
        ("attention", "raise SystemExit('it broke')", 60),
        ("triton", "import time; time.sleep(60)", 0.1),
        ("passes", "print('| A measure | 3 | 2 | met |')", 60),
    ]:
        passed = check.run_stage(["-c", code], tmp_path / f"{name}.log", seconds)
        assert passed == (name == "passes")
    report = check.report([], tmp_path)
    for text in ("attention | FAILED", "triton | OUT OF TIME", "passes | passed", "mesh | not run"):
        assert f"\n| {text}" in report
    assert "\n| A measure | 3 | 2 | met |\n" in report and "it broke" in report
