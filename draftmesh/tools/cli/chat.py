import contextlib
import io
import re
import signal
import sys
from dataclasses import dataclass
from typing import Any

import grpc

from draftmesh.config.flags import flag
from draftmesh.errors import DraftmeshError, report
from draftmesh.tools.cli.asking import connect, read_image
from draftmesh.tools.cli.display import DisplayOptions, stream_answer

_HELP = (
    "/image FILE adds an image to your next message. Ctrl-C stops an answer, /clear starts over,\n"
    "/help says this, /exit or Ctrl-D leaves."
)
# The chat goes on after these. The second is also that of too many bytes of images.
_REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)


@dataclass(frozen=True, kw_only=True)
class ChatOptions(DisplayOptions):
    system: str | None = flag(None, "the system message")


def run(options: ChatOptions) -> None:
    if options.raw:
        raise DraftmeshError("a chat needs its template; use --raw with `draftmesh generate`")
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives input() editing and history
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    opening: list[dict[str, Any]] = (
        [{"role": "system", "content": options.system}] if options.system else []
    )
    with connect(options) as client:
        if not client.model_info(options.adapter or "").has_chat_template:
            raise DraftmeshError("this model has no chat template; serve it with --chat-template")
        if sys.stdin.isatty():
            print(_HELP, file=sys.stderr)
        messages, images = opening, list[bytes]()
        while (line := _read_line()) not in (None, "/exit", "/quit"):
            if line == "/clear":
                messages, images = opening, []
            elif line.startswith("/image "):
                try:
                    images.append(read_image(line.removeprefix("/image ").strip()))
                except DraftmeshError as error:
                    report(str(error))
            elif re.fullmatch(r"/([a-z]+|\?)", line):  # /help, or a command that we lack
                print(_HELP, file=sys.stderr)
            elif line:
                asked, images = [*messages, {"role": "user", "content": [*images, line]}], []
                leave = signal.signal(signal.SIGINT, signal.default_int_handler)
                try:
                    answer = stream_answer(client, asked, options)
                    messages = [*asked, {"role": "assistant", "content": answer}]
                except KeyboardInterrupt:
                    print()
                except grpc.RpcError as error:
                    if error.code() not in _REFUSALS:
                        raise
                    report(f"{error.details()}, or start over with /clear")
                finally:
                    signal.signal(signal.SIGINT, leave)


def _read_line() -> str | None:
    try:
        line = input("> " if sys.stdin.isatty() else "")
    except EOFError:
        return None
    return line.strip()
