import sys
from dataclasses import dataclass
from pathlib import Path

from draftmesh.config.flags import REQUIRED, flag
from draftmesh.config.values import File
from draftmesh.runtime.textfile import decode_text, read_text
from draftmesh.tools.cli.asking import connect
from draftmesh.tools.cli.display import DisplayOptions, stream_answer


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(DisplayOptions):
    prompt: str = flag(REQUIRED, "the question, or - to read standard input", positional=True)
    prediction: File | None = flag(None, "text that the answer should mostly repeat")


def run(options: GenerateOptions) -> None:
    text = options.prompt
    if text == "-":
        text = decode_text(sys.stdin.buffer.read(), "standard input")
    prediction = read_text(Path(options.prediction)) if options.prediction else ""
    with connect(options) as client:
        chat = not options.raw and client.model_info().has_chat_template
        stream_answer(
            client, [{"role": "user", "content": text}] if chat else text, options, prediction
        )
