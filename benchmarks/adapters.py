"""The throughput of a batch whose streams use four LoRA adapters, as a share of the base's.

One mesh answers both, in turns. The adapters have random weights, and drafts are off, since the
acceptance of drafts for random text would say nothing.
"""

import argparse
import json
import secrets
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file

import draftmesh
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.adapters import adaptable_modules, tensor_names

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
NAMES = ["one", "two", "three", "four"]


def write_adapter(folder, model, rank, targets):
    tensors = {}
    for module, (outputs, inputs) in adaptable_modules(Checkpoint(model).config).items():
        if not targets or module.rpartition(".")[2] in targets:
            a, b = tensor_names(module)
            tensors |= {a: 0.01 * torch.randn(rank, inputs), b: 0.01 * torch.randn(outputs, rank)}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "target_modules": targets or "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def tokens_per_second(client, models, prompt_tokens, max_tokens):
    """Of all streams' answers, from the first request to the last token. Nothing is cached."""

    def ask(model):
        settings = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        prompt, salt = range(100, 100 + prompt_tokens), secrets.token_hex()
        answer = client.complete(list(prompt), model=model, cache_salt=salt, **settings)
        return answer.usage.completion_tokens

    started = time.perf_counter()
    with ThreadPoolExecutor(len(models)) as threads:
        return sum(threads.map(ask, models)) / (time.perf_counter() - started)


def one_turn(client, streams, given, base_last):
    """The base's rate and the adapters'. The order alternates, so a drift favours neither."""
    batches = [[""] * streams, [NAMES[n % len(NAMES)] for n in range(streams)]]
    order = -1 if base_last else 1
    lengths = given.prompt_tokens, given.max_tokens
    return [tokens_per_second(client, batch, *lengths) for batch in batches[::order]][::order]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="any checkpoint, or a GGUF file")
    parser.add_argument("--quantization", default="none", help="as for `serve`")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--modules", nargs="+", help="such as q_proj v_proj (default: all)")
    parser.add_argument("--streams", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--turns", type=int, default=8)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        flags = {"drafter": "none", "quantization": given.quantization, "max_model_len": 2048}
        flags["lora_modules"] = [
            f"{name}={write_adapter(Path(folder, name), given.model, given.rank, given.modules)}"
            for name in NAMES
        ]
        with draftmesh.serve(given.model, **flags) as client:
            tokens_per_second(client, NAMES, 8, 2)  # records the tape
            tokens_per_second(client, [""], 8, 2)
            print("| Streams | Base, tokens/s | Four adapters | Share (least to most) |")
            print("| --- | --- | --- | --- |")
            for streams in given.streams:
                turns = [one_turn(client, streams, given, n % 2) for n in range(given.turns)]
                base, adapted = map(statistics.median, zip(*turns, strict=True))
                shares = [theirs / plain for plain, theirs in turns]
                print(
                    f"| {streams} | {base:.1f} | {adapted:.1f} | {statistics.median(shares):.0%} "
                    f"({min(shares):.0%} to {max(shares):.0%}) |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
