"""`make gpu-check` itself."""

import importlib.util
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
    simulated = {f"test_{name}.py" for name in ("bindings", "build", "compiling", "gpu_check")}
    assert {file.name for file in HERE.glob("test_*.py")} - staged == simulated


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
