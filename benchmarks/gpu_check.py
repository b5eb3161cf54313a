"""`make gpu-check`: the tests marked `gpu` and the GPU benchmark, as a report to paste."""

import argparse
import os
import platform
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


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
    for name, fact in facts.items():
        print(f"{name}: {'; '.join(fact.splitlines()) or 'none'}")


def section(title, *arguments):
    print(f"\n## {title}", flush=True)
    return subprocess.call([sys.executable, *arguments], cwd=ROOT) == 0


def build():
    """Into the checkout, with the environment's own scikit-build-core and nanobind."""
    site = str(ROOT / "build/gpu-check")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, os.getenv("PYTHONPATH")]))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--upgrade", "--target", site]
    return section("Build", "-m", "pip", "install", "--quiet", *offline, ".")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse without a GPU, at a tiny size")
    on_cpu = parser.parse_args().cpu
    if not find_spec("torch"):
        sys.exit(f"{sys.executable} has no torch; leave GPU_PYTHON out to have it installed")
    import torch

    if not on_cpu and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU; it needs its CUDA build and a driver")
    os.environ |= {"HF_HUB_OFFLINE": "1", "OTEL_SDK_DISABLED": "true"}
    print("# draftmesh gpu-check")
    describe(torch)
    if not find_spec("draftmesh_kernels") and not build():
        sys.exit("draftmesh is not installed there, and could not be built")
    tests = ["tests/cuda/test_mesh.py", "-m", "not gpu"] if on_cpu else ["tests/cuda", "-m", "gpu"]
    # FlashInfer compiles its kernels in the first tests that need them.
    flags = ["-q", "--tb=short", "--timeout=3600", "--continue-on-collection-errors"]
    flags += ["--disable-warnings"]  # its imports give dozens, which no filter hides
    tiny = ["--device=cpu", "--tiny"] if on_cpu else []
    results = {
        "tests": section("Tests", "-m", "pytest", *tests, *flags),
        "benchmark": section("Benchmark", "benchmarks/gpu.py", *tiny),
    }
    print("\n## Result")
    print(", ".join(f"{name} {'passed' if good else 'FAILED'}" for name, good in results.items()))
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
