"""One model of `serve`: its checkpoints and drafters, checked before anything is downloaded."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from draftmesh.config.drafters import SIBLING
from draftmesh.config.options import LoraModule, PoolSize, ServeOptions
from draftmesh.drafting.auto import Auto
from draftmesh.errors import DraftmeshError
from draftmesh.model import sharding
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.adapters import held_weights, open_adapters
from draftmesh.model.checkpoint.chat_template import load_templates
from draftmesh.model.checkpoint.gguf.locate import hub_name
from draftmesh.model.checkpoint.heads import find_head
from draftmesh.model.checkpoint.pooling import PoolingCheckpoint, open_checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary, tokenizer_text
from draftmesh.model.vision import find_vision, warn_text_only
from draftmesh.runtime import host
from draftmesh.runtime.devices import gpus
from draftmesh.tools.launcher.memory import Footprint, share_memory, total_bytes
from draftmesh.tools.launcher.pooling_plan import PoolingPlan


class ModelPlan:
    def __init__(self, options: ServeOptions, target: Checkpoint) -> None:
        self.target = target
        target.require_context(options.max_model_len)
        vocabulary = Vocabulary(target)
        load_templates(target.files, vocabulary.named_tokens, options.chat_template)
        drafts = options.drafters.draft_model and not options.node_rank
        self.draft = draft = Checkpoint(str(options.drafters.draft_model)) if drafts else None
        if draft:
            tokenizer_text(draft)  # raises if it has no tokenizer
        adapters = open_adapters(options.lora_modules, target)
        self._adapter_weights = held_weights(adapters)
        on_disk = tuple(LoraModule(each.name, str(each.weights.parent)) for each in adapters)
        self._options = replace(options, lora_modules=on_disk)  # so that no service needs the Hub
        # The verifier warns of an encoder that cannot run, but never sees one left on the Hub.
        vision = find_vision(target, options, options.max_model_len, bool(hub_name(options.model)))
        self._vision = vision.spec if vision else None
        self._mmproj = vision.mmproj if vision else None
        if self._mmproj:
            self._options = replace(self._options, found_mmproj=str(self._mmproj.path))
        self._siblings = [Checkpoint(name) for name in options.drafters.arguments(SIBLING)]
        for sibling in self._siblings:
            tokenizer_text(sibling)
        self._auto = Auto(options, target)
        self.choose_drafters()

    def choose_drafters(self) -> None:
        """Of those that are on disk by now."""
        self._choices = self._auto.choices(host.free_memory_bytes())
        self.choose_smaller_drafters()

    def choose_smaller_drafters(self) -> bool:
        """False if there are none. A default must not take memory that a user's settings need."""
        if not (choice := next(self._choices, None)):
            return False
        local = {f"{SIBLING}:{each.name}": f"{SIBLING}:{each.location}" for each in self._siblings}
        specs = tuple(local.get(spec, spec) for spec in choice.drafters)
        self.options = replace(self._options, drafter=specs)
        self.choice, target = choice, self.target
        self.chosen_by_auto = bool(choice.found)
        self.head = find_head(self.options.drafters, target)
        self._head_config = self.head.config if self.head else None
        sharding.require_dividing(
            self.options.parallelism, target.name, target.config, self._head_config
        )
        return True

    @property
    def summary(self) -> str:
        return self.choice.summary

    @property
    def hints(self) -> list[str]:
        hints = [self.choice.hint] if self.choice.hint else []
        if self.options.device == "auto" and not gpus("auto") and Path("/dev/nvidiactl").exists():
            hints.append("this runs on the CPU, though there is a GPU; --device cuda says why")
        return hints

    def footprint(self) -> Footprint:
        sibling_bytes = sum(each.config.weight_bytes("auto", "int4") for each in self._siblings)
        sibling_bytes += round(self.choice.found.weights) if self.choice.found else 0
        held = self._head_config, self._adapter_weights, sibling_bytes, self._vision
        return Footprint(self.options, self.target, self.draft, *held)

    def download(self) -> None:
        for checkpoint in filter(None, (self.target, self.draft, *self._siblings)):
            checkpoint.download()
        if self.head:
            self.head.download()
        try:
            if self._mmproj:
                self._mmproj.download()
        except DraftmeshError as error:
            warn_text_only(self.target, str(error))
            self._options, self._vision = replace(self._options, max_image_tokens=0), None


Plan = ModelPlan | PoolingPlan


def plan_model(options: ServeOptions) -> Plan:
    if isinstance(target := open_checkpoint(options), PoolingCheckpoint):
        return PoolingPlan(options, target)
    return ModelPlan(options, target)


def pools_of(plans: Sequence[Plan], shm_dir: str, taken_bytes: int) -> list[tuple[PoolSize, ...]]:
    """Each model's. Where memory is short, later models lose what `auto` chose first.

    `taken_bytes` is the part of the plans' memory that a service has already.
    """
    host.return_freed_memory()  # the tokenizers'
    free = host.free_memory_bytes(taken_bytes=taken_bytes), host.free_shm_bytes(shm_dir)
    while True:
        try:
            pools = share_memory([plan.footprint() for plan in plans], *free)
            host.require_shm(shm_dir, sum(map(total_bytes, (p.options for p in plans), pools)))
            return pools
        except DraftmeshError:
            if not any(plan.choose_smaller_drafters() for plan in reversed(plans)):
                raise
