import mmap
from dataclasses import replace
from functools import partial
from typing import cast

import torch

from draftmesh.config.options import DRAFT_POOL
from draftmesh.drafting.cost_model import CostModel
from draftmesh.drafting.proposers import Context
from draftmesh.drafting.proposers.draft_model.cache import CHUNK_TOKENS, MAX_STATES, DraftCache
from draftmesh.drafting.proposers.draft_model.token_map import TokenMap, token_map
from draftmesh.drafting.timing import time_pass
from draftmesh.kv.coordinator import Coordinator
from draftmesh.kv.groups import Groups
from draftmesh.kv.mapping import map_slice
from draftmesh.kv.private import PrivateBlocks
from draftmesh.kv.service import Service
from draftmesh.model import sharding
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.decoder import Decoder
from draftmesh.model.loading import (
    LoadedModel,
    attached,
    longest_sequence,
    rounded_copy,
    settings_for,
)
from draftmesh.model.spec import ModelConfig
from draftmesh.model.weights.loader import Settings
from draftmesh.runtime.devices import gpus
from draftmesh.runtime.parallelism import Parallelism

_RECORDED_SEQUENCES = 64  # a GPU records the graphs for more when it first needs them
# Of a pass and of its logits. A round's first pass takes up to a chunk of each sequence along.
WARM_UP_ROWS = _RECORDED_SEQUENCES * CHUNK_TOKENS, 256
_PRIVATE_CONTEXT, _PRIVATE_SEQUENCES, _PRIVATE_BLOCK_SIZE = 1024, 8, 16


def load(context: Context) -> tuple[Decoder, DraftCache, TokenMap, CostModel]:
    """For the drafter service, with a pool of the KV-cache service."""
    options, target = context.options, context.vocabulary
    checkpoint = Checkpoint(str(options.drafters.draft_model))
    config, size = checkpoint.config, options.block_size
    settings = settings_for(options, checkpoint)
    # The target as its own draft model is a correctness check, so `auto` does not quantize it.
    if options.draft_quantization != "auto" or not checkpoint.location.samefile(target.location):
        settings = replace(
            settings, quantization=options.draft_quantization.replace("auto", "int8")
        )
    loaded = LoadedModel(checkpoint, settings)
    cost = CostModel.measured(partial(time_pass, loaded.model), config.weights_read)
    states = loaded.model.passes.state_memory(MAX_STATES)  # before a pool takes the rest of a GPU
    if devices := gpus(options.device):
        loaded.warm_up(*WARM_UP_ROWS, size)
    block_bytes, groups = _layout(config, settings.cache_dtype, size)
    service = context.stack.enter_context(attached(options, DRAFT_POOL, block_bytes, 1, devices))
    blocks = map_slice(service.slices[0])
    memory = loaded.model.passes.cache(blocks, size, states, blocks)
    loaded.model.passes.record(memory, _RECORDED_SEQUENCES)
    pool = Coordinator(service, loaded.block_fingerprint, groups)
    max_length = longest_sequence(options, checkpoint, groups, service.total_blocks)
    tokens = token_map(target, Vocabulary(checkpoint), settings.kernels.device)
    return loaded.model, DraftCache(loaded.model, pool, memory, max_length), tokens, cost


def load_private(
    name: str, target: Checkpoint, beside: Settings
) -> tuple[Decoder, DraftCache, TokenMap]:
    """For a verifier on a CPU, in its own memory and on its kernels. It runs no pass."""
    checkpoint, size = Checkpoint(name), _PRIVATE_BLOCK_SIZE
    config, dtype = checkpoint.config, checkpoint.config.resolve_dtype("auto")
    max_length = min(_PRIVATE_CONTEXT, config.max_length)
    settings = Settings(beside.kernels, dtype, dtype, "none", "absorbed", max_model_len=max_length)
    # In 4 bits SmolLM2-135M agrees 3 points less with 1.7B, and its passes take a quarter less.
    is_target = checkpoint.location.samefile(target.location)
    model = rounded_copy(checkpoint, settings, "none" if is_target else "int4")
    block_bytes, groups = _layout(config, dtype, size)
    count = _PRIVATE_SEQUENCES * groups.blocks_needed(max_length)
    pages = mmap.mmap(-1, count * block_bytes, flags=mmap.MAP_PRIVATE)  # zeros, until written
    blocks = torch.frombuffer(pages, dtype=torch.uint8).view(count, -1)
    memory = model.passes.cache(blocks, size, model.passes.state_memory(MAX_STATES), blocks)
    pool = Coordinator(cast(Service, PrivateBlocks(count)), name, groups)
    tokens = token_map(Vocabulary(target), Vocabulary(checkpoint), beside.kernels.device)
    return model, DraftCache(model, pool, memory, max_length), tokens


def _layout(config: ModelConfig, cache_dtype: str, block_size: int) -> tuple[int, Groups]:
    """A block's bytes, and the groups that share the blocks."""
    alone = Parallelism()
    regions = sharding.regions(alone, config, None, cache_dtype, block_size)
    block_bytes = sharding.block_bytes(alone, regions)
    return block_bytes, sharding.groups(alone, config, block_bytes, block_size, CHUNK_TOKENS)
