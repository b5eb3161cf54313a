"""The flags of drafting."""

import os
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Annotated, Literal

from draftmesh.config.drafters import MAX_BRANCHES, SPELLINGS, Drafter, Drafters
from draftmesh.config.flags import flag
from draftmesh.config.values import Count, address, between, seconds, spelt
from draftmesh.runtime.limits import MAX_DRAFT_TOKENS


def _drafter(text: str) -> str:
    drafter = Drafter.parse(text)
    read = address if drafter.method == "grpc" else os.path.expanduser
    return str(replace(drafter, argument=read(drafter.argument)))


def _timeout(text: str) -> float | str:
    return text if text in ("auto", "none") else seconds(text)


Spec = Annotated[str, spelt("SPEC", SPELLINGS, _drafter)]
Timeout = Annotated[float | str, spelt("TIME", "auto, none, or a time such as 50ms", _timeout)]


@dataclass(frozen=True, kw_only=True)
class DrafterFlag:
    """`--drafter`. The drafter service runs `ngram`, `model:` and `grpc:`; the verifier, others."""

    drafter: tuple[Spec, ...] = flag(
        (), f"{SPELLINGS} (default: auto, the best that is known for the model)"
    )

    def __post_init__(self) -> None:
        _ = self.drafters  # refuses those that cannot go together

    @cached_property
    def drafters(self) -> Drafters:
        return Drafters(self.drafter)


@dataclass(frozen=True, kw_only=True)
class RoundFlags(DrafterFlag):
    """The verifier's."""

    draft_tokens: Annotated[int, between(0, MAX_DRAFT_TOKENS, auto=True)] | None = flag(
        None, "most draft tokens a step (default: auto, as many as pay at the measured cost)"
    )
    draft_branches: Annotated[int, between(1, MAX_BRANCHES, auto=True)] | None = flag(
        None, "most children that a model or a head gives a node (default: 1 with --draft-tokens)"
    )
    overlap_rounds: bool = flag(False, "verify half of the batch while the other is drafted for")
    draft_timeout: Timeout = flag(
        "auto", "how long a step waits for drafts: auto (a step's time), none (for ever), or 50ms"
    )


@dataclass(frozen=True, kw_only=True)
class DraftFlags(DrafterFlag):
    """The drafter service's."""

    draft_quantization: Literal["auto", "int8", "int4", "none"] = flag(
        "auto", "of a draft model's weights; auto is int8, unless the target drafts for itself"
    )
    draft_ahead: bool = flag(
        False, "the draft model has cores or a device of its own, and drafts during the verify"
    )
    ngram_max_match: Annotated[int, between(1, 16)] = flag(4, "longest n-gram to match, in tokens")
    ngram_prefer: Literal["newest", "oldest"] = flag("newest", "which match comes first")
    ngram_keep: Literal["all", "one"] = flag("all", "continuations kept for an n-gram")
    ngram_pool: Literal["private", "shared"] = flag("private", "whether requests share n-grams")
    ngram_max_entries: Count = flag(500_000, "most n-grams held, all requests together")

    @property
    def tunes_ngram(self) -> bool:
        names = [each.name for each in fields(self) if each.name.startswith("ngram_")]
        return any(getattr(self, name) != getattr(DraftFlags(), name) for name in names)
