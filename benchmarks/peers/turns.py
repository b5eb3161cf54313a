"""Settings take turns on each prompt, since a machine's speed drifts."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import psutil


@dataclass(frozen=True)
class Run:
    """One answer. Decoding is what follows the first delivery, which belongs to the prompt."""

    answer: list[int] | str  # its text, from a server that gives no token ids
    first_seconds: float
    decoded: int
    decode_seconds: float
    steps: int
    round_seconds: dict[str, float] = field(default_factory=dict)  # a mesh's: see `ours.py`


Setting = Callable[[list[int], int], Run]  # takes a prompt and the most tokens to give
Runs = dict[str, list[Run]]  # by setting, in the order of the prompts


class Stopwatch:
    """Times an engine that runs in this process."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._deliveries: list[tuple[float, list[int]]] = []

    def deliver(self, tokens: list[int]) -> None:
        self._deliveries.append((time.perf_counter(), tokens))

    def run(self) -> Run:
        (first, opening), (last, _) = self._deliveries[0], self._deliveries[-1]
        tokens = [token for _, delivered in self._deliveries for token in delivered]
        decoded, steps = len(tokens) - len(opening), len(self._deliveries) - 1
        return Run(tokens, first - self._started, decoded, last - first, steps)


def ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else float("nan")


def rate(runs: list[Run]) -> float:
    """Tokens a second."""
    return ratio(sum(run.decoded for run in runs), sum(run.decode_seconds for run in runs))


def lead(ours: list[Run], other: list[Run]) -> float:
    """How many times faster `ours` is, on the prompts that both have answered."""
    return ratio(rate(ours[: len(other)]), rate(other[: len(ours)]))


def require_equal(drafted: Iterable[Run], plain: Iterable[Run]) -> None:
    for number, (one, other) in enumerate(zip(drafted, plain, strict=False), 1):
        if one.answer != other.answer:
            raise AssertionError(
                f"drafts changed answer {number}: {one.answer}, and plainly {other.answer}"
            )


def settle() -> None:
    """Waits until this process and all servers are idle: threads spin a while after their work."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]

    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    for _ in range(100):
        before = used()
        time.sleep(0.1)
        if used() - before < 0.015:  # one tick of the kernel's clock
            return
    raise SystemExit("idle threads keep spinning; unset OMP_WAIT_POLICY and GOMP_SPINCOUNT")


def take_turns(
    engines: list[dict[str, Setting]],
    prompts: list[list[int]],
    max_tokens: int,
    counts: dict[str, int] | None = None,
) -> Iterator[Runs]:
    """Yields all runs so far after each prompt. A setting in `counts` stops after that many.

    The engines' order alternates. Within an engine it is fixed: its first setting reads the
    prompt, and the others find it cached.
    """
    runs: Runs = {name: [] for engine in engines for name in engine}
    for index, prompt in enumerate(prompts):
        for engine in reversed(engines) if index % 2 else engines:
            for name, setting in engine.items():
                if index < (counts or {}).get(name, len(prompts)):
                    settle()
                    runs[name].append(run := setting(prompt, max_tokens))
                    speed = f", then {rate([run]):.1f} tokens/s" if run.decoded else ""
                    say(f"{index + 1}/{len(prompts)} {name}: {run.first_seconds:.2f} s{speed}")
        settle()
        yield runs


def say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)
