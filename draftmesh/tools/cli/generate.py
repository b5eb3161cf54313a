import hashlib
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

from draftmesh.client import Client, Prompt, join
from draftmesh.config.flags import REQUIRED, flag
from draftmesh.config.values import File
from draftmesh.errors import DraftmeshError
from draftmesh.runtime.textfile import decode_text, read_text
from draftmesh.tools.cli.asking import connect, read_image
from draftmesh.tools.cli.display import DisplayOptions, stream_answer


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(DisplayOptions):
    prompt: str = flag(REQUIRED, "the question, or - to read standard input", positional=True)
    image: tuple[File, ...] = flag((), "an image that the question is about")
    prediction: File | None = flag(None, "text that the answer should mostly repeat")
    digest: bool = flag(False, "print a digest of the tokens and their logprobs, not the text")


def _digest(client: Client, prompt: Prompt, options: GenerateOptions, prediction: str) -> str:
    """The text alone would hide a difference that is too small to change a token."""
    responses = client.generate(
        prompt, model=options.adapter, prediction=prediction, logprobs=0, **options.sampling()
    )
    answer = join(responses)
    scored = zip(answer.token_ids, answer.logprobs, strict=True)
    packed = b"".join(struct.pack("<if", token, entry.logprob) for token, entry in scored)
    return hashlib.sha256(packed).hexdigest()[:32]


def run(options: GenerateOptions) -> None:
    text = options.prompt
    if text == "-":
        text = decode_text(sys.stdin.buffer.read(), "standard input")
    prediction = read_text(Path(options.prediction)) if options.prediction else ""
    images = [*map(read_image, options.image)]
    with connect(options) as client:
        chat = not options.raw and client.model_info(options.adapter or "").has_chat_template
        if images and not chat:
            raise DraftmeshError("--image needs a chat template; drop --raw, or serve one")
        prompt: Prompt = [{"role": "user", "content": [*images, text]}] if chat else text
        if options.digest:
            print(_digest(client, prompt, options, prediction))
        else:
            stream_answer(client, prompt, options, prediction)
