from types import SimpleNamespace

import huggingface_hub
import pytest

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.files import Files, split_revision
from support.gguf_files import write_gguf


@pytest.mark.parametrize("opened", [Checkpoint, Files])
def test_a_name_on_the_hub_may_end_in_its_revision(opened, target, monkeypatch):
    asked = []

    def download(model, name, revision, **progress):
        asked.append((model, revision))
        if not (target / name).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(name)
        return target / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    opened("org/small@refs/pr/1", None)
    assert asked[0] == ("org/small", "refs/pr/1")


def test_so_may_a_gguf_files(target, tmp_path, monkeypatch):
    file, asked = write_gguf(target, tmp_path / "m-Q8_0.gguf", "Q8_0"), []

    def download(model, revision, dry_run=False, **patterns):
        asked.append((model, revision))
        return [SimpleNamespace(local_path=file)] if dry_run else tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert Checkpoint("org/x-GGUF:Q8_0@abc").location == file
    assert set(asked) == {("org/x-GGUF", "abc")}


@pytest.mark.parametrize("path", ["run@2", "./a@b", "/a@b", "~/a@b", "a@b/c:Q8_0"])
def test_a_path_stays_whole(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run@2").mkdir()
    assert split_revision(path, "main") == (path, "main")
