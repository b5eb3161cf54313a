"""The shared memory that one long sequence takes at Gemma 3 1B's size. No model runs.

The scheduler and the block manager drive a real KV-cache service, in the smallest pool that a
verifier accepts for that length.
"""

import random
import tempfile
from pathlib import Path

from benchmarks.kvcache import attached_pool
from benchmarks.shared.arguments import positive
from benchmarks.shared.tables import show_figures
from draftmesh.config.options import step_rows
from draftmesh.kv.coordinator import Coordinator
from draftmesh.model import sharding
from draftmesh.model.families import parse_config
from draftmesh.runtime.parallelism import Parallelism
from draftmesh.v1.common_pb2 import Open, Sampling
from verifier_svc.scheduler import Scheduler
from verifier_svc.sequence import Sequence

GEMMA_3_1B = {
    "model_type": "gemma3_text",
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
    "sliding_window_pattern": 6,
    "max_position_embeddings": 32768,
}
BLOCK_SIZE, ANSWER_TOKENS = 16, 1000


def add_arguments(parser):
    parser.add("--tokens", 32_000)
    parser.add("--max-num-batched-tokens", help="as for `serve`", type=positive)


def run(options):
    tokens, rows = options.tokens, step_rows(options.max_num_batched_tokens, on_gpus=False)
    config, one = parse_config(GEMMA_3_1B, "Gemma 3 1B"), Parallelism()
    size = sharding.block_bytes(one, sharding.regions(one, config, None, "bfloat16", BLOCK_SIZE))
    groups = sharding.groups(one, config, size, BLOCK_SIZE, rows)
    prompt = random.Random(0).choices(range(1000), k=tokens - ANSWER_TOKENS)
    sequence = Sequence(Open(prompt_token_ids=prompt, sampling=Sampling(max_tokens=ANSWER_TOKENS)))
    with (
        tempfile.TemporaryDirectory() as sockets,
        attached_pool(sockets, groups.blocks_needed(tokens), size) as service,
    ):
        scheduler = Scheduler(Coordinator(service, "model", groups), 1, rows)
        scheduler.add(sequence)
        while chunks := scheduler.plan():
            if chunks[0].samples:
                sequence.append(0)
                sequence.check_end()
            scheduler.commit(chunks[0])
        assert len(sequence.tokens) == tokens
        taken = 512 * Path(service.slices[0].path).stat().st_blocks
        reusable = scheduler.pool.lookup(sequence.table, tokens)
    caches = [each.cache for each in config.attentions().values()]
    needed = sum(2 * c.values_per_token * min(tokens, c.window or tokens) for c in caches)
    figures = {
        "MiB taken": taken / 2**20,
        "MiB that the windows need": needed / 2**20,
        "MiB with every block kept": tokens * config.kv_bytes_per_token("bfloat16") / 2**20,
        "tokens that the next turn would reuse": reusable,
    }
    show_figures(f"A sequence of {tokens} tokens", figures)
