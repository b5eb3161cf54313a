"""One model of `serve`: its checkpoints and drafters, checked before anything is downloaded."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from draftmesh.config.drafters import LOOKUPS, NONE
from draftmesh.config.options import LoraModule, PoolSize, ServeOptions
from draftmesh.drafting.defaults import default_drafters
from draftmesh.errors import DraftmeshError
from draftmesh.model import sharding
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.adapters import held_weights, open_adapters
from draftmesh.model.checkpoint.chat_template import load_templates
from draftmesh.model.checkpoint.heads import find_head
from draftmesh.model.checkpoint.suggestions import suggest_draft_model
from draftmesh.model.checkpoint.vocabulary import Vocabulary, tokenizer_text
from draftmesh.runtime import host
from draftmesh.runtime.devices import gpus
from draftmesh.tools.launcher.memory import Footprint, share_memory


class ModelPlan:
    def __init__(self, options: ServeOptions) -> None:
        self.target = target = Checkpoint(options.model, options.revision)
        target.require_context(options.max_model_len)
        vocabulary = Vocabulary(target)
        load_templates(target.files, vocabulary.named_tokens, options.chat_template)
        drafts = options.drafters.draft_model and not options.node_rank
        self.draft = draft = Checkpoint(str(options.drafters.draft_model)) if drafts else None
        if draft:
            tokenizer_text(draft)  # raises if it has no tokenizer
        self.head = head = find_head(options.drafters, target)
        self._default_drafters = not options.drafter
        if self._default_drafters:
            mix = default_drafters(options, target.config, bool(head), host.free_memory_bytes())
            options = replace(options, drafter=mix)
        adapters = open_adapters(options.lora_modules, target)
        self._adapter_weights = held_weights(adapters)
        on_disk = tuple(LoraModule(each.name, str(each.weights.parent)) for each in adapters)
        self.options = replace(options, lora_modules=on_disk)  # so that no service needs the Hub
        self.hints = _hints(options, target, vocabulary, drafted=bool(draft or head))
        self._head_config = head.config if head else None
        sharding.require_dividing(
            options.parallelism, target.name, target.config, self._head_config
        )

    def footprint(self) -> Footprint:
        return Footprint(
            self.options, self.target, self.draft, self._head_config, self._adapter_weights
        )

    def drop_default_copy(self) -> bool:
        """Whether there was one. A default must not take memory that the user's settings need."""
        if has_copy := self._default_drafters and "self" in self.options.drafters:
            others = tuple(spec for spec in self.options.drafter if spec != "self")
            self.options = replace(self.options, drafter=others)
        return has_copy

    def download(self) -> None:
        for checkpoint in filter(None, (self.target, self.draft)):
            checkpoint.download()
        if self.head:
            self.head.download()


def pools_of(plans: Sequence[ModelPlan], shm_dir: str) -> list[tuple[PoolSize, ...]]:
    """Each model's. Where memory is short, later models lose their default `self` first."""
    host.return_freed_memory()  # the tokenizers'
    free = host.free_memory_bytes(), host.free_shm_bytes(shm_dir)
    while True:
        try:
            return share_memory([plan.footprint() for plan in plans], *free)
        except DraftmeshError:
            if not any(plan.drop_default_copy() for plan in reversed(plans)):
                raise


def _hints(
    options: ServeOptions, target: Checkpoint, vocabulary: Vocabulary, drafted: bool
) -> list[str]:
    hints = []
    if (
        not drafted
        and NONE not in options.drafters
        and (small := suggest_draft_model(target, vocabulary))
    ):
        lookups = " ".join(f"--drafter {name}" for name in LOOKUPS)
        hints.append(f"a draft model may be faster still: --drafter model:{small} {lookups}")
    if options.device == "auto" and not gpus("auto") and Path("/dev/nvidiactl").exists():
        hints.append("this runs on the CPU, though there is a GPU; --device cuda says why")
    return hints
