"""The model's greedy answers, with its features and leading choices at each position.

They are kept in a folder, a few dozen to a file, and mapped from there.
"""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm

from draftmesh.model.checkpoint.files import damaged
from draftmesh.model.decoder import Decoder
from draftmesh.runtime import host
from draftmesh_kernels import Span
from draftmesh_kernels.indexing import take

CHOICES = 8
_BLOCK_SIZE, _MAX_SEQS, _FILE_ANSWERS = 16, 96, 32
_PROMPT_ROWS = 512  # no more prompts are added to a pass beyond this many rows


@dataclass(frozen=True)
class Answer:
    tokens: Tensor  # the prompt's, then the answer's
    features: Tensor  # bfloat16, for all but the last token
    # The target's top choices at each token of the answer, `[tokens, CHOICES]`:
    choices: Tensor
    logits: Tensor

    @property
    def start(self) -> int:
        return len(self.tokens) - len(self.choices)


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """Writes a file atomically."""
    unfinished = path.with_name(f"{path.name}.partial")
    write(unfinished)
    unfinished.replace(path)


def write_json(path: Path, value: dict[str, Any]) -> None:
    write_whole(path, lambda file: file.write_text(json.dumps(value, indent=2) + "\n"))


def read_answers(folder: Path) -> dict[int, Answer]:
    """Loads the stored answers, keyed by prompt index."""
    parts: dict[int, dict[str, Tensor]] = {}
    for path in folder.glob("answers-*.safetensors"):
        try:
            tensors = load_file(path)
        except SafetensorError as error:
            raise damaged(path, error) from None
        for name, tensor in tensors.items():
            number, _, part = name.partition(".")
            parts.setdefault(int(number), {})[part] = tensor
    return {number: Answer(**parts[number]) for number in sorted(parts)}


def write_answers(
    folder: Path, model: Decoder, prompts: dict[int, list[int]], ends: set[int], max_tokens: int
) -> None:
    """Generates and stores answers for the prompts that have none yet."""
    done = read_answers(folder).keys() & prompts.keys()
    left = {number: prompt for number, prompt in prompts.items() if number not in done}
    tensors: dict[str, Tensor] = {}
    answers = _answer(model, left, ends, max_tokens) if left else ()
    progress = tqdm(
        answers, "answering", len(prompts), unit="prompt", initial=len(done), mininterval=interval()
    )
    for count, (number, answer) in enumerate(progress, 1):
        tensors |= {f"{number}.{part}": tensor for part, tensor in vars(answer).items()}
        if count % _FILE_ANSWERS == 0 or count == len(left):
            write_whole(folder / f"answers-{number}.safetensors", partial(save_file, tensors))
            tensors = {}


def interval() -> float:
    """Between two reports of progress, in seconds: a log wants fewer than a terminal."""
    return 0.5 if sys.stderr.isatty() else 30


@dataclass
class _Running:
    number: int
    tokens: list[int]
    computed: int = 0
    features: list[Tensor] = field(default_factory=list)
    choices: list[list[int]] = field(default_factory=list)
    logits: list[list[float]] = field(default_factory=list)

    def answer(self) -> Answer:
        tokens, choices, logits = map(torch.tensor, (self.tokens, self.choices, self.logits))
        return Answer(tokens, torch.cat(self.features), choices, logits)


def _answer(
    model: Decoder, prompts: dict[int, list[int]], ends: set[int], max_tokens: int
) -> Iterator[tuple[int, Answer]]:
    blocks = (max(map(len, prompts.values())) + max_tokens) // _BLOCK_SIZE + 1
    slot_bytes = blocks * model.passes.block_bytes(_BLOCK_SIZE) + model.config.state_bytes()
    device = model.kernels.device
    free = host.free_memory_bytes() if device.type == "cpu" else torch.cuda.mem_get_info(device)[0]
    slots = max(1, min(_MAX_SEQS, len(prompts), free // 3 // slot_bytes))
    cache = model.passes.private_cache(slots * blocks, _BLOCK_SIZE, slots)
    waiting, running = list(prompts)[::-1], dict[int, _Running]()
    while waiting or running:
        for slot in set(range(slots)) - running.keys():
            if waiting and sum(len(r.tokens) - r.computed for r in running.values()) < _PROMPT_ROWS:
                running[slot] = _Running(waiting[-1], list(prompts[waiting.pop()]))
        spans = [
            Span(range(s * blocks, (s + 1) * blocks), r.computed, len(r.tokens), state=s)
            for s, r in running.items()
        ]
        sizes = [span.end - span.start for span in spans]
        features = model.forward(
            [t for r in running.values() for t in r.tokens[r.computed :]], spans, cache
        )
        logits = model.logits(take(features, [end - 1 for end in accumulate(sizes)]))
        choices, scores = model.kernels.sample(logits, [0] * len(spans), [0] * len(spans), CHOICES)
        by_seat = torch.split(features.bfloat16().cpu(), sizes)
        for (slot, run), rows, ids, values in zip(
            list(running.items()), by_seat, choices.tolist(), scores.tolist(), strict=True
        ):
            run.computed = len(run.tokens)
            run.tokens.append(ids[0])
            run.features.append(rows)
            run.choices.append(ids)
            run.logits.append(values)
            if ids[0] in ends or len(run.choices) == max_tokens:
                del running[slot]
                yield run.number, run.answer()
