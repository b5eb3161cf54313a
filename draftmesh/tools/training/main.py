import hashlib
import json
import os
import shutil
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from draftmesh.config.flags import narrow
from draftmesh.config.options import ComputeFlags
from draftmesh.errors import DraftmeshError, one_line
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.chat_template import Refused, load_templates
from draftmesh.model.checkpoint.files import damaged
from draftmesh.model.checkpoint.heads import default_taps, parse_head
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.loading import LoadedModel, settings_for
from draftmesh.model.weights.opening import open_weights
from draftmesh.runtime import host
from draftmesh.runtime.textfile import read_text
from draftmesh.tools.bench.prompts import read_prompts
from draftmesh.tools.training.answers import read_answers, write_answers, write_json, write_whole
from draftmesh.tools.training.formats import new_head
from draftmesh.tools.training.options import TrainOptions
from draftmesh.tools.training.trainer import DEPTHS, Trainer

_LONGEST = 4096  # prompt and answer, in tokens
_HELD_OUT_EVERY, _MOST_HELD_OUT = 10, 64
_LARGEST_KEPT_BYTES = 256 << 20
_WORK, _RUN = "unfinished", "run.json"


def run(options: TrainOptions) -> None:
    # No two batches have one shape, so torch's caches of kernels by shape would only fill memory.
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
    host.keep_freed_memory(_LARGEST_KEPT_BYTES)
    try:
        _train(options)
    except (OSError, SafetensorError) as error:
        raise DraftmeshError(
            f"cannot write the head or its answers ({error}); mend that and run this again"
        ) from None


def _train(options: TrainOptions) -> None:
    out = Path(options.out)
    work = out / _WORK
    kept = Path(options.answers) if options.answers else work / "answers"
    if options.answers and kept.resolve().is_relative_to(work.resolve()):
        raise DraftmeshError(f"{work} is deleted at the end; move the answers out of it first")
    if not (work / _RUN).exists() and any(path.is_file() for path in out.rglob("*")):
        raise DraftmeshError(
            f"{out} is not empty; give --out a new folder, or an interrupted run's"
        )
    checkpoint = Checkpoint.from_flags(options)
    vocabulary = Vocabulary(checkpoint)
    prompts = _tokenized(options, checkpoint, vocabulary)
    weights = open_weights(checkpoint.files, checkpoint.config)
    identity = weights.identity()
    digest = hashlib.sha256(json.dumps(prompts).encode()).hexdigest()
    source = {"model": identity, "prompts": digest, "--max-tokens": options.max_tokens}
    source |= {"--hf-overrides": options.hf_overrides}
    runs = {work: source | {"--kind": options.kind}, kept: source}
    for folder in [folder for folder, its in runs.items() if _is_new(folder, its)]:
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / _RUN, runs[folder])

    # Answers saved with --answers store the features for every kind of head.
    tapped = options.kind != "mtp" or options.answers
    settings = settings_for(narrow(options, ComputeFlags), checkpoint)
    model = LoadedModel(
        checkpoint, settings, taps=default_taps(checkpoint.config) if tapped else ()
    ).model
    write_answers(kept, model, prompts, vocabulary.end_tokens, options.max_tokens)
    answers = [answer for answer in read_answers(kept).values() if len(answer.choices) > DEPTHS]
    if len(answers) < 2:
        raise DraftmeshError(
            f"the model ends its answers within {DEPTHS} tokens; "
            "give it prompts that it has more to say to"
        )
    held_out = answers[:: max(_HELD_OUT_EVERY, -(-len(answers) // _MOST_HELD_OUT))]
    answers = [answer for answer in answers if not any(answer is other for other in held_out)]

    raw, fixed = new_head(
        options.kind, checkpoint, identity if weights.original else "", model, answers
    )
    raw = json.loads(json.dumps(raw))
    trainer = Trainer(model, parse_head(raw, str(out), checkpoint.config), fixed, answers)
    torch.set_num_threads(options.threads or host.cores())
    steps, seconds = trainer.train(options.train_time, options.steps, work / "state.safetensors")
    per_step, by_depth = trainer.evaluate(held_out)
    write_whole(
        out / "model.safetensors", partial(save_file, trainer.tensors(), metadata={"format": "pt"})
    )
    write_json(out / "config.json", raw)
    # safetensors leaves its file to its owner, but pods run as another user.
    with suppress(OSError):  # a file system without modes
        shutil.copymode(out / "config.json", out / "model.safetensors")
    shutil.rmtree(work)
    print(
        f"Trained for {steps} steps ({seconds:.0f} s) on {len(answers)} answers of "
        f"{sum(len(answer.choices) for answer in answers)} tokens.\n"
        f"On {len(held_out)} other prompts, greedy, with {DEPTHS} draft tokens: "
        f"{per_step:.2f} tokens a step; accepted by depth: "
        f"{', '.join(f'{share:.0%}' for share in by_depth)}.\n"
        f"Serve it with --drafter {options.kind}:{one_line(out)}"
    )


def _tokenized(
    options: TrainOptions, checkpoint: Checkpoint, vocabulary: Vocabulary
) -> dict[int, list[int]]:
    """Tokenized prompts by index, without duplicates, which would leak into the held-out set."""
    templates = load_templates(checkpoint.files, vocabulary.named_tokens, None)
    room = min(_LONGEST, checkpoint.config.max_length) - options.max_tokens
    numbers: dict[tuple[int, ...], int] = {}
    given = read_prompts(Path(options.prompts))[: options.count]
    for number, prompt in enumerate(given, 1):
        try:
            text = templates[0].render(prompt.messages, {}) if templates else prompt.to_send(False)
        except Refused as error:
            raise DraftmeshError(
                f"{options.prompts}, prompt {number}: {error}; correct it"
            ) from None
        tokens = vocabulary.tokenizer.encode(text, add_special_tokens=not templates).ids
        if 0 < len(tokens) <= room:
            numbers.setdefault(tuple(tokens), number)
    if len(numbers) < 2:
        raise DraftmeshError(
            f"{options.prompts} has fewer than two different prompts that leave room for "
            f"{options.max_tokens} tokens; add prompts, or lower --max-tokens"
        )
    if skipped := len(given) - len(numbers):
        print(
            f"draftmesh: skipping {skipped} prompts that repeat others or have over {room} tokens",
            file=sys.stderr,
        )
    return {number: list(tokens) for tokens, number in numbers.items()}


def _is_new(folder: Path, run: dict[str, Any]) -> bool:
    """False if the folder holds an interrupted run with the same settings."""
    if not (folder / _RUN).exists():
        return True
    try:
        earlier = dict(json.loads(read_text(folder / _RUN)))
    except (ValueError, TypeError) as error:
        raise damaged(folder / _RUN, error) from None
    if differing := [name for name in run if earlier.get(name) != run[name]]:
        raise DraftmeshError(
            f"{folder} is from a run with other {' and '.join(differing)}; "
            "repeat that command, or use another folder"
        )
    return False
