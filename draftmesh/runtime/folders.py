"""Private folders that are removed even if their owner is killed: the next one to start does it."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def owned_folder(directory: str, prefix: str, id_: str) -> Iterator[Path]:
    """Locked while the block runs. First removes the unlocked ones with another hexadecimal id."""
    for other in Path(directory).glob(prefix + "[0-9a-f]" * len(id_)):
        with suppress(OSError), locked(other):
            if other.stat().st_uid == os.getuid():
                shutil.rmtree(other)
    unnamed = Path(tempfile.mkdtemp(dir=directory))  # cleanup ignores it until it is locked
    with locked(unnamed):
        folder = unnamed.rename(Path(directory, prefix + id_)).absolute()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    """Yields the folder's descriptor. Raises BlockingIOError if its owner lives."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield fd
    finally:
        os.close(fd)
