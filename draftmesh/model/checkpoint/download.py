"""Lists a repository of the Hub, and downloads a file: with a bar, or with lines for a log."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from draftmesh.runtime.host import format_bytes
from draftmesh.runtime.telemetry import status

_WEIGHTS = (".safetensors", ".gguf")
_LARGE_BYTES = 1 << 20  # a smaller config or template comes before a line could be read


def list_files(repository: str, revision: str | None) -> dict[str, int]:
    """Their paths and sizes."""
    from huggingface_hub import RepoFile, list_repo_tree

    entries = list_repo_tree(repository, recursive=True, revision=revision)
    return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}


def download_file(repository: str, name: str, revision: str | None) -> Path:
    # Imported here: they are slow, and services that are given a folder never need them.
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    what = f"{name} of {repository}"

    class Lines(tqdm):  # type: ignore[type-arg]
        """The Hub's client makes one only for a file that its cache lacks."""

        def __init__(self, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(disable=True, total=total, initial=initial)
            self._received, self._size = initial, total or 0
            if total and (total >= _LARGE_BYTES or name.lower().endswith(_WEIGHTS)):
                reported.append(self)
                first = f"downloading {what} ({format_bytes(total)})"
                stack.enter_context(status.reporting(first, self.progress))

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0

        def update_transfer(self, n: int) -> None:
            """Xet writes a file in bursts, so it also says how much it has received."""
            self._received += n

        def set_transfer_postfix_str(self, text: str, refresh: bool = False) -> None:
            """Xet's rate, for a bar."""

        def progress(self) -> str:
            share = min(1, max(self.n, self._received) / self._size)
            return f"downloading {what}: {int(100 * share)}% of {format_bytes(self._size)}"

    reported: list[Lines] = []
    with ExitStack() as stack:
        progress = None if sys.stderr.isatty() else Lines
        path = hf_hub_download(repository, name, revision=revision, tqdm_class=progress)
    if reported:
        status.log.info("%s", reported[-1].progress())
    return Path(path)
