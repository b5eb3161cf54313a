"""`--drafter auto`, for `serve` and for a verifier that runs apart, as the chart's do."""

import logging
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from draftmesh.config.drafters import AUTO, HEAD_KINDS, LOOKUPS, NONE, SIBLING, Drafters
from draftmesh.config.options import ServeOptions, VerifierOptions
from draftmesh.drafting.auto import hub
from draftmesh.drafting.auto.candidates import Candidate, candidates_for
from draftmesh.drafting.auto.names import MODEL_CARD, repository_of, snapshot_of
from draftmesh.drafting.defaults import can_add_model, default_drafters
from draftmesh.errors import DraftmeshError
from draftmesh.model import sharding
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.download import list_files
from draftmesh.model.checkpoint.heads import HeadCheckpoint, find_head
from draftmesh.model.checkpoint.vocabulary import tokenizer_text

__all__ = ["Auto", "Candidate", "Choice", "best_drafter"]

log = logging.getLogger(__name__)

_MOST_SHARE = 1 / 3  # of the target's bytes, for a download that no one has asked for
_MODELS = (*HEAD_KINDS, "model", SIBLING, "self")  # the methods of which `auto` takes one
_LOOKUPS_ALONE = "since no other drafter for this model is at hand"


@dataclass(frozen=True)
class Choice:
    drafters: tuple[str, ...]  # as `--drafter` names them
    summary: str  # what drafts, and why
    hint: str = ""  # how to get a better drafter
    found: Candidate | None = None  # a second model or a head, without which the start can go on


def best_drafter(target: Checkpoint) -> Candidate | None:
    """What `auto` would take, if it could have it. It downloads nothing but a list of files."""
    return next(candidates_for(target, _repository_files(target)), None)


