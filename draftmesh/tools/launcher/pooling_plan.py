"""An embedding model or a reranker of `serve`. It has verifiers, and no other service or pool."""

from dataclasses import replace

from draftmesh.config.drafters import NONE
from draftmesh.config.options import PoolSize, ServeOptions
from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.pooling import PoolingCheckpoint
from draftmesh.model.checkpoint.pooling_template import load_pooling_template
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.spec import ModelConfig
from draftmesh.runtime.host import format_bytes
from draftmesh.tools.launcher.device_map import map_devices
from draftmesh.tools.launcher.memory import PROCESS_BYTES


class PoolingPlan:
    """Stands in for a ModelPlan, and for its Footprint."""

    draft = head = None
    chosen_by_auto = False
    hints: tuple[str, ...] = ()

    def __init__(self, options: ServeOptions, target: PoolingCheckpoint) -> None:
        target.require_plain(options)
        load_pooling_template(target, Vocabulary(target).named_tokens, options.chat_template)
        self.target, self.summary = target, f"it is {target.kind}"
        # These flags may be meant for the mesh's other models.
        self.options = replace(
            options, drafter=(NONE,), prefill=0, tensor_parallel_size=1, kv_cache_memory_bytes=0
        )
        config, context = target.config, target.context(options.max_model_len)
        each = config.weight_bytes(options.dtype, options.quantization)
        if isinstance(config, ModelConfig):
            each += context * config.kv_bytes_per_token(options.cache_dtype)
        self.weight_bytes = 0 if map_devices(self.options).on_gpus else options.verifiers * each
        self.process_bytes = (options.verifiers + 1) * PROCESS_BYTES

    def choose_drafters(self) -> None:
        """It has none."""

    def choose_smaller_drafters(self) -> bool:
        return False

    def download(self) -> None:
        self.target.download()

    def footprint(self) -> "PoolingPlan":
        return self

    def pools(self, free_memory: int, free_shm: int) -> tuple[PoolSize, ...]:
        if (needed := self.weight_bytes + self.process_bytes) > free_memory:
            raise DraftmeshError(
                f"too little memory: {self.target.name} needs {format_bytes(needed)}, but "
                f"{format_bytes(free_memory)} is free; use a smaller model, or lower "
                "--max-model-len"
            )
        return ()
