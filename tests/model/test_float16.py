"""float16 weights keep their values, unless `--dtype` or `--quantization` says otherwise."""

import pytest
import torch
from safetensors.torch import load_file

import draftmesh_kernels
from draftmesh.config.options import ComputeFlags
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.loading import LoadedModel, settings_for
from draftmesh_kernels import Quantized
from draftmesh_kernels.cpu_matrices import Packer
from support import dflash
from support.checkpoints import V3, VOCAB_SIZE, edit_weights, write_checkpoint
from support.families import GPT_OSS, VARIANTS
from support.gguf_files import write_gguf
from support.models import BEST, load, logits_of
from support.quantized import store_quantized

TOKENS = list(range(3, 40))
FAMILIES = {"llama": {}, "mla": V3, "gpt-oss": GPT_OSS} | {
    name: VARIANTS[name] for name in ("granite-moe", "qwen3-next")
}


@pytest.fixture(autouse=True)
def self_checked():
    """A back end's first load packs the matrices of its self-check too."""
    draftmesh_kernels.load(BEST, threads=2)


def halves(folder, **settings):
    return write_checkpoint(folder, **settings, dtype=torch.float16)


def assert_unrounded(model, cache_dtype="bfloat16"):
    """The portable kernels widen each weight, so float32 copies give the same bits."""
    kept, widened = (
        logits_of(load(model, "portable", dtype, cache_dtype).model, TOKENS)
        for dtype in ("bfloat16", "float32")
    )
    assert torch.equal(kept, widened)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_weight_is_rounded_or_widened(family, tmp_path, monkeypatch):
    assert_unrounded(halves(tmp_path, **FAMILIES[family]))
    packed, pack = [], Packer.pack
    monkeypatch.setattr(Packer, "pack", lambda own, w: pack(own, packed.append(w) or w))
    load(tmp_path, dtype="bfloat16")
    matrices = [each for each in packed if len(each) > 8]  # routers are always float32
    assert all(isinstance(w, Quantized) and w.nbytes == 2 * len(w) * w.inputs for w in matrices)


@pytest.mark.parametrize("family", ["llama", "mla"])
def test_a_gguf_file(family, tmp_path):
    assert_unrounded(write_gguf(halves(tmp_path, **FAMILIES[family]), tmp_path / "m.gguf", "F16"))


def test_the_float_layers_of_a_quantised_checkpoint(tmp_path):
    store_quantized(halves(tmp_path), "awq")
    assert_unrounded(tmp_path)


def test_a_file_of_both_types(tmp_path, monkeypatch):
    """A bfloat16 matrix rounds its inputs, so this compares the weights and not the logits."""

    def mix(tensors):
        tensors |= {name: t.bfloat16() for name, t in tensors.items() if "k_proj" in name}

    def held(dtype):
        def copying(own, weight):  # the loader uses its buffers again
            copies.append(weight.float().flatten().clone())
            return pack(own, weight)

        copies = []
        monkeypatch.setattr(Packer, "pack", copying)
        load(tmp_path, dtype=dtype)
        return torch.cat(copies)

    edit_weights(halves(tmp_path), mix)
    pack = Packer.pack
    assert torch.equal(held("bfloat16"), held("float32"))


def test_an_fp8_caches_scales_round_no_weight(tmp_path):
    assert_unrounded(halves(tmp_path), "fp8")


def test_a_head(tmp_path, tmp_path_factory):
    target = halves(tmp_path_factory.mktemp("target"))
    edit_weights(dflash.write_head(tmp_path), lambda ts: ts.update({n: ts[n].half() for n in ts}))
    drafter = f"dflash:{tmp_path}"
    kept, widened = (
        dflash.block_logits(load(target, "portable", dtype, "float32", drafter), TOKENS)
        for dtype in ("bfloat16", "float32")
    )
    assert torch.equal(kept, widened)


def test_only_a_model_whose_values_are_now_kept_has_another_fingerprint(target, tmp_path):
    def served(folder, dtype):
        checkpoint = Checkpoint(str(folder))
        return LoadedModel(
            checkpoint, settings_for(ComputeFlags(model="", dtype=dtype), checkpoint)
        )

    kept, rounded = (served(halves(tmp_path), dtype) for dtype in ("auto", "bfloat16"))
    table = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]
    assert torch.equal(kept.model.embeddings.embed(range(VOCAB_SIZE)), table.float())
    assert torch.equal(rounded.model.embeddings.embed(range(VOCAB_SIZE)), table.bfloat16().float())
    assert kept.fingerprint != rounded.fingerprint
    assert served(target, "auto").fingerprint == served(target, "bfloat16").fingerprint
