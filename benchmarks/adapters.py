"""The throughput of a batch whose streams use four LoRA adapters, as a share of the base's. The
adapters have random weights, so drafts are off: their acceptance would say nothing."""

import json
import statistics
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import draftmesh
from benchmarks.shared.arguments import MODEL
from benchmarks.shared.tables import show
from benchmarks.shared.turns import alternating, asking, lead, rate, together, uncached
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.adapters import adaptable_modules, tensor_names

NAMES = ["one", "two", "three", "four"]


def add_arguments(parser):
    parser.add("--model", MODEL, "any checkpoint, or a GGUF file")
    parser.add("--quantization", "none", "as for `serve`")
    parser.add("--rank", 16)
    parser.add("--modules", [], "such as q_proj v_proj (default: all)")
    parser.add("--streams", [4, 16])
    parser.add("--prompt-tokens", 32)
    parser.add("--max-tokens", 48)
    parser.add("--turns", 8)


def write_adapter(folder, options):
    tensors, rank, targets = {}, options.rank, options.modules
    for module, (outputs, inputs) in adaptable_modules(Checkpoint(options.model).config).items():
        if not targets or module.rpartition(".")[2] in targets:
            a, b = tensor_names(module)
            tensors |= {a: 0.01 * torch.randn(rank, inputs), b: 0.01 * torch.randn(outputs, rank)}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "target_modules": targets or "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def rows(client, options):
    ask = uncached(asking(client, ignore_eos=True))
    prompt = list(range(100, 100 + options.prompt_tokens))
    settings = {
        "base": together(lambda _, tokens: ask(prompt, tokens)),
        "adapters": together(lambda n, tokens: ask(prompt, tokens, model=NAMES[n % len(NAMES)])),
    }
    alternating(settings, [range(len(NAMES))], 2)  # records the tapes
    for streams in options.streams:
        batches = [range(streams)] * options.turns
        base, adapted = alternating(settings, batches, options.max_tokens).values()
        shares = [lead([one], [other]) for one, other in zip(adapted, base, strict=True)]
        yield {
            "streams": streams,
            "base, tokens/s": rate(base),
            "four adapters": rate(adapted),
            "the median turn": f"{statistics.median(shares):.0%}",
            "the turns' range": f"{min(shares):.0%} to {max(shares):.0%}",
        }


def run(options):
    flags = {"drafter": "none", "quantization": options.quantization}
    with tempfile.TemporaryDirectory() as folder:
        flags["lora_modules"] = [f"{n}={write_adapter(Path(folder, n), options)}" for n in NAMES]
        flags["max_model_len"] = options.prompt_tokens + options.max_tokens
        with draftmesh.serve(options.model, **flags) as client:
            show("Adapters", rows(client, options))
