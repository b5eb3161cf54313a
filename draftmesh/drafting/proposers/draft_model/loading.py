from dataclasses import replace
from functools import partial

from draftmesh.config.options import DRAFT_POOL
from draftmesh.drafting.cost_model import CostModel
from draftmesh.drafting.proposers import Context
from draftmesh.drafting.proposers.draft_model.cache import CHUNK_TOKENS, DraftCache
from draftmesh.drafting.proposers.draft_model.token_map import TokenMap, token_map
from draftmesh.drafting.timing import time_pass
from draftmesh.errors import DraftmeshError
from draftmesh.kv.coordinator import Coordinator
from draftmesh.kv.mapping import map_slice
from draftmesh.model import sharding
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.decoder import Decoder
from draftmesh.model.loading import LoadedModel, attached, longest_sequence, settings_for
from draftmesh.runtime.devices import gpus
from draftmesh.runtime.parallelism import Parallelism

_WARM_UP_ROWS = 256
_RECORDED_SEQUENCES = 64  # a GPU records the graphs for more when it first needs them


def load(context: Context) -> tuple[Decoder, DraftCache, TokenMap, CostModel]:
    options, target = context.options, context.vocabulary
    checkpoint = Checkpoint(str(options.drafters.draft_model))
    config, size = checkpoint.config, options.block_size
    if config.state_groups():
        raise DraftmeshError(
            f"{checkpoint.name} has recurrent layers, which a draft model cannot have; "
            "use another --drafter, such as mtp or ngram"
        )
    settings = settings_for(options, checkpoint)
    # A cheaper draft model loses more in acceptance than it saves. For SmolLM2-1.7B, int8 gave 3.35
    # tokens a step, int4 layers 3.07, and a vocabulary cut to 16,384 ids 3.22.
    # The target as its own draft model is a correctness check, so `auto` does not quantize it.
    if options.draft_quantization != "auto" or not checkpoint.location.samefile(target.location):
        settings = replace(
            settings, quantization=options.draft_quantization.replace("auto", "int8")
        )
    loaded, parallelism = LoadedModel(checkpoint, settings), Parallelism()
    cost = CostModel.measured(partial(time_pass, loaded.model), config.weights_read)
    if devices := gpus(options.device):
        loaded.warm_up(_WARM_UP_ROWS, _WARM_UP_ROWS, size)
    regions = sharding.regions(parallelism, config, None, settings.cache_dtype, size)
    block_bytes = sharding.block_bytes(parallelism, regions)
    groups = sharding.groups(parallelism, config, block_bytes, size, CHUNK_TOKENS)
    service = context.stack.enter_context(attached(options, DRAFT_POOL, block_bytes, 1, devices))
    blocks = map_slice(service.slices[0])
    memory = loaded.model.passes.cache(blocks, size, whole=blocks)
    loaded.model.passes.record(memory, _RECORDED_SEQUENCES)
    pool = Coordinator(service, loaded.block_fingerprint, groups)
    max_length = longest_sequence(options, checkpoint, groups, service.total_blocks)
    tokens = token_map(target, Vocabulary(checkpoint), settings.kernels.device)
    return loaded.model, DraftCache(loaded.model, pool, memory, max_length), tokens, cost
