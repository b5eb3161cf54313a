"""A generated model of Llama 3 8B's sizes on a GPU, against the targets of docs/gpu.md."""

import argparse
import gc
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from draftmesh.config.options import VerifierOptions
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.loading import LoadedModel, settings_for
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
BATCHES = [(1, 0), (1, 8), (16, 0), (16, 3)]
ONE = {"ignore_eos": True, "temperature": 1, "seed": 0}


@dataclass
class Rig:
    device: str
    folder: Path
    sizes: list[int]
    context: int  # of one stream
    repeats: int
    streams: int
    copied: int  # bytes


def target(measure, measured, wanted, met):
    print(f"| {measure} | {measured} | {wanted} | {'met' if met else 'MISSED'} |", flush=True)


def write_model(rig):
    """Returns the bytes of the weights that a step reads."""
    folder, sizes, device = rig.folder, rig.sizes, rig.device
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


def device_seconds(rig, launch):
    """What the device itself takes for the work that `launch` queues."""
    if rig.device == "cpu":
        return median_seconds(launch, rig.repeats)
    times = []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(2 * 10**8)  # so that all is queued before any of it starts
        start.record()
        launch()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times)


@contextmanager
def passes_of(rig, **flags):
    """Gives a function from a batch to one that queues its step, and a token's cached bytes."""
    checkpoint = Checkpoint(str(rig.folder))
    options = VerifierOptions(model=str(rig.folder), device=rig.device, **flags)
    model = LoadedModel(checkpoint, settings_for(options, checkpoint)).model
    each = rig.context // BLOCK_SIZE + 2
    cache = model.passes.private_cache(max(BATCHES)[0] * each, BLOCK_SIZE)

    def step_of(batch, drafted):
        """From token ids to samples. The context is zeros, which take as long as any."""
        end, chain = rig.context + 1 + drafted, range(-1, drafted - 1)
        spans = [
            Span(range(n * each, (n + 1) * each), rig.context, end, chain) for n in range(batch)
        ]
        rows = range(batch * (1 + drafted))

        def step():
            logits = model.logits(model.forward(rows, spans, cache))
            return model.kernels.sample(logits, [1.0] * len(rows), rows)[0]

        return step

    yield step_of, model.passes.block_bytes(1)
    model = cache = None
    gc.collect()  # the model holds its own methods, and a mesh needs its memory
    torch.cuda.empty_cache()


def passes(rig):
    limit, weight_bytes = bandwidth(rig.device, rig.copied), write_model(rig)
    print(f"memory bandwidth: {limit / 1e9:.0f} GB/s; {weight_bytes / 1e9:.1f} GB of weights")
    for flags in ({}, {"enforce_eager": True}, {"quantization": "int4"}):
        with passes_of(rig, **flags) as (step_of, token_bytes):
            steps = {batch: step_of(*batch) for batch in BATCHES}
            times = {
                batch: median_seconds(lambda step=step: step().tolist(), rig.repeats)
                for batch, step in steps.items()
            }
        for (batch, drafted), seconds in times.items():
            print(f"{flags or 'default'}, batch {batch}, {drafted} drafted: {seconds * 1e3:.2f} ms")
        if not flags:
            share = (weight_bytes + rig.context * token_bytes) / times[1, 0] / limit
            target("Plain decoding, one stream", f"{share:.0%} of bandwidth", "70%", share >= 0.7)
            ratio = times[1, 8] / times[1, 0]
            target("Verifying 8 tokens", f"{ratio:.2f} plain passes", "1.15", ratio <= 1.15)


@contextmanager
def mesh_of(rig, **flags):
    import draftmesh

    if rig.device == "cpu":
        flags["kv_cache_memory_bytes"] = "16MiB"
    # A kernel may be compiled in the middle of a step.
    flags |= {"heartbeat_timeout": 600, "stall_timeout": 600, "draft_timeout": "none"}
    flags |= {"device": rig.device, "drafter": "ngram", "draft_tokens": 7}
    with draftmesh.serve(str(rig.folder), max_num_seqs=rig.streams, **flags) as client:
        yield client


def arrivals(client, prompt, tokens):
    responses = client.generate(prompt, max_tokens=tokens, draft_tokens=0, timeout=600, **ONE)
    return [time.perf_counter() for response in responses for _ in response.token_ids]


def round_seconds(rig, client):
    """Of one plain stream."""
    times = arrivals(client, [1] * rig.context, 4 * rig.repeats)
    return (times[-1] - times[0]) / (len(times) - 1)


def throughput(rig, client):
    """Tokens a second while all streams decode, after prompts of 64 tokens."""
    with ThreadPoolExecutor(rig.streams) as threads:
        streams = list(threads.map(lambda n: arrivals(client, [n] * 64, 192), range(rig.streams)))
    start, end = max(times[0] for times in streams), min(times[-1] for times in streams)
    if end <= start:
        raise SystemExit(f"the GPU has too little memory for {rig.streams} streams at once")
    return sum(start < each <= end for times in streams for each in times) / (end - start)


