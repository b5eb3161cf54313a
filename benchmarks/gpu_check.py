"""`make gpu-check`: the tests marked `gpu` and the GPU benchmark, in stages, as one report."""

import argparse
import os
import platform
import re
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "build/gpu-check"
STAGE_SECONDS = 470
_LOG_LINES = 60  # of a stage, in the report


def tests(*names, only=""):
    # FlashInfer's imports give dozens of warnings, which no filter hides.
    flags = ["-q", "--tb=short", "--timeout=0", "--continue-on-collection-errors"]
    files = [f"tests/cuda/test_{name}.py" for name in names]
    return ["-m", "pytest", *files, *flags, "--disable-warnings", "-m", "gpu", "-k", only]


def benchmark(section):
    return ["-m", "benchmarks", "gpu", "--only", section]


# The likeliest to fail come first. FlashInfer compiles in the first test that needs a module, so
# its tests are spread over several stages.
_RARER = "latents or mla or other_sizes or pieces"
STAGES = {
    "attention": tests("attention", "graphs", only=f"not ({_RARER})"),
    "triton": tests(
        "operations", "formats", "exact", "delta_net", "sparse", "fallback", only="not pieces"
    ),
    "ipc": tests("ipc_gpu"),
    "passes": benchmark("passes"),
    "serving": benchmark("serving"),
    "exact": benchmark("exact"),
    "hand-off": benchmark("hand-off"),
    "shapes": tests("attention", "graphs", "operations", only=_RARER),
    "models": tests("models", "families", "start_up"),
    "kinds": tests("replays", "heads", "draft_model", "pooling", "images", "changes"),
    "mesh": tests("mesh"),
    "nccl": tests("nccl"),
}
_NEED_TWO_GPUS = {"nccl"}


def version(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing"


def output(*command):
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return ""


def describe(torch):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["cuda"], "triton"]
    names = [re.match(r"[\w-]+", requirement)[0] for requirement in wanted]
    query = "--query-gpu=name,compute_cap,memory.total,driver_version"
    nvcc = re.search(r"release ([\d.]+)", output("nvcc", "--version"))
    facts = {
        "draftmesh": output("git", "describe", "--always", "--dirty") or project["version"],
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "GPU, capability, memory, driver": output("nvidia-smi", query, "--format=csv,noheader"),
        "CUDA": f"{torch.version.cuda} in torch, {nvcc[1] if nvcc else 'no'} nvcc",
        "packages": ", ".join(f"{name} {version(name)}" for name in names),
    }
    return [f"- {name}: {'; '.join(fact.splitlines()) or 'none'}" for name, fact in facts.items()]


def run_stage(arguments, log, seconds=STAGE_SECONDS):
    """Returns whether it passed. The log's last line is its verdict."""
    started = time.monotonic()
    with log.open("w") as file:
        command, streams = [sys.executable, "-u", *arguments], {"stdout": file, "stderr": file}
        stage = subprocess.Popen(command, cwd=ROOT, start_new_session=True, **streams)
        try:
            verdict = "FAILED" if stage.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME (run it again: what it compiled is kept)"
        finally:
            with suppress(ProcessLookupError):  # or its compilers would hold up the next stage
                os.killpg(stage.pid, signal.SIGKILL)
            stage.wait()
    with log.open("a") as file:
        print(f"\n{verdict} after {time.monotonic() - started:.0f} s", file=file)
    return verdict == "passed"


def report(facts, folder):
    """Of each stage's latest run. The benchmark prints its figures as tables."""
    files = {name: folder / f"{name}.log" for name in STAGES}
    logs = {name: file.read_text().splitlines() for name, file in files.items() if file.exists()}
    lines = ["# draftmesh gpu-check", "", *facts, "", "| Stage | Result |", "| --- | --- |"]
    lines += [f"| {name} | {logs.get(name, ['not run'])[-1]} |" for name in STAGES]
    rows = (line for log in logs.values() for line in log if re.match(r"\| .* \|$", line))
    lines += ["", *dict.fromkeys(rows)]  # one table, since all have the same heading
    for name, log in logs.items():
        lines += ["", f"## {name}", "", *(f"    {line}" for line in log[-_LOG_LINES:])]
    return "\n".join(lines) + "\n"


def build():
    """Into the checkout, with the environment's own scikit-build-core and nanobind."""
    site = FOLDER / "site"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.getenv("PYTHONPATH")]))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--upgrade", "--target", site]
    command = [sys.executable, "-m", "pip", "install", "--quiet", *offline, "."]
    return subprocess.call(command, cwd=ROOT) == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(STAGES)} (default: all)")
    parser.add_argument("--cpu", action="store_true", help="rehearse the benchmark, at a tiny size")
    arguments = parser.parse_args()
    stages, folder = STAGES, FOLDER / ("cpu" if arguments.cpu else "gpu")
    if arguments.cpu:
        tiny = ["--device=cpu", "--tiny"]
        stages = {name: [*its, *tiny] for name, its in STAGES.items() if its == benchmark(name)}
    if unknown := [name for name in arguments.stages if name not in stages]:
        parser.error(f"there is no stage {unknown[0]}; there are {', '.join(stages)}")
    if not find_spec("torch"):
        sys.exit(f"{sys.executable} has no torch; leave GPU_PYTHON out to have it installed")
    import torch

    if not arguments.cpu and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU; it needs its CUDA build and a driver")
    os.environ |= {"HF_HUB_OFFLINE": "1", "OTEL_SDK_DISABLED": "true"}
    if not find_spec("draftmesh_kernels") and not build():
        sys.exit("draftmesh is not installed there, and could not be built")
    folder.mkdir(parents=True, exist_ok=True)
    facts, passed = describe(torch), []
    if not arguments.stages:
        for log in folder.glob("*.log"):
            log.unlink()
    for name in arguments.stages or stages:
        print(f"{name}: ", end="", flush=True)
        log = folder / f"{name}.log"
        if name in _NEED_TWO_GPUS and torch.cuda.device_count() < 2:
            log.write_text("skipped: it needs two GPUs\n")
        else:
            passed.append(run_stage(stages[name], log))
        print(log.read_text().splitlines()[-1])
        (folder / "report.md").write_text(text := report(facts, folder))
    print(f"\n{text}\nThis report is {folder / 'report.md'}, beside each stage's whole log.")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
