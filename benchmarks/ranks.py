"""Each rank's peak memory with one rank and with two, less that of a verifier with a tiny model."""

import re
import tempfile
from pathlib import Path

import draftmesh
from benchmarks.shared.arguments import MODEL
from benchmarks.shared.servers import services
from benchmarks.shared.tables import show
from support.checkpoints import V3, write_checkpoint

# DeepSeek-V2-Lite's layers, fewer of them and with a quarter of the experts.
DEEPSEEK = V3 | {
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "num_hidden_layers": 5,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "kv_lora_rank": 512,
    "q_lora_rank": None,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 16,
    "moe_intermediate_size": 1408,
    "initializer_range": 0.02,
}


def add_arguments(parser):
    parser.add("--model", MODEL)


def peak_bytes(model, **flags):
    with draftmesh.serve(model, drafter="none", **flags) as client:
        client.complete([5, 6, 7], max_tokens=4)
        first = services()["verifier"]
        ranks = [first, *first.children()]
        statuses = [Path(f"/proc/{rank.pid}/status").read_text() for rank in ranks]
    return [1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1]) for status in statuses]


def rows(llama, folder):
    tiny = write_checkpoint(Path(folder, "tiny"))
    [base], bases = peak_bytes(tiny), peak_bytes(tiny, tensor_parallel_size=2)
    deepseek = write_checkpoint(Path(folder, "deepseek"), **DEEPSEEK)
    for name, model, ways in ((llama, llama, [False]), ("DeepSeek", deepseek, [False, True])):
        one = peak_bytes(model)[0] - base
        for parallel in ways:
            peaks = peak_bytes(model, tensor_parallel_size=2, data_parallel_attention=parallel)
            shares = (f"{(peak - its) / one:.1%}" for peak, its in zip(peaks, bases, strict=True))
            yield {
                "model": name + ", data-parallel attention" * parallel,
                "one rank, GB": one / 1e9,
                "each of two": ", ".join(shares),
            }


def run(options):
    with tempfile.TemporaryDirectory() as folder:
        show("Peak memory", rows(options.model, folder))
