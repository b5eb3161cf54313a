import os
import shutil

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.tools.launcher.model_files import ModelFiles


def renamed_over(path):
    """With the same size and time, as from a store that sets all times to one."""
    path.with_name("new").write_text("b")
    shutil.copystat(path, path.with_name("new"))
    path.with_name("new").rename(path)


def overwritten(path):
    path.write_text("b")


@pytest.mark.parametrize("change", [renamed_over, overwritten, os.unlink])
@pytest.mark.parametrize(
    ("given", "name"),
    [
        (".", "model.safetensors"),
        (".", "tokenizer_config.json"),
        (".", "chat_template.jinja"),
        ("m[1]-00001-of-00002.gguf", "m[1]-00002-of-00002.gguf"),
        ("mine.jinja", "mine.jinja"),
    ],
)
def test_a_changed_file_is_named_and_other_files_do_not_count(tmp_path, given, name, change):
    (tmp_path / name).write_text("a")
    os.utime(tmp_path / name, (1, 1))
    files = ModelFiles([tmp_path / given])
    for other in ("results.json", "serve.log", "other.gguf"):
        (tmp_path / other).write_text("a")
    files.require_unchanged()
    change(tmp_path / name)
    with pytest.raises(DraftmeshError, match="has changed since the start") as caught:
        files.require_unchanged()
    assert str(tmp_path / name) in str(caught.value)
