"""Whole models and a head on the CUDA back end, against the reference on the CPU."""

import random
from itertools import pairwise

import pytest
import torch

from draftmesh.config.drafters import Drafters
from draftmesh.config.options import LoraModule
from draftmesh.model.adapter_set import AdapterSet
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.adapters import open_adapters
from draftmesh.model.checkpoint.heads import find_head
from draftmesh.model.decoder import Decoder
from draftmesh.model.heads import DFlash, Mtp
from draftmesh.model.loading import LoadedModel
from draftmesh.model.weights.adapters import AdapterWeights
from draftmesh.model.weights.loader import Loader, Settings
from draftmesh.model.weights.opening import head_weights
from draftmesh.model.weights.reader import Weights
from draftmesh_kernels import NO_ADAPTER, Span
from draftmesh_kernels.reference import ReferenceKernels
from support.adapters import write_adapter
from support.checkpoints import VOCAB_SIZE, write_checkpoint
from support.dflash import write_head
from support.families import HYBRIDS
from support.twins import NAN

BLOCKS = [[7, 2, 9, 0, 4, 14], [11, 5, 1, 13, 3, 15], [6, 12, 8, 10, 16, 17]]


def logits_of_passes(kernels, folder, cache_dtype, mla_prefill, modules=()):
    """Two chunks, then three steps each of decoding and verifying. Also counts the replays."""
    checkpoint, rng = Checkpoint(str(folder)), random.Random(0)
    settings = Settings(kernels, "bfloat16", cache_dtype, mla_prefill=mla_prefill)
    adapters = [AdapterWeights(each) for each in open_adapters(modules, checkpoint)]
    chosen = [*range(len(adapters)), *[NO_ADAPTER] * (3 - len(adapters))]
    model = Decoder(checkpoint.config, load := Loader(Weights(checkpoint.files), settings))
    AdapterSet(adapters, load.slots, "", settings.group).use()
    stages = [model]
    if head := find_head(Drafters(), checkpoint):
        stages.append(Mtp(head.config, Loader(head_weights(head), settings), model))
    sizes = [stage.passes.block_bytes(4) for stage in stages]
    memory = torch.full((18, sum(sizes)), NAN, dtype=torch.uint8, device=kernels.device)
    caches = [s.passes.cache(own, 4) for s, own in zip(stages, memory.split(sizes, 1), strict=True)]
    [(spec, cache)] = caches[0].items()

    draft = [-1, 0, 1] if spec.latent else [-1, -1, 1]
    passes = [[(3, []), (5, []), (2, [])], [(6, []), (1, []), (4, [])]]
    passes += 3 * [[(1, []), (1, []), (1, [])], [(1, draft), (1, []), (1, draft[:1])]]
    lengths, logits, replays = [0, 0, 0], [], 0
    for rows in passes:
        spans = [
            Span(blocks, length, length + trunk + len(parents), parents, adapter=adapter)
            for blocks, length, (trunk, parents), adapter in zip(
                BLOCKS, lengths, rows, chosen, strict=True
            )
        ]
        lengths, progress = [span.trunk for span in spans], model.progress
        tokens = rng.choices(range(VOCAB_SIZE), k=sum(span.end - span.start for span in spans))
        features = model.forward(tokens, spans, caches[0])
        replays += model.progress - progress < len(checkpoint.config.layers)
        by_row = [span.adapter for span in spans for _ in range(span.start, span.end)]
        logits.append(model.logits(features, by_row))
        for head in stages[1:]:
            later = [Span(s.blocks, s.start + 1, s.end + 1, s.parents) for s in spans]
            logits.append(
                head.logits(head.forward(tokens, head.states(features), later, caches[1]))
            )
    return torch.cat(logits).cpu(), replays, type(cache).__name__


