"""Installs the committed project as a user would, and runs it outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_generate_works_once_installed(source, target, tmp_path):
    def run(*command):
        environment = os.environ | {"PIP_CONSTRAINT": str(ROOT / "constraints.txt")}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    package = f"git+file://{ROOT}"
    run(sys.executable, "-m", "venv", "venv")
    if source == "wheel":
        run("venv/bin/pip", "wheel", "--no-deps", ROOT)
        [package] = tmp_path.glob("*.whl")
    run("venv/bin/pip", "install", package)
    [installed] = tmp_path.glob("venv/lib/python*/site-packages")
    tracked = run("git", "-C", ROOT, "ls-files", "draftmesh", "gateway", "*_svc/*").stdout.split()
    assert tracked and not [name for name in tracked if not (installed / name).exists()]
    (tmp_path / "gateway.py").write_text("raise SystemExit('the user has a module of this name')")
    flags = [f"--model={target}", f"--drafter=model:{target}", "--max-tokens=8", "--temperature=0"]
    assert run("venv/bin/draftmesh", "generate", "Hello", *flags).stderr.startswith("8 tokens")
