import re
import subprocess
from pathlib import Path

from draftmesh.config.flags import flags_of
from draftmesh.config.options import ServeOptions
from support.checkpoints import SMOL
from support.commands import require_program
from support.meshes import start_mesh

DOCS = Path(__file__).parent.parent / "docs"


def test_the_api_references_examples_run():
    page = (DOCS / "api.md").read_text() + (DOCS / "agents.md").read_text()
    assert page.count(f"draftmesh serve {SMOL}\n") == 2
    with start_mesh(SMOL) as mesh:
        page = page.replace("127.0.0.1:50051", mesh.address)
        page = page.replace("http://127.0.0.1:8000", mesh.local.url)
        programs, commands = (
            re.findall(f"```{kind}\n(.*?)```", page, re.S) for kind in ("python", "sh")
        )
        assert programs and commands
        exec("\n".join(programs), {})
        for command in commands:
            require_program(command.split()[0])
            assert "usage" in subprocess.check_output(["sh", "-c", command], text=True)


def test_every_flag_of_serve_is_documented():
    page = (DOCS / "cli.md").read_text()
    flags = {f"`--{name.replace('_', '-')}`" for name in flags_of(ServeOptions)}
    assert {flag for flag in flags if flag not in page} == set()