@pytest.mark.parametrize("cache_dtype", ["bfloat16", pytest.param("fp8", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "mla_prefill"), [("llama", "auto"), ("deepseek", "absorbed"), ("deepseek", "expanded")]
)
def test_logits(request, kernels, name, mla_prefill, cache_dtype):
    arguments = (request.getfixturevalue(name), cache_dtype, mla_prefill)
    expected, _, _ = logits_of_passes(ReferenceKernels(), *arguments)
    actual, replays, cache = logits_of_passes(kernels, *arguments)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < (0.08 if cache_dtype == "fp8" else 0.03)
    if cache == "PagedCache" or kernels.device.type == "cpu":  # a real GPU may lack FlashInfer
        assert replays >= 4


def test_windowed_groups_with_blocks_of_their_own_are_replayed(kernels, flashinfer, tmp_path):
    config = HYBRIDS["gemma3"] | {"head_dim": 64, "sliding_window": 4, "initializer_range": 0.08}
    checkpoint = Checkpoint(str(write_checkpoint(tmp_path, **config)))

    def logits_on(kernels):
        settings = Settings(kernels, "bfloat16", "bfloat16")
        model = Decoder(checkpoint.config, Loader(Weights(checkpoint.files), settings))
        shape = (18, model.passes.block_bytes(4) // 3)
        memory = torch.full(shape, NAN, dtype=torch.uint8, device=kernels.device)
        cache, logits = model.passes.cache(memory, 4, whole=memory), []
        for start, end in pairwise([0, 10, 11, 12, 13, 14]):
            first, progress = max(0, start // 4 - 1), model.progress
            windows = [(4 * first, blocks[first:]) for blocks in BLOCKS[1:]]
            span = Span(BLOCKS[0], start, end + 2, [-1, -1], windows=windows)
            logits.append(model.logits(model.forward(range(start + 3, end + 5), [span], cache)))
        return torch.cat(logits).cpu(), model.progress - progress

    (expected, _), (actual, last_progress) = logits_on(ReferenceKernels()), logits_on(kernels)
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.03
    assert last_progress == 1  # no layer ran in Python


@pytest.mark.parametrize(
    ("name", "targets"), [("llama", ["q_proj", "v_proj"]), ("deepseek", ["kv_b_proj"])]
)
def test_two_adapters_and_the_base_in_one_batch(request, kernels, name, targets, tmp_path):
    base = request.getfixturevalue(name)
    ends = {"target_modules": [*targets, "embed_tokens"], "modules_to_save": ["input_layernorm"]}
    configs = enumerate([{"target_modules": targets}, ends])
    folders = [write_adapter(base, tmp_path / f"{n}", n, 0.15, **each) for n, each in configs]
    modules = [LoraModule(each.name, str(each)) for each in folders]
    arguments = (base, "bfloat16", "absorbed")
    expected, _, _ = logits_of_passes(ReferenceKernels(), *arguments, modules)
    plain, _, _ = logits_of_passes(ReferenceKernels(), *arguments)
    actual, replays, cache = logits_of_passes(kernels, *arguments, modules)
    errors, effects = ((x - expected).norm(dim=1) / expected.norm(dim=1) for x in (actual, plain))
    assert errors.max() < 0.03 and effects.max() > 0.2
    if cache == "PagedCache" or kernels.device.type == "cpu":
        assert replays >= 4


def test_a_models_graphs_are_recorded_before_its_first_pass(
    kernels, flashinfer, llama, monkeypatch
):
    monkeypatch.setattr("draftmesh_kernels.cuda.padding.WIDTHS", (1,))
    checkpoint, settings = Checkpoint(str(llama)), Settings(kernels, "bfloat16", "bfloat16")
    model, spans = LoadedModel(checkpoint, settings).model, [Span([1], 1, 2)]
    recorded, fresh = (model.passes.private_cache(2, 4) for _ in range(2))
    model.passes.record(recorded, 1)
    assert not any(cache.data.any() for cache in recorded.values())
    progress, features = model.progress, model.forward([5], spans, recorded)
    assert model.progress == progress + 1  # no layer ran in Python
    assert torch.equal(features, model.forward([5], spans, fresh))


def test_a_dflash_head(kernels, llama, tmp_path):
    """One layer is causal with a window, and the other sees its whole block."""
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
    checkpoint = Checkpoint(str(llama))
    found = find_head(
        Drafters([f"dflash:{write_head(tmp_path, head_dim=64, **layers)}"]), checkpoint
    )
    features, logits = torch.randn(15, 3 * 64), []
    for each in (ReferenceKernels(), kernels):
        settings = Settings(each, "bfloat16", "bfloat16")
        model = Decoder(checkpoint.config, Loader(Weights(checkpoint.files), settings))
        head = DFlash(found.config, Loader(head_weights(found), settings), model)
        cache = head.passes.private_cache(18, 4)
        head.store(features.to(each.device), [Span(BLOCKS[0], 0, 12), Span(BLOCKS[1], 0, 3)], cache)
        blocks = [Span(BLOCKS[0], 12, 18), Span(BLOCKS[1], 3, 6)]
        logits.append(head.logits(head.forward([5, 6], blocks, cache)).cpu())
    expected, actual = logits
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.03
