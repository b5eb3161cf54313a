"""The shared memory that one long sequence takes at Gemma 3 1B's size. No model runs.

The scheduler and the block manager drive a real KV-cache service, in the smallest pool that a
verifier accepts for that length.
"""

import argparse
import random
import tempfile
from pathlib import Path

from draftmesh.config.options import step_rows
from draftmesh.kv.hybrid import worker_pool
from draftmesh.model import sharding
from draftmesh.model.families import parse_config
from draftmesh.runtime.parallelism import Parallelism
from draftmesh.v1.common_pb2 import Open, Sampling
from kvcache import attached_pool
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32_000)
    parser.add_argument("--max-num-batched-tokens", type=int)
    arguments = parser.parse_args()
    tokens, rows = arguments.tokens, step_rows(arguments.max_num_batched_tokens, on_gpus=False)
    config, one = parse_config(GEMMA_3_1B, "Gemma 3 1B"), Parallelism()
    size = sharding.block_bytes(one, sharding.regions(one, config, None, "bfloat16", BLOCK_SIZE))
    groups = sharding.groups(one, config, size, BLOCK_SIZE, rows)
    prompt = random.Random(0).choices(range(1000), k=tokens - ANSWER_TOKENS)
    sequence = Sequence(Open(prompt_token_ids=prompt, sampling=Sampling(max_tokens=ANSWER_TOKENS)))
    with (
        tempfile.TemporaryDirectory() as sockets,
        attached_pool(sockets, groups.blocks_needed(tokens), size) as service,
    ):
        scheduler = Scheduler(worker_pool(service, "model", groups), 1, rows)
        scheduler.add(sequence)
        while chunks := scheduler.plan():
            if chunks[0].samples:
                sequence.append(0)
                sequence.check_end()
            scheduler.commit(chunks[0])
        assert len(sequence.tokens) == tokens
        taken = 512 * Path(service.slices[0].path).stat().st_blocks
        reusable = scheduler.pool.lookup(sequence.table, tokens)
    caches = [layer.attention.cache for layer in config.layers]
    needed = sum(2 * c.values_per_token * min(tokens, c.window or tokens) for c in caches)
    everything = tokens * config.kv_bytes_per_token("bfloat16")
    print(
        f"{tokens} tokens take {taken / 2**20:.1f} MiB: {taken / needed:.2f} times the "
        f"{needed / 2**20:.1f} MiB that the windows need. With every block kept they would take "
        f"{everything / 2**20:.1f} MiB. The next turn would reuse {reusable} of them."
    )


if __name__ == "__main__":
    main()
