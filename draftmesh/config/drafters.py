"""The table of drafting methods, and `--drafter` parsed into a choice of them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from pkgutil import resolve_name
from typing import Any

from draftmesh.errors import DraftmeshError

MAX_BRANCHES = 8
HEAD_KINDS = ("mtp", "eagle3", "dflash", "dspark", "assistant")
LOOKUPS = ("suffix", "recycle")
AUTO, NONE, SIBLING = "auto", "none", "sibling"


class Service(StrEnum):
    VERIFIER = "verifier"
    DRAFTER = "drafter"


@dataclass(frozen=True)
class Method:
    service: Service  # where it runs
    proposer: str  # its class, which is imported only if the method is used
    argument: str = ""  # what follows its name in `--drafter`; in brackets if that is optional


_SHARED, _ON_TARGET = "draftmesh.drafting.proposers", "verifier_svc.proposers"
METHODS = {
    "ngram": Method(Service.DRAFTER, f"{_SHARED}.ngram:NgramProposer"),
    "model": Method(Service.DRAFTER, f"{_SHARED}.draft_model.proposer:DraftModel", ":MODEL"),
    "mtp": Method(Service.VERIFIER, f"{_ON_TARGET}.head:HeadProposer", "[:DIR]"),
    "eagle3": Method(Service.VERIFIER, f"{_ON_TARGET}.head:HeadProposer", ":MODEL"),
    "dflash": Method(Service.VERIFIER, f"{_ON_TARGET}.dflash:DFlashProposer", ":MODEL"),
    "dspark": Method(Service.VERIFIER, f"{_ON_TARGET}.dflash:DFlashProposer", ":MODEL"),
    "assistant": Method(Service.VERIFIER, f"{_ON_TARGET}.assistant:AssistantProposer", ":MODEL"),
    "grpc": Method(Service.DRAFTER, f"{_SHARED}.remote:RemoteProposer", ":HOST:PORT"),
    "suffix": Method(Service.VERIFIER, f"{_SHARED}.lookups.proposer:Lookups"),
    "recycle": Method(Service.VERIFIER, f"{_SHARED}.lookups.proposer:Lookups"),
    SIBLING: Method(Service.VERIFIER, f"{_ON_TARGET}.sibling:SiblingProposer", ":MODEL"),
    "self": Method(Service.VERIFIER, f"{_ON_TARGET}.self_copy:SelfProposer"),
}
SPELLINGS = ", ".join([AUTO, NONE, *(name + row.argument for name, row in METHODS.items())])


@dataclass(frozen=True)
class Drafter:
    """One `--drafter`."""

    method: str
    argument: str = ""

    @classmethod
    def parse(cls, text: str) -> "Drafter":
        name, colon, argument = text.partition(":")
        if name in METHODS:
            expected = METHODS[name].argument
            if (argument and expected) if colon else not expected.startswith(":"):
                return cls(name, argument)
        if text in (AUTO, NONE):
            return cls(text)
        raise ValueError(SPELLINGS)

    def __str__(self) -> str:
        return f"{self.method}:{self.argument}" if self.argument else self.method


class Drafters:
    """All that `--drafter` names. Empty if it was not given, which means `auto`."""

    def __init__(self, specs: Iterable[str] = ()) -> None:
        self._all = tuple(map(Drafter.parse, dict.fromkeys(specs)))
        heads = [each for each in self if each.method in HEAD_KINDS]
        if NONE in self and len(self._all) > 1:
            raise DraftmeshError("--drafter none contradicts the other drafters; drop one of them")
        if len(self.arguments("model")) > 1:
            raise DraftmeshError("there is room for one draft model; give --drafter model: once")
        if len(self.arguments(SIBLING)) > 1:
            raise DraftmeshError("there is room for one sibling; give --drafter sibling: once")
        if len(heads) > 1:
            raise DraftmeshError(f"there is room for one head; give one of {', '.join(HEAD_KINDS)}")
        self.is_auto = not self._all or AUTO in self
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

    def methods_in(self, service: Service) -> list[Method]:
        """Two names for one proposer count once."""
        chosen = (row for name, row in METHODS.items() if name in self and row.service == service)
        return list(dict.fromkeys(chosen))

    def proposer_classes(self, service: Service) -> list[Any]:
        """In the order to ask them: models last, so that the others can draft for them."""
        classes = [resolve_name(method.proposer) for method in self.methods_in(service)]
        return sorted(classes, key=lambda each: each.runs_model)
