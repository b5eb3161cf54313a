import os
import sys

import pytest

from draftmesh.config.sources import child_environment, hand_over
from draftmesh.tools.cli.main import parse


@pytest.fixture
def as_a_child_gets(monkeypatch, tmp_path):
    def received(options):
        environment, line = child_environment(), hand_over(options)
        (tmp_path / "stdin").write_bytes(line + b"stop")
        with (tmp_path / "stdin").open() as stdin:
            monkeypatch.setattr(os, "environ", environment)
            monkeypatch.setattr(sys, "stdin", stdin)
            parsed = parse(["serve"])[1]
            assert os.read(stdin.fileno(), 9) == b"stop"
        return parsed

    return received
