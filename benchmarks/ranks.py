"""Each rank's peak memory with one rank and with two, less that of a verifier with a tiny model."""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import psutil

from draftmesh.config.options import ServeOptions
from draftmesh.tools.launcher import LocalMesh

sys.path.append(str(Path(__file__).parent.parent / "tests"))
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


def peak_bytes(model, **settings):
    options = ServeOptions(model=str(model), port=0, http_port=0, drafter=("none",), **settings)
    with LocalMesh(options) as mesh, mesh.client() as client:
        list(client.generate([5, 6, 7], max_tokens=4))
        first = psutil.Process(mesh.supervisor.processes["verifier"].pid)
        statuses = [
            Path(f"/proc/{rank.pid}/status").read_text() for rank in [first, *first.children()]
        ]
    return [1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1]) for status in statuses]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    llama = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        tiny = write_checkpoint(Path(folder, "tiny"))
        [base], bases = peak_bytes(tiny), peak_bytes(tiny, tensor_parallel_size=2)
        deepseek = write_checkpoint(Path(folder, "deepseek"), **DEEPSEEK)
        for name, model, ways in ((llama, llama, [False]), ("DeepSeek", deepseek, [False, True])):
            one = peak_bytes(model)[0] - base
            for parallel in ways:
                peaks = peak_bytes(model, tensor_parallel_size=2, data_parallel_attention=parallel)
                shares = [
                    f"{(peak - its) / one:.1%}" for peak, its in zip(peaks, bases, strict=True)
                ]
                print(
                    f"{name}{', data-parallel attention' * parallel}: "
                    f"{one / 1e9:.2f} GB alone; two ranks {shares}"
                )


if __name__ == "__main__":
    main()
