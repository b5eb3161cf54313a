"""Shows an answer in a terminal as it comes."""

import re
import sys
from dataclasses import dataclass

from draftmesh.client import Client, Prompt
from draftmesh.config.flags import flag
from draftmesh.errors import one_line
from draftmesh.tools.bench.measure import Measurement, summarize
from draftmesh.tools.cli.asking import AskOptions

_COLOURS = {
    "model": "32",
    "mtp": "32",
    "eagle3": "32",
    "dflash": "32",
    "dspark": "32",
    "assistant": "32",
    "self": "32",
    "ngram": "36",
    "suffix": "36",
    "recycle": "36",
    "prediction": "35",
}
_OTHER_SOURCE, _DIM = "33", "2"
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True, kw_only=True)
class DisplayOptions(AskOptions):
    show_drafts: bool = flag(False, "colour each token by the source that drafted it")


def _styled(text: str, style: str | None) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if style and text else text


def _coloured(text: str, source: str) -> str:
    return _styled(text, _COLOURS.get(source, _OTHER_SOURCE) if source else None)


def stream_answer(
    client: Client, prompt: Prompt, options: DisplayOptions, prediction: str = ""
) -> str:
    """Prints the text to standard output, and reasoning and figures to standard error."""
    measurement, text, thinking = Measurement(), "", False
    responses = client.generate(
        prompt,
        model=options.adapter,
        return_sources=options.show_drafts,
        prediction=prediction,
        **options.sampling(),
    )
    for response in responses:
        measurement.record(response)
        text += response.text
        if response.reasoning or (thinking and response.text):
            thinking = not response.text
            thought = _CONTROL.sub("", response.reasoning) + ("" if thinking else "\n\n")
            thought = _styled(
                _coloured(thought, response.source), _DIM if sys.stderr.isatty() else None
            )
            print(thought, end="", file=sys.stderr, flush=True)
        # A model's text must not steer the terminal.
        shown = _CONTROL.sub("", response.text) if sys.stdout.isatty() else response.text
        print(_coloured(shown, response.source), end="", flush=True)
    print(flush=True)

    summary = summarize([measurement])
    if options.show_drafts:
        accepted = measurement.usage.speculation.accepted_by_source
        counts = [_coloured(f"{one_line(s)} {accepted[s]}", s) for s in sorted(accepted)]
        own = measurement.usage.completion_tokens - sum(accepted.values())
        print("tokens by source:", ", ".join([*counts, f"target {own}"]), file=sys.stderr)
    print(
        f"{summary['completion_tokens']} tokens, {summary['decode_tokens_per_s']:.1f} tokens/s, "
        f"{summary['tokens_per_step']:.2f} tokens per step, "
        f"first token after {summary['first_token_ms_p50'] / 1000:.2f} s",
        file=sys.stderr,
    )
    return text
