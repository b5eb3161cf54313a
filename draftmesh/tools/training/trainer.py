"""Trains a head of any kind to make the target's choices, and measures its acceptance."""

import random
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice, takewhile
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm

from draftmesh.model.checkpoint.files import damaged
from draftmesh.model.checkpoint.heads import HeadConfig
from draftmesh.model.decoder import Decoder
from draftmesh.model.heads import HEADS, DFlash, Head
from draftmesh.model.layers.rope import Rotations
from draftmesh.model.weights.loader import DTYPES
from draftmesh.tools.training.answers import Answer, interval, write_whole
from draftmesh.tools.training.blocks import Blocks
from draftmesh.tools.training.optimizer import Optimizer
from draftmesh.tools.training.trainable import TrainableLoader
from draftmesh.tools.training.unroll import Unrolled

DEPTHS = 3
_BATCH_TOKENS = 1500
_RATE, _WARM_UP = 4e-3, 0.02  # peak learning rate; warm-up as a share of the run
_DEEPER_WEIGHT = 0.7  # each depth's loss weight, relative to the previous depth's
_SHARPNESS = 1.5  # sharpens the target's distribution, as only its top choice is accepted
_SAVE_SECONDS = 20


class Trainer:
    def __init__(
        self, model: Decoder, config: HeadConfig, fixed: dict[str, Tensor], answers: list[Answer]
    ) -> None:
        torch.manual_seed(0)
        self._model, self._answers, self._device = model, answers, model.kernels.device
        self._load = TrainableLoader(fixed, self._device)
        rope = config.attention.rope
        rotations = Rotations(rope, self._device, config.block.max_length)
        head = HEADS[config.kind](config, self._load, model)
        assert isinstance(head, Head | DFlash)
        self._head = head
        self._guesses: Unrolled | Blocks
        if isinstance(self._head, DFlash):
            self._guesses = Blocks(self._head, rotations, answers, self._device)
        else:
            self._guesses = Unrolled(self._head, rotations, DEPTHS, self._device)
        fast = self._device.type == "cuda" or model.kernels.name in ("amx", "avx512_bf16")
        self._dtype = torch.bfloat16 if fast else torch.float32
        self._optimizer = Optimizer(self._load.parameters, self._dtype)
        # The output layer is the target's, so it starts from the target's last norm.
        self._head.last_norm.weight.data.copy_(model.last_norm.weight)

    def tensors(self) -> dict[str, Tensor]:
        exact = DTYPES[self._model.settings.dtype]  # the fixed tensors are the target's
        learned = self._guesses.stored(self._load.parameters)
        return {n: t.detach().bfloat16().cpu() for n, t in learned.items()} | {
            n: t.to(exact) if t.is_floating_point() else t for n, t in self._load.fixed.items()
        }

    def train(self, seconds: float, steps: int | None, saved: Path) -> tuple[int, float]:
        """Resumes from `saved`, and checkpoints to it. Returns steps and seconds over all runs."""
        clock = torch.zeros(2, dtype=torch.float64)  # steps, seconds
        state = self._load.parameters | self._optimizer.state | {"clock": clock}
        if saved.exists():
            _restore(state, saved)

        def share() -> float:
            return float(clock[0] / steps if steps else clock[1] / seconds)

        layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        last_saved = time.monotonic()
        with tqdm(
            None, "training", 1, initial=min(1, share()), bar_format=layout, mininterval=interval()
        ) as progress:
            batches = islice(_batches(self._answers), int(clock[0]), None)
            for batch in takewhile(lambda _: share() < 1, batches):
                started = time.monotonic()
                loss = self._loss(batch, random.Random(int(clock[0])))
                torch.autograd.backward(loss)
                self._optimizer.step(_RATE * min(0.1 + share() / _WARM_UP, 1 - share()))
                shown = loss.item()  # waits for a GPU, so it comes before the clock is read
                clock += torch.tensor([1, time.monotonic() - started])
                progress.set_postfix_str(f"step {int(clock[0])}, loss {shown:.2f}", refresh=False)
                progress.update(min(1, share()) - progress.n)
                if time.monotonic() > last_saved + _SAVE_SECONDS or share() >= 1:
                    write_whole(
                        saved, partial(save_file, {n: t.detach() for n, t in state.items()})
                    )
                    last_saved = time.monotonic()
        return int(clock[0]), float(clock[1])

    @torch.no_grad()
    def evaluate(self, answers: list[Answer]) -> tuple[float, list[float]]:
        """Mean tokens per step with greedy chains of DEPTHS, and each depth's acceptance rate."""
        runs = []
        for answer in answers:
            tokens = answer.tokens[answer.start + 1 :].tolist()
            guesses = [
                self._head.logits(states).argmax(1).tolist()
                for states in self._guesses.every([answer], DEPTHS)
            ]
            at = 0
            while at < len(tokens):
                right = (
                    at + d < len(tokens) - 1 and guesses[d][at] == tokens[at + d]
                    for d in range(DEPTHS)
                )
                runs.append(len(list(takewhile(bool, right))))
                at += 1 + runs[-1]
        by_depth = [sum(run > depth for run in runs) / len(runs) for depth in range(DEPTHS)]
        return 1 + sum(by_depth), by_depth

    def _loss(self, batch: list[Answer], rng: random.Random) -> Tensor:
        # The full output layer would cost more than the head, so the softmax covers only the
        # batch's top choices. A loss on the hidden state keeps the other tokens' logits sensible.
        tokens, columns = torch.cat([a.choices for a in batch]).unique(return_inverse=True)  # type: ignore[no-untyped-call]
        output = self._model.output_rows(tokens.tolist())
        chances = (_SHARPNESS * torch.cat([a.logits for a in batch])).softmax(1)
        features = torch.cat([a.features[a.start - 1 :] for a in batch])
        wanted = self._model.normed(features.to(self._device).float())
        spread = wanted.var(0).sum()
        total = torch.zeros((), device=self._device)
        with torch.autocast(self._device.type, self._dtype, self._dtype != torch.float32):
            for depth, (rows, normed) in enumerate(self._guesses.sampled(batch, rng)):
                logprobs = (normed @ output.T).float().log_softmax(1)
                guessed = logprobs.gather(1, columns[rows].to(self._device))
                surprise = -(guessed * chances[rows].to(self._device)).sum(1).mean()
                distance = (normed - wanted[rows]).square().sum(1).mean() / spread
                total = total + _DEEPER_WEIGHT**depth * (surprise + distance)
        return total


def _batches(answers: list[Answer]) -> Iterator[list[Answer]]:
    """Yields batches endlessly, in the same order in every run."""
    rng, batch = random.Random(0), []
    while True:
        for answer in rng.sample(answers, len(answers)):
            batch.append(answer)
            if sum(len(each.tokens) for each in batch) >= _BATCH_TOKENS:
                yield batch
                batch = []


def _restore(state: dict[str, Tensor], path: Path) -> None:
    try:
        saved = load_file(path)
        for name, tensor in state.items():
            tensor.data.copy_(saved[name])
    except (SafetensorError, KeyError) as error:
        raise damaged(path, error) from None