class Auto:
    """Make one before the target's weights are downloaded: a drafter then comes beside them."""

    def __init__(self, options: ServeOptions | VerifierOptions, target: Checkpoint) -> None:
        self._options, self._target = options, target
        self._named = tuple(spec for spec in options.drafter if spec != AUTO)
        self._chooses = options.drafters.is_auto and not any(m in options.drafters for m in _MODELS)
        self._most_bytes = _MOST_SHARE * target.config.weight_bytes("auto")
        self._fetches = self._chooses and bool(repository_of(target)) and not hub.is_offline()
        self._fetching: Candidate | None = None
        if self._fetches:
            threading.Thread(target=self._fetch, name="fetch", daemon=True).start()

    def choices(self, free_memory: int) -> Iterator[Choice]:
        """Of what is on disk now. Each is for when the one before it cannot be started."""
        options, named = self._options, self._named
        if not self._chooses:
            named = self._with(*LOOKUPS) if options.drafters.is_auto else named
            what = "not drafting" if NONE in named else f"drafting with {_listed(named)}"
            yield Choice(named, f"{what}, as --drafter says")
            return
        plain = self._with(*default_drafters(options, self._target.config, False, free_memory))
        lookups = tuple(spec for spec in plain if spec != "self")
        found, missing = self._search(free_memory)
        hint = self._hint(missing) if missing else ""
        if found:
            drafters = (*lookups, str(found.drafter))
            name = found.repository or (found.path.name if found.path else found.method)
            summary = f"drafting with {name} ({found.why}), {_listed(lookups)}"
            if not found.drafter.argument:
                yield Choice(drafters, summary)
                return
            yield Choice(drafters, summary, hint, found)
        elif missing and missing.method == SIBLING and self._may_fetch(missing):
            name = missing.repository  # the verifier waits for it in the background
            summary = f"drafting with {_listed(plain)}, and once it has come, with {name}"
            yield Choice((*plain, str(missing.drafter)), f"{summary} ({missing.why})", "", missing)
        if plain != lookups:
            why = "self (a 4-bit copy, which is faster than these floats)"
            yield Choice(plain, f"drafting with {why}, {_listed(lookups)}", hint)
        yield Choice(lookups, f"drafting with {_listed(lookups)}, {_LOOKUPS_ALONE}", hint)

    def _with(self, *drafters: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*drafters, *self._named)))

    def _search(self, free_memory: int) -> tuple[Candidate | None, Candidate | None]:
        """The best that is on disk, and a better one that is not."""
        missing: Candidate | None = None
        for candidate in filter(self._suits, candidates_for(self._target)):
            size = round(candidate.weights)  # in 4 bits, with its cache
            if size and not can_add_model(self._options, self._target.config, size, free_memory):
                continue
            if on_disk := self._on_disk(candidate):
                outdone = missing and missing.method != SIBLING and candidate.method == SIBLING
                return on_disk, self._fetching or (missing if outdone else None)
            if candidate.repository:
                missing = missing or candidate
        return None, self._fetching or missing

    def _suits(self, candidate: Candidate) -> bool:
        """All hosts of a verifier must choose alike, whatever lies on their disks."""
        if candidate.method == SIBLING:
            return can_add_model(self._options, self._target.config)
        return self._options.nnodes == 1 or not candidate.drafter.argument

    def _on_disk(self, candidate: Candidate) -> Candidate | None:
        """With its path, if it is whole and fits the target."""
        try:
            if (found := hub.cached(candidate)) and found.method == SIBLING:
                tokenizer_text(sibling := Checkpoint(str(found.path)))
                sibling.download()  # from a folder, so this only checks the files
            elif found and found.path:
                self._check_head(found).download()
        except DraftmeshError as error:
            level = logging.WARNING if candidate.path else logging.INFO  # or it is yet to come
            log.log(level, "passing over %s: %s", candidate.drafter, error)
            return None
        return found

    def _check_head(self, candidate: Candidate) -> HeadCheckpoint:
        target = self._target
        head = find_head(Drafters([str(candidate.drafter)]), target)
        assert head
        sharding.require_dividing(
            self._options.parallelism, target.name, target.config, head.config
        )
        return head

    def _may_fetch(self, candidate: Candidate) -> bool:
        return self._fetches and 2 * candidate.weights <= self._most_bytes

    def _hint(self, missing: Candidate) -> str:
        name = f"{missing.drafter.argument} ({missing.why})"
        if missing is self._fetching:
            return f"fetching {name}, which will draft from the next start on"
        return f"{name} may draft faster; to get it, run: {hub.download_command(missing)}"

    def _fetch(self) -> None:
        """Gets the best candidate that is small enough, unless the disk has one as good."""
        with suppress(Exception):  # a model need not have a card
            if self._target.location.is_dir():
                hub.download(repository_of(self._target), MODEL_CARD, self._target.location.name)
        known: list[Candidate] = []
        with suppress(DraftmeshError):  # the start itself reports what is wrong with the target
            known += candidates_for(self._target, _repository_files(self._target))
        for candidate in filter(self._may_fetch, filter(self._suits, known)):
            try:
                if not candidate.repository or self._on_disk(candidate):
                    return
                if self._download(candidate):
                    return
            except Exception as error:  # the HTTP library's own errors come through too
                log.info("cannot fetch %s: %s", candidate.drafter, error)
            finally:
                self._fetching = None

    def _download(self, candidate: Candidate) -> bool:
        sizes = hub.needed_files(candidate)
        if sum(sizes.values()) > self._most_bytes:
            return False
        if candidate.method != SIBLING:
            self._check_head(candidate)  # by its config or its header, before the weights come
            self._fetching = candidate
        for name in sizes:
            hub.download(candidate.repository, name, candidate.revision)
        return True


def _repository_files(target: Checkpoint) -> list[str]:
    """Smallest first. Heads are published beside GGUF files only."""
    if (repository := repository_of(target)) and not target.location.is_dir():
        with suppress(Exception):
            snapshot = snapshot_of(target)
            sizes = list_files(repository, snapshot.name if snapshot else None)
            return sorted(sizes, key=sizes.__getitem__)
    return []


def _listed(drafters: tuple[str, ...]) -> str:
    return " and ".join(filter(None, (", ".join(drafters[:-1]), *drafters[-1:])))
