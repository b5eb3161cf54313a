"""One MLA layer at DeepSeek-V2-Lite's sizes: a chunk's working memory, the cost of chunking in
both forms, and decoding against transformers' layer."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import psutil
import torch
from transformers import DeepseekV2Config, DynamicCache
from transformers.models.deepseek_v2 import modeling_deepseek_v2 as theirs

import draftmesh_kernels
from benchmarks.shared.tables import show, show_figures
from benchmarks.shared.turns import median_seconds
from draftmesh.model.families import parse_config
from draftmesh.model.layers import latent
from draftmesh.model.layers.passes import Passes
from draftmesh.model.spec import CachePlace
from draftmesh.model.weights.loader import Loader, Settings
from draftmesh.model.weights.reader import HeldWeights
from draftmesh.runtime import host
from draftmesh_kernels import Span

SIZES = {"hidden_size": 2048, "num_attention_heads": 16, "q_lora_rank": None}
SIZES |= {"num_hidden_layers": 1, "num_experts_per_tok": 6}
CONFIG = DeepseekV2Config(**SIZES, attn_implementation="sdpa")
CHUNK, PROMPT, CACHED = 2048, 8000, (0, 4000, 8000, 16000, 32000)


def add_arguments(parser):
    parser.add("--plot", help="a file for the memory's chart, such as mla.png", type=Path)


class Layer:
    def __init__(self, tokens, form):
        torch.manual_seed(0)
        self.theirs = theirs.DeepseekV2Attention(CONFIG, 0).bfloat16()
        config = parse_config(CONFIG.to_dict(), "the layer")
        kernels = draftmesh_kernels.load(draftmesh_kernels.available()[0], host.cores())
        settings = Settings(kernels, "bfloat16", "bfloat16", mla_prefill=form)
        weights = HeldWeights("the layer", self.theirs.state_dict(prefix="self_attn."))
        spec = config.layers[0].attention
        place = CachePlace(spec.cache, 0)
        ours = latent.LatentAttention(spec, Loader(weights, settings), place, None)
        self.passes = Passes(config, settings, lambda segments, x: ours(x, None, segments))
        self.blocks = range(tokens // 16 + 1)
        self.cache = self.passes.private_cache(len(self.blocks), 16)
        [self.latents] = self.cache.values()

    def __call__(self, x, start):
        return self.passes([Span(self.blocks, start, start + len(x))], self.cache, x)


def peak_rise(work):
    """Of the resident size, read every millisecond: the kernel's own peak includes the set-up."""
    process = psutil.Process()
    sizes = [process.memory_info().rss]
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(work)
        while wait([running], 0.001).not_done:
            sizes.append(process.memory_info().rss)
    running.result()
    return max(sizes) - sizes[0]


@torch.no_grad()
def working_bytes(cached, form, piece_tokens):
    """Of one chunk, in a process of its own."""
    latent.PIECE_TOKENS = piece_tokens
    layer, x = Layer(cached + CHUNK, form), torch.randn(CHUNK, 2048)
    attention = layer.latents.attention([Span(layer.blocks, 0, cached + 1)])
    attention.store_latents(0, torch.randn(cached + 1, 576))
    layer(x[:1], cached + CHUNK - 1)  # builds the rotary table
    return peak_rise(torch.no_grad()(lambda: layer(x, cached)))


def memory(plot):
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that what is freed leaves the count
    ways = {
        "absorbed": ("absorbed", latent.PIECE_TOKENS),
        "expanded in pieces": ("expanded", latent.PIECE_TOKENS),
        "expanded all at once": ("expanded", max(CACHED)),
    }
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        peaks = {
            way: [pool.apply(working_bytes, (n, *how)) / 2**20 for n in CACHED]
            for way, how in ways.items()
        }
    rows = ({"form": way} | dict(zip(CACHED, its, strict=True)) for way, its in peaks.items())
    show("A chunk's working memory in MiB, by cached tokens", rows)
    if plot:
        from matplotlib.figure import Figure

        figure = Figure((6, 3.4), layout="constrained")
        axes = figure.subplots()
        for way, mebibytes in peaks.items():
            axes.plot(CACHED, mebibytes, marker="o", label=way)
        axes.set(xlabel="cached tokens", ylabel="peak working memory, MiB", ylim=0)
        axes.set_title(f"A chunk of {CHUNK:,} tokens through one MLA layer")
        axes.legend(frameon=False)
        figure.savefig(plot, dpi=110)


@torch.no_grad()
def speed():
    layers = {form: Layer(PROMPT + 1, form) for form in ("absorbed", "expanded")}
    layer, x = layers["absorbed"], torch.randn(PROMPT + 1, 2048).bfloat16().float()

    def prefill(form, chunk):
        for at in range(0, PROMPT, chunk):
            layers[form](x[at : min(PROMPT, at + chunk)], at)

    ways = {
        f"{form}, {way}": partial(prefill, form, chunk)
        for form in layers
        for way, chunk in {"whole": PROMPT, "in chunks": CHUNK}.items()
    }
    show_figures(f"A prompt of {PROMPT} tokens, in s", median_seconds(ways, 3))

    # Their cache is filled from ours, whose rotary keys have their pairs apart.
    stored = layer.latents.latents(0, layer.blocks, 0, PROMPT).bfloat16()
    latents, turned = stored.split([512, 64], 1)
    cache, last = DynamicCache(), x[None, PROMPT:].bfloat16()
    cache.update(latents[None, None], turned.view(-1, 2, 32).mT.reshape(1, 1, -1, 64), 0)
    rotations = theirs.DeepseekV2RotaryEmbedding(CONFIG)(last, torch.tensor([[PROMPT]]))

    def their_step():
        y = layer.theirs(last, None, cache, rotations)[0]
        cache.crop(-1)
        return y

    torch.testing.assert_close(
        their_step()[0].float(), layer(x[PROMPT:], PROMPT), atol=2e-3, rtol=0
    )
    turns = []
    for _ in range(5):  # torch's threads spin for a while after a call, so turns are long
        torch.set_num_threads(host.cores())
        turn = median_seconds({"transformers": their_step}, 3)
        torch.set_num_threads(1)
        turns.append(turn | median_seconds({"ours": lambda: layer(x[PROMPT:], PROMPT)}, 50))
    middle = sorted(turns, key=lambda turn: turn["transformers"] / turn["ours"])[2]
    show_figures(f"Decoding at {PROMPT} tokens, in ms", {n: 1e3 * s for n, s in middle.items()})


def run(options):
    memory(options.plot)
    speed()
