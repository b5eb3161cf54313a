"""Reads a part of a file on the Hub, so that its header is checked before it is downloaded."""

from dataclasses import dataclass
from http import HTTPStatus

from draftmesh.model.checkpoint.download import download_file
from draftmesh.model.checkpoint.files import hub_errors


@dataclass(frozen=True)
class Remote:
    model: str
    revision: str | None
    name: str

    def download(self) -> None:
        with hub_errors(self.model, self.revision, self.name):
            download_file(self.model, self.name, self.revision)

    def read(self, start: int, count: int) -> bytes:
        """Fewer bytes at the file's end, and none if there is no such file."""
        from huggingface_hub import constants, get_session, hf_hub_url, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        span = {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        with (
            hub_errors(self.model, self.revision, self.name),
            get_session().stream(
                "GET",
                hf_hub_url(self.model, self.name, revision=self.revision),
                headers=build_hf_headers() | span,
                follow_redirects=True,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            ) as response,
        ):
            if response.status_code == HTTPStatus.NOT_FOUND:
                return b""
            hf_raise_for_status(response)
            # A mirror may send the whole file instead.
            skipped = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else start
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= skipped + count:
                    break
            return bytes(data[skipped : skipped + count])
