import json
import logging

import pytest

from draftmesh.runtime.telemetry import logs


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_record_is_one_line_whatever_it_quotes(monkeypatch, capsys, log_format):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.WARNING)
    logs.start("gateway", "warning", log_format)
    about = logs.about("r1", f"00-{'a' * 32}-{'b' * 16}-01")
    logging.getLogger("any").warning("from %s", 'a\nb"\x1b[2J', extra=about)
    [line] = capsys.readouterr().err.splitlines()
    assert line.isprintable()
    if log_format == "json":
        assert (about | {"message": 'from a\nb"\x1b[2J'}).items() <= json.loads(line).items()
    else:
        assert line.endswith(f"request_id=r1 trace_id={'a' * 32}")