def matmuls_seconds(rig):
    """A pass's products alone, for a row of each stream. No cache holds a layer's weights."""
    vocab, hidden, inner, layers, heads, kv_heads = rig.sizes
    qkv = hidden + 2 * hidden // heads * kv_heads
    layer = [(qkv, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)]

    def operands(outputs, inputs):
        return [
            torch.randn(n, inputs, device=rig.device).bfloat16() for n in (rig.streams, outputs)
        ]

    pairs = [operands(*shape) for shape in layer] * layers + [operands(vocab, hidden)]
    return device_seconds(rig, lambda: [torch.mm(x, weight.T) for x, weight in pairs])


def serving(rig):
    write_model(rig)
    limit = rig.streams / matmuls_seconds(rig)
    with passes_of(rig) as (step_of, _):
        busy = device_seconds(rig, step_of(1, 0))
    with mesh_of(rig) as client:
        idle, rate = round_seconds(rig, client) - busy, throughput(rig, client)
    print(f"a pass keeps the device busy for {busy * 1e3:.2f} ms; {rate:.0f} tokens a second")
    target("The GPU's idle time a round", f"{idle * 1e3:.2f} ms", "under 1 ms", idle < 1e-3)
    share = f"{rate / limit:.0%} of the matmuls' limit"
    target(f"Throughput at {rig.streams} streams", share, "70%", rate >= 0.7 * limit)


def answers_that_differ(rig, client):
    """Each alone, against all at once with most of its own text as the draft."""
    from draftmesh import join

    prompts = [[(7 * n + k) % rig.sizes[0] for k in range(20 + 37 * n)] for n in range(8)]

    def ask(prompt, **settings):
        responses = list(client.generate(prompt, max_tokens=64, timeout=600, **ONE, **settings))
        return join(responses), responses[-1].usage.speculation.accepted

    def drafted(prompt, answer):
        words = ["t1" if n % 11 == 10 else word for n, word in enumerate(answer.text.split())]
        return ask(prompt, prediction=" ".join(words), cache_salt="drafted")

    alone = [ask(prompt, draft_tokens=0)[0] for prompt in prompts]
    with ThreadPoolExecutor(len(prompts)) as threads:
        together, accepted = zip(*threads.map(drafted, prompts, alone), strict=True)
    if not sum(accepted):
        raise SystemExit("no draft was accepted, so the comparison says nothing")
    return sum(a.token_ids != b.token_ids for a, b in zip(alone, together, strict=True))


def exact(rig):
    write_model(rig)
    results = []
    for flag in (False, True):
        with mesh_of(rig, exact=flag) as client:
            one, many = round_seconds(rig, client), 1 / throughput(rig, client)
            results.append((one, many, answers_that_differ(rig, client)))
    (one, many, usually), (exact_one, exact_many, differ) = results
    target("--exact: answers that differ", f"{differ} of 8 ({usually} without)", "0", not differ)
    for name, ratio in (("one stream", exact_one / one), ("many streams", exact_many / many)):
        target(f"--exact: {name}", f"{ratio - 1:.0%} slower", "20%", ratio <= 1.2)


def hand_off(rig):
    """Between two KV-cache services on one GPU. A block is as large as the model's."""
    from kvcache import attached_pool, time_transfer

    size, devices = 2 << 20, [0] if rig.device == "cuda" else []
    count, copy_rate = max(2, 2 * rig.copied // size), bandwidth(rig.device, rig.copied) / 2
    with (
        tempfile.TemporaryDirectory() as sockets,
        attached_pool(sockets, 2 * count, size, devices) as lender,
        attached_pool(sockets, count, size, devices, kv_transport="ipc") as borrower,
    ):
        seconds = statistics.median(time_transfer(lender, borrower, count) for _ in range(9))
    share = count * size / seconds / copy_rate
    target(f"A hand-off of {count * size >> 20} MiB", f"{share:.0%} of a copy", "70%", share >= 0.7)


SECTIONS = {"passes": passes, "serving": serving, "exact": exact, "hand-off": hand_off}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", nargs="?", choices=SECTIONS, help="default: all")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--tiny", action="store_true", help="only to try the benchmark itself")
    arguments = parser.parse_args()
    sizes = [*(TINY if arguments.tiny else FULL)]
    if arguments.device == "cuda":
        if not torch.cuda.is_available():
            parser.exit(1, "torch finds no GPU\n")
        # A layer takes under 0.6 GB with the caches of 128 streams, and the rest under 7 GB.
        sizes[3] = min(sizes[3], max(1, int((torch.cuda.mem_get_info()[0] - 7e9) / 0.6e9)))
    print(f"{sizes[3]} layers")
    amounts = (32, 2, 4, 1 << 20) if arguments.tiny else (512, 30, 128, 1 << 29)
    for name in [arguments.section] if arguments.section else SECTIONS:
        with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
            SECTIONS[name](Rig(arguments.device, Path(folder), sizes, *amounts))


if __name__ == "__main__":
    main()
