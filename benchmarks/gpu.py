"""A generated model of Llama 3 8B's sizes on a GPU. `make gpu-check` runs it."""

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

import draftmesh
from benchmarks.kvcache import attached_pool, time_transfer
from benchmarks.shared.passes import Passes
from benchmarks.shared.tables import show_figures
from benchmarks.shared.turns import median_seconds

SIZES = {  # in full, and with --tiny
    "vocab_size": (128_256, 512),
    "hidden_size": (4096, 128),
    "intermediate_size": (14_336, 256),
    "num_hidden_layers": (32, 2),
    "num_attention_heads": (32, 2),
    "num_key_value_heads": (8, 1),
}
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


def add_arguments(parser):
    parser.add_sections(SECTIONS)
    parser.add("--device", "cuda", choices=["cuda", "cpu"])
    parser.add_argument("--tiny", action="store_true", help="only to try the benchmark itself")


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
    config = dict(zip(SIZES, sizes, strict=True)) | {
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


def warm_seconds(step, repeats):
    """`step` waits for the device. Its first calls compile and record."""
    median_seconds({"step": step}, 3)
    return median_seconds({"step": step}, repeats)["step"]


def bandwidth(device, size):
    """Bytes a second, read and written, in copies."""
    source = torch.ones(size, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)

    def copy():
        for _ in range(8):
            target.copy_(source)
        target[0].item()

    return 16 * size / warm_seconds(copy, 5)


def device_seconds(rig, launch):
    """What the device itself takes for the work that `launch` queues."""
    if rig.device == "cpu":
        return warm_seconds(launch, rig.repeats)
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
    passes = Passes(rig.folder, rig.context, max(BATCHES)[0], rig.device, **flags)
    yield passes
    vars(passes).clear()
    gc.collect()  # the model holds its own methods, and a mesh needs its memory
    torch.cuda.empty_cache()


def step_seconds(rig, passes, batch, drafted):
    return warm_seconds(lambda: passes.verify(range(1 + drafted), batch, 1.0).tolist(), rig.repeats)


def passes(rig):
    limit, weight_bytes = bandwidth(rig.device, rig.copied), write_model(rig)
    yield "Memory bandwidth, GB/s", limit / 1e9
    for flags in ({}, {"enforce_eager": True}, {"quantization": "int4"}):
        with passes_of(rig, **flags) as model:
            times = {batch: step_seconds(rig, model, *batch) for batch in BATCHES}
            read = weight_bytes + rig.context * model.config.kv_bytes_per_token("bfloat16")
        for (batch, drafted), seconds in times.items():
            yield f"{flags or 'Default'}, batch {batch}, {drafted} drafted, ms", 1e3 * seconds
        if not flags:
            yield "Plain decoding, one stream", f"{read / times[1, 0] / limit:.0%} of bandwidth"
            yield "Verifying 8 tokens, in plain passes", times[1, 8] / times[1, 0]


@contextmanager
def mesh_of(rig, **flags):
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
    with passes_of(rig) as model:
        busy = device_seconds(rig, lambda: model.verify([0], temperature=1.0))
    with mesh_of(rig) as client:
        idle, rate = round_seconds(rig, client) - busy, throughput(rig, client)
    yield "The GPU's busy time a round, ms", 1e3 * busy
    yield "The GPU's idle time a round, ms", 1e3 * idle
    yield (
        f"Tokens/s at {rig.streams} streams",
        f"{rate:.0f}, {rate / limit:.0%} of the matmuls' limit",
    )


def answers_that_differ(rig, client):
    """Each alone, against all at once with most of its own text as the draft."""
    prompts = [[(7 * n + k) % rig.sizes[0] for k in range(20 + 37 * n)] for n in range(8)]

    def ask(prompt, **settings):
        responses = list(client.generate(prompt, max_tokens=64, timeout=600, **ONE, **settings))
        return draftmesh.join(responses), responses[-1].usage.speculation.accepted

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
    yield "--exact: answers that differ", f"{differ} of 8 ({usually} without)"
    yield "--exact: one stream", f"{exact_one / one - 1:.0%} slower"
    yield "--exact: many streams", f"{exact_many / many - 1:.0%} slower"
    if differ:
        raise SystemExit("--exact let a batch or its drafts change an answer")


def hand_off(rig):
    """Between two KV-cache services on one GPU. A block is as large as the model's."""
    size, devices = 2 << 20, [0] if rig.device == "cuda" else []
    count, copy_rate = max(2, 2 * rig.copied // size), bandwidth(rig.device, rig.copied) / 2
    with (
        tempfile.TemporaryDirectory() as sockets,
        attached_pool(sockets, 2 * count, size, devices) as lender,
        attached_pool(sockets, count, size, devices, kv_transport="ipc") as borrower,
    ):
        seconds = statistics.median(time_transfer(lender, borrower, count) for _ in range(9))
    share = count * size / seconds / copy_rate
    yield f"A hand-off of {count * size >> 20} MiB", f"{share:.0%} of a copy"


SECTIONS = {"passes": passes, "serving": serving, "exact": exact, "hand-off": hand_off}


def run(options):
    sizes = [both[options.tiny] for both in SIZES.values()]
    if options.device == "cuda":
        if not torch.cuda.is_available():
            raise SystemExit("torch finds no GPU")
        # A layer takes under 0.6 GB with the caches of 128 streams, and the rest under 7 GB.
        sizes[3] = min(sizes[3], max(1, int((torch.cuda.mem_get_info()[0] - 7e9) / 0.6e9)))
    amounts = (32, 2, 4, 1 << 20) if options.tiny else (512, 30, 128, 1 << 29)
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
            figures = SECTIONS[name](Rig(options.device, Path(folder), sizes, *amounts))
            show_figures(f"{name}, with {sizes[3]} layers", figures)
