"""Any number of ranks gives one rank's bits. These are threads; tests/verifier runs real ones."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from draftmesh.errors import DraftmeshError
from draftmesh.model import sharding
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.layers.cache import Kept
from draftmesh.model.layers.layer import Layer
from draftmesh.model.ranks import RankGroup
from draftmesh.runtime.parallelism import Parallelism
from draftmesh_kernels import NO_ADAPTER, Span
from support import dflash
from support.adapters import LLAMA, write_adapter
from support.checkpoints import V3, edit_weights, store_as_fp8, store_as_mxfp4, write_checkpoint
from support.families import GEMMA4, GPT_OSS, QWEN3_NEXT, VARIANTS
from support.gguf_files import write_gguf
from support.models import head_logits, load, logits_of
from support.quantized import store_quantized
from support.ranks import on_ranks

RELEASED = Path(__file__).parent.parent / "released" / "stored"
# Two, three and four ranks all divide these.
HEADS = {"hidden_size": 96, "num_attention_heads": 12, "num_key_value_heads": 12}
BIASED = HEADS | {"attention_bias": True, "mlp_bias": True, "intermediate_size": 101}
MLA = V3 | HEADS | {"n_routed_experts": 12}
RECURRENT = QWEN3_NEXT | HEADS | {"linear_num_key_heads": 12, "linear_num_value_heads": 24}
BFLOAT16 = {"dtype": "bfloat16"}
FP8_CACHE = BFLOAT16 | {"cache_dtype": "fp8"}
# A config, settings, and what converts the checkpoint.
CASES = {
    "biases": (BIASED, {}, None),
    "fp8-cache": (BIASED, FP8_CACHE, None),
    "float16": (HEADS | {"dtype": torch.float16}, BFLOAT16, None),
    "int8": (BIASED, FP8_CACHE | {"quantization": "int8"}, None),
    "int4": (BIASED, BFLOAT16 | {"quantization": "int4"}, None),
    "awq": (HEADS | {"intermediate_size": 96}, FP8_CACHE, lambda f: store_quantized(f, "awq")),
    "fused": (VARIANTS["phi3"] | HEADS, BFLOAT16, None),
    "norm-of-all-heads": (HEADS | {"family": "Olmo2"}, FP8_CACHE, None),
    "norm-of-copied-heads": ({"family": "Olmo2"}, {}, None),
    "mla": (MLA, FP8_CACHE, store_as_fp8),
    "recurrent": (RECURRENT | {"num_experts": 12}, BFLOAT16, None),
    "gemma4": (GEMMA4 | HEADS | {"num_experts": 12}, BFLOAT16, None),
    "gpt-oss": (GPT_OSS | HEADS | {"num_local_experts": 12}, BFLOAT16, store_as_mxfp4),
    "sparse-mla": (VARIANTS["glm5"] | HEADS | {"n_routed_experts": 12}, FP8_CACHE, None),
    "mamba": (VARIANTS["nemotron3"] | {"n_routed_experts": 12}, BFLOAT16, None),
    "mamba-of-one-group": (VARIANTS["granite4"] | {"num_local_experts": 4}, {}, None),
    "mamba-with-biases": (VARIANTS["nemotron-h"], {}, None),
    "sparse-deepseek": (VARIANTS["sparse-deepseek"], {}, None),
    "minimax-m2": (VARIANTS["minimax-m2"] | {"num_local_experts": 4}, {}, None),
    "ministral3": (VARIANTS["ministral3"], {}, None),
    "glm4.7-flash": (VARIANTS["glm4.7-flash"], {}, None),
    "kimi-k2.5": (VARIANTS["kimi-k2.5"], {}, None),
    "qwen2.5-vl": (VARIANTS["qwen2.5-vl"], {}, None),
    "qwen3-vl-moe": (VARIANTS["qwen3-vl-moe"] | {"num_experts": 4}, {}, None),
}


def bits(x):
    return x.numpy().tobytes()


def answers(loaded, adapters=(NO_ADAPTER,) * 3):
    """The fingerprints, and the logits of three sequences, from passes on and off the tape."""
    model, group = loaded.model, loaded.model.settings.group
    cache, results = model.passes.private_cache(9, 16, states=3), []

    def span(number, start, end, parents=()):
        rank = number % 2 * (group.parallelism.pools - 1)  # so some ranks have no sequence
        blocks = range(3 * number, 3 * number + 3)
        return Span(blocks, start, end, parents, rank, adapters[number], state=number)

    def run(*spans):
        tokens = [(37 * slot + s.state) % 300 for s in spans for slot in range(s.start, s.end)]
        results.append(bits(model.logits(model.forward(tokens, spans, cache))))

    run(span(0, 0, 35), span(1, 0, 3), span(2, 0, 1))
    run(span(1, 3, 4), tree := span(0, 35, 39, [-1, -1, 1]), span(2, 1, 3))
    cache.keep([Kept(tree, [1, 2])] * group.owns(tree.rank))
    run(span(0, 38, 39), span(1, 4, 6), span(2, 3, 4))  # rank 0's rows lie apart
    run(span(1, 6, 7))
    return loaded.fingerprint, loaded.adapters, results


def assert_one_ranks_bits(work, folder):
    config, expected = Checkpoint(str(folder)).config, work(RankGroup())
    for ranks, data_parallel in [(2, False), (3, False), (4, False), (3, True)]:
        if sharding.divides(Parallelism(ranks, data_parallel), config):
            assert on_ranks(work, ranks, data_parallel) == [expected] * ranks


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_layer_and_format_has_one_ranks_bits(case, tmp_path):
    config, settings, convert = CASES[case]
    write_checkpoint(tmp_path, **config)
    if convert:
        convert(tmp_path)
    assert sharding.divides(Parallelism(4), Checkpoint(str(tmp_path)).config)
    assert_one_ranks_bits(lambda group: answers(load(tmp_path, group=group, **settings)), tmp_path)


def test_a_gguf_file_has_one_ranks_bits(tmp_path):
    folder, path = write_checkpoint(tmp_path, **HEADS, intermediate_size=96), tmp_path / "m.gguf"
    write_gguf(folder, path, "Q4_0")
    assert_one_ranks_bits(lambda group: answers(load(path, group=group)), path)


@pytest.mark.parametrize(
    ("config", "modules"),
    [(BIASED, LLAMA), (MLA, ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"])],
    ids=["dense", "mla"],
)
def test_rows_with_and_without_adapters_have_one_ranks_bits(config, modules, tmp_path):
    folder = write_checkpoint(tmp_path / "model", **config)
    adapters = [
        write_adapter(folder, tmp_path / f"a{n}", n, target_modules=modules) for n in range(2)
    ]

    def work(group):
        return answers(load(folder, adapters=adapters, group=group), (1, 0, NO_ADAPTER))

    assert_one_ranks_bits(work, folder)


def test_heads_have_one_ranks_bits(trained, target, tmp_path):
    drafter, tokens = f"dflash:{dflash.write_head(tmp_path)}", list(range(3, 20))

    def mtp(group):
        return bits(head_logits(load(trained, drafter="mtp", group=group), tokens, [5, 6]))

    def eagle3(group):
        loaded = load(RELEASED / "model", drafter=f"eagle3:{RELEASED / 'eagle3'}", group=group)
        return bits(head_logits(loaded, tokens, [5, 6]))

    def block(group):
        return bits(dflash.block_logits(load(target, drafter=drafter, group=group), tokens))

    assert_one_ranks_bits(mtp, trained)
    assert_one_ranks_bits(eagle3, RELEASED / "model")
    assert_one_ranks_bits(block, target)


@pytest.mark.parametrize("data_parallel", [False, True])
@pytest.mark.parametrize("shared_memory", [False, True], ids=["hosts", "one-host"])
def test_ranks_play_from_the_tape(trained, data_parallel, shared_memory, monkeypatch):
    expected, traced, call = answers(load(trained)), [], Layer.__call__

    def counted(layer, x, *arguments, **settings):
        traced.append(not torch.is_tensor(x))
        return call(layer, x, *arguments, **settings)

    def work(group):
        return answers(load(trained, group=group))

    monkeypatch.setattr(Layer, "__call__", counted)
    assert on_ranks(work, 2, data_parallel, shared_memory) == [expected] * 2
    # Each rank traces for its probe and for its cache. Python runs the long pass, and the one
    # in which rank 0's own rows lie apart.
    layers = len(Checkpoint(str(trained)).config.layers)
    assert (traced.count(True), traced.count(False)) == (4 * layers, (2 + data_parallel) * layers)


def test_ranks_whose_files_differ_are_refused(target, tmp_path):
    other, name = shutil.copytree(target, tmp_path / "other"), "model.layers.1.mlp.up_proj.weight"
    edit_weights(other, lambda tensors: tensors[name][-1].neg_())
    with pytest.raises(DraftmeshError, match=f"differ in {name}"):
        on_ranks(lambda group: load([target, other][group.rank], group=group), 2)


@pytest.mark.parametrize(
    "variant",
    ["gemma3", "gemma4", "gemma4-unified", "gpt-oss", "qwen3.5", "qwen3.5-moe", "qwen3-next"],
)
def test_two_ranks_that_sum_agree_with_one_to_rounding(variant, tmp_path):
    """As they do on GPUs."""
    write_checkpoint(tmp_path, **VARIANTS[variant])
    if variant == "gpt-oss":
        store_as_mxfp4(tmp_path)

    def logits(group):
        return logits_of(load(tmp_path, "reference", group=group).model, range(3, 60), [25])

    expected = logits(RankGroup())
    for data_parallel in (False, True):
        for actual in on_ranks(logits, 2, data_parallel, shared_memory=False, sums=True):
            assert_close(actual, expected, atol=1e-4, rtol=0)
