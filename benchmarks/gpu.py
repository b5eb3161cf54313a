"""Decoding of a generated model of Llama 3 8B's sizes: against bandwidth, and through the mesh."""

import argparse
import gc
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import draftmesh_kernels
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.decoder import Decoder
from draftmesh.model.layers.cache import ModelCache
from draftmesh.model.weights.loader import Loader, Settings
from draftmesh.model.weights.reader import Weights
from draftmesh_kernels import Span

NAMES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
FULL, TINY = (128_256, 4096, 14_336, 32, 32, 8), (512, 128, 256, 2, 2, 1)
BLOCK_SIZE = 16
# Sequences, and draft tokens for each.
BATCHES = [(1, 0), (1, 4), (16, 0), (16, 4)]


def write_model(folder, sizes, device):
    """Returns the bytes of the weights that a step reads."""
    vocab, hidden, inner, layers, heads, kv_heads = sizes
    kv = hidden // heads * kv_heads
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        **{f"self_attn.{n}_proj": (hidden if n in "qo" else kv, hidden) for n in "qkvo"},
        **{f"mlp.{n}_proj": (inner, hidden) for n in ("gate", "up")},
        "mlp.down_proj": (hidden, inner),
    }
    shards = [{f"model.layers.{n}.{k}": v for k, v in layer.items()} for n in range(layers)]
    shards += [{"model.norm": (hidden,), "lm_head": (vocab, hidden)}]
    read = 2 * sum(torch.Size(shape).numel() for shard in shards for shape in shard.values())
    files = {}
    for number, shard in enumerate([*shards, {"model.embed_tokens": (vocab, hidden)}]):
        tensors = {
            f"{name}.weight": torch.empty(shape, dtype=torch.bfloat16, device=device)
            .normal_(len(shape) == 1, 0.02)
            .cpu()
            for name, shape in shard.items()
        }
        save_file(tensors, folder / f"model-{number}.safetensors")
        files |= dict.fromkeys(tensors, f"model-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = dict(zip(NAMES, sizes, strict=True)) | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "max_position_embeddings": 4096,
        "eos_token_id": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({f"t{n}": n for n in range(vocab)}, "t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return read


def median_seconds(step, repeats):
    """`step` waits for the device. Its first calls compile and record."""
    times = []
    for _ in range(3 + repeats):
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    return statistics.median(times[3:])


def bandwidth(device, size):
    """Bytes a second, read and written, in copies."""
    source = torch.ones(size, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)

    def copy():
        for _ in range(8):
            target.copy_(source)
        target[0].item()

    return 16 * size / median_seconds(copy, 5)


def step_seconds(model, cache, batch, drafted, context, repeats):
    """From token ids to samples on the host. The context is zeros, which take as long as any."""
    each = -(-(context + 1 + drafted) // BLOCK_SIZE)
    chain = range(-1, drafted - 1)
    spans = [
        Span(range(n * each, (n + 1) * each), context, context + 1 + drafted, chain)
        for n in range(batch)
    ]
    rows = range(batch * (1 + drafted))

    def step():
        logits = model.logits(model.forward(rows, spans, cache))
        model.kernels.sample(logits, [1.0] * len(rows), rows)[0].tolist()

    return median_seconds(step, repeats)


def report_steps(folder, device, weight_bytes, limit, context, repeats):
    if device == "cpu":
        back_ends = {"eager": draftmesh_kernels.load(draftmesh_kernels.available()[0], 1)}
    else:
        from draftmesh_kernels.cuda import CudaKernels

        back_ends = {
            n: CudaKernels(torch.device(device), n == "graphs") for n in ("eager", "graphs")
        }
    checkpoint = Checkpoint(str(folder))
    settings = Settings(back_ends["eager"], "bfloat16", "bfloat16")
    model = Decoder(checkpoint.config, Loader(Weights(checkpoint.files), settings))
    blocks = max(BATCHES)[0] * (context // BLOCK_SIZE + 2)
    [(spec, sample)] = model.passes.private_cache(1, BLOCK_SIZE).items()
    for name, kernels in back_ends.items():
        memory = torch.zeros(blocks, sample.shape.block_bytes, dtype=torch.uint8, device=device)
        cache = ModelCache([(spec, group := kernels.cache(memory, sample.shape))])
        for batch, drafted in BATCHES:
            seconds = step_seconds(model, cache, batch, drafted, context, repeats)
            read = weight_bytes + batch * context * group.shape.block_bytes / BLOCK_SIZE
            print(
                f"{name} ({type(group).__name__}), batch {batch:2}, {drafted} drafted: "
                f"{seconds * 1e3:7.2f} ms a step, {read / seconds / limit:4.0%} of bandwidth",
                flush=True,
            )


def report_mesh(folder, device, weight_bytes, limit, context, tokens):
    try:
        from draftmesh.runtime.options import ServeOptions
        from draftmesh.tools.launcher import LocalMesh
    except ModuleNotFoundError as error:
        print(f"mesh: not measured ({error})")
        return
    options = ServeOptions(
        model=str(folder),
        device=device,
        drafter=("ngram",),
        draft_tokens=4,
        draft_timeout="none",
        kv_cache_memory_bytes=weight_bytes // 16 + (1 << 20),
        heartbeat_timeout=600,
        stall_timeout=600,
        port=0,
        http_port=0,
    )
    settings = {"max_tokens": tokens, "ignore_eos": True, "temperature": 1, "seed": 0}
    with LocalMesh(options) as mesh, mesh.client() as client:
        for name, budget in (("plain", 0), ("with the n-gram drafter", 4)):
            for _ in range(2):  # the first records the graphs
                responses = client.generate([1] * context, draft_tokens=budget, **settings)
                arrivals = [(time.perf_counter(), response) for response in responses]
            usage = arrivals[-1][1].usage
            rounds = usage.speculation.steps - 1
            seconds = (arrivals[-1][0] - arrivals[0][0]) / rounds
            overhead = seconds - usage.decode_timings.execute_ns / 1e9 / rounds
            print(
                f"mesh, {name}: {seconds * 1e3:.2f} ms a round, {overhead * 1e3:.2f} of them "
                f"overhead, {weight_bytes / seconds / limit:.0%} of bandwidth",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--tiny", action="store_true", help="only to try the benchmark itself")
    arguments = parser.parse_args()
    device, sizes = arguments.device, [*(TINY if arguments.tiny else FULL)]
    context, repeats, copied = (32, 2, 1 << 20) if arguments.tiny else (512, 30, 1 << 29)
    if device == "cuda":
        if not torch.cuda.is_available():
            parser.exit(1, "torch finds no GPU\n")
        # A layer takes under 0.5 GB with its caches, and the rest under 5 GB.
        sizes[3] = min(sizes[3], max(1, int((torch.cuda.mem_get_info()[0] - 5e9) / 0.5e9)))
    limit = bandwidth(device, copied)
    with tempfile.TemporaryDirectory() as name, torch.inference_mode():
        weight_bytes = write_model(Path(name), sizes, device)
        print(f"memory bandwidth: {limit / 1e9:.0f} GB/s")
        print(f"{sizes[3]} layers, {weight_bytes / 1e9:.1f} GB a step, {context} tokens of context")
        report_steps(Path(name), device, weight_bytes, limit, context, repeats)
        gc.collect()  # the model holds its own methods, and the mesh needs its memory
        torch.cuda.empty_cache()
        report_mesh(Path(name), device, weight_bytes, limit, context, 8 * repeats)


if __name__ == "__main__":
    main()
