"""The drafting methods, and `--drafter` parsed into a choice of them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from draftmesh.errors import DraftmeshError

MAX_BRANCHES = 8
HEAD_KINDS = ("mtp", "eagle3", "dflash")
LOOKUPS = ("suffix", "recycle")
NONE = "none"
SPELLINGS = (
    "none, ngram, model:MODEL, mtp, mtp:DIR, eagle3:MODEL, dflash:MODEL, grpc:HOST:PORT, "
    "suffix, recycle or self"
)


class Service(StrEnum):
    VERIFIER = "verifier"
    DRAFTER = "drafter"


@dataclass(frozen=True)
class Drafter:
    """One `--drafter`."""

    method: str
    argument: str = ""

    @classmethod
    def parse(cls, text: str) -> "Drafter":
        method, _, argument = text.partition(":")
        if text in (NONE, "ngram", "mtp", "self", *LOOKUPS) or (
            method in ("model", "grpc", *HEAD_KINDS) and argument
        ):
            return cls(method, argument)
        raise ValueError(SPELLINGS)

    def __str__(self) -> str:
        return f"{self.method}:{self.argument}" if self.argument else self.method


class Drafters:
    """All that `--drafter` names. Empty if it was not given, which leaves the choice to us."""

    def __init__(self, specs: Iterable[str] = ()) -> None:
        self._all = tuple(map(Drafter.parse, dict.fromkeys(specs)))
        heads = [each for each in self if each.method in HEAD_KINDS]
        if NONE in self and len(self._all) > 1:
            raise DraftmeshError("--drafter none contradicts the other drafters; drop one of them")
        if len(self.arguments("model")) > 1:
            raise DraftmeshError("there is room for one draft model; give --drafter model: once")
        if len(heads) > 1:
            raise DraftmeshError("there is room for one head; give mtp, eagle3 or dflash, once")
        self.head = next(iter(heads), None)
        self.draft_model = next(iter(self.arguments("model")), None)

    def __iter__(self) -> Iterator[Drafter]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def __contains__(self, method: str) -> bool:
        return any(each.method == method for each in self)

    def arguments(self, method: str) -> list[str]:
        return [each.argument for each in self if each.method == method]
