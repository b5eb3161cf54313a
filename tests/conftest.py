import shutil

import pytest
from filelock import FileLock

from support import checkpoints, deepseek


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return checkpoints.write_checkpoint(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft(target, tmp_path_factory):
    """A draft model for `target`, with a padded vocabulary."""
    return checkpoints.write_draft(target, tmp_path_factory.mktemp("draft") / "model", padding=16)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, worker_id):
    """A DeepSeek-V3 with an MTP layer. The test workers share it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "trained"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            deepseek.write_trained(tmp_path_factory.mktemp("training")).rename(folder)
    return folder


@pytest.fixture
def copy(target, tmp_path):
    """A copy of `target` to change."""
    return shutil.copytree(target, tmp_path / "model")
