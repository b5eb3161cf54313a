"""Heads that are quantised, borrow from their target, or lie in GGUF files beside it."""

import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from draftmesh.config.drafters import Drafters
from draftmesh.errors import DraftmeshError
from draftmesh.kv.table import ImagePlace
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.heads import find_head
from draftmesh_kernels import Span
from support.assistants import write_assistant
from support.checkpoints import VOCAB_SIZE, edit_json, edit_weights
from support.dflash import DFLASH2, DSPARK, LAYERS, MASK, block_logits, write_head
from support.eagle3 import write_eagle3
from support.families import GEMMA4
from support.gguf_files import write_gguf, write_gguf_dspark
from support.models import cache_for, features_of, head_logits, load
from support.quantized import as_fp8, store_narrow, store_quantized

TOKENS = torch.randint(3, VOCAB_SIZE, (30,), generator=torch.Generator().manual_seed(0)).tolist()
NVIDIAS = {
    "eagle_config": {
        "eagle_aux_hidden_state_layer_ids": [-1, 0, 1],
        "use_aux_hidden_state": True,
        "use_input_layernorm_in_first_layer": True,
        "use_last_layernorm": True,
        "use_mtp_layernorm": False,
    }
}


def eagle3_logits(target, head):
    return head_logits(load(target, drafter=f"eagle3:{head}"), TOKENS, [5])


def dspark_logits(target, head):
    return block_logits(load(target, drafter=f"dspark:{head}"), TOKENS, guesses=range(9))


def test_an_eagle3_head_without_an_output_layer_has_the_targets(target, tmp_path):
    borrowed = eagle3_logits(target, write_eagle3(tmp_path, tokens=0, **NVIDIAS))
    output = load_file(target / "model.safetensors")["lm_head.weight"]
    edit_weights(tmp_path, lambda tensors: tensors.update({"lm_head.weight": output}))
    assert torch.equal(borrowed, eagle3_logits(target, tmp_path))


def test_one_with_a_smaller_vocabulary_must_have_its_own(target, tmp_path):
    edit_weights(write_eagle3(tmp_path), lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(DraftmeshError, match=r"lm_head\.weight is missing"):
        eagle3_logits(target, tmp_path)


def test_m_rope_is_plain_rope_on_text(target, tmp_path):
    plain = eagle3_logits(target, write_eagle3(tmp_path))
    edit_json(tmp_path / "config.json", rope_scaling={"type": "mrope", "mrope_section": [2, 3, 3]})
    assert torch.equal(eagle3_logits(target, tmp_path), plain)


def test_m_rope_counts_an_images_tokens_by_its_sides(target, tmp_path):
    write_eagle3(tmp_path, rope_scaling={"type": "mrope", "mrope_section": [2, 3, 3]})
    loaded = load(target, drafter=f"eagle3:{tmp_path}")
    head, image = loaded.head, ImagePlace(start=8, rows=3, columns=4)
    states = head.states(features_of(loaded.model, TOKENS[:-1]))

    def run(*ends, images=(image,)):
        cache, rows = cache_for(head, 32), []
        for start, end in pairwise([1, *ends, len(TOKENS)]):
            span = Span([0, 1], start, end, images=images)
            rows.append(head.forward(TOKENS[start:end], states[start - 1 : end - 1], [span], cache))
        return torch.cat(rows)

    assert (run() != run(images=())).any(1).tolist() == [slot > 8 for slot in range(1, 30)]
    assert torch.equal(run(10, 20, 21), run())


def test_a_head_in_place_of_the_model_is_told_from_one(tmp_path):
    heads = {
        "eagle3": write_eagle3(tmp_path / "a"),
        "dspark": write_head(tmp_path / "b", **DSPARK),
        "assistant": write_assistant(tmp_path / "c", GEMMA4),
    }
    for method, folder in heads.items():
        with pytest.raises(DraftmeshError, match=f"is a draft head; .* --drafter {method}:"):
            Checkpoint(str(folder))


@pytest.mark.parametrize("kind", [{}, DFLASH2, DSPARK])
def test_the_memory_plan_counts_a_heads_matrices(target, tmp_path, kind):
    model, folder = Checkpoint(str(target)), write_head(tmp_path, **kind)
    tensors = load_file(folder / "model.safetensors").items()
    stored = sum(t.numel() for name, t in tensors if t.dim() == 2 and "confidence" not in name)
    assert find_head(Drafters([f"dflash:{folder}"]), model).config.weights(model.config) == stored


def test_p_eagle_is_refused_by_name(target, tmp_path):
    with pytest.raises(DraftmeshError, match=r"variant of EAGLE-3 \(P-EAGLE\)"):
        eagle3_logits(target, write_eagle3(tmp_path, architectures=["PEagleDraftModel"]))


@pytest.mark.parametrize("method", ["awq", "w4a16"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_quantised_head_gives_the_logits_of_its_values(target, tmp_path, method, nested):
    floats = write_head(tmp_path / "floats", intermediate_size=96, **DSPARK)
    if nested:  # as speculators has it, whose layers' config lacks the quantiser's entry
        own = json.loads((floats / "config.json").read_text())["dflash_config"]
        layers = {"transformer_layer_config": LAYERS | {"intermediate_size": 96}}
        config = own | layers | {"aux_hidden_state_layer_ids": [1, 2], "block_size": 4}
        (floats / "config.json").write_text(json.dumps(config))
    rounded = shutil.copytree(floats, tmp_path / "rounded")
    edit_weights(rounded, lambda tensors: tensors.pop("confidence_head.proj.weight"))
    values = store_quantized(rounded, method)
    edit_weights(floats, lambda tensors: tensors.update(values))
    expected = dspark_logits(target, floats)
    assert (dspark_logits(target, rounded) - expected).abs().median() < 0.03 * expected.std()


def test_nvidias_fp8_head_has_its_settings_in_a_file_of_their_own(target, tmp_path):
    expected = eagle3_logits(target, write_eagle3(tmp_path, tokens=0, **NVIDIAS))
    store_narrow(tmp_path, as_fp8, None)
    settings = {"quantization": {"quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    assert 0 < (eagle3_logits(target, tmp_path) - expected).abs().median() < 0.1 * expected.std()


@pytest.mark.parametrize(("kind", "tolerance"), [("F32", 1e-5), ("Q8_0", 0.03)])
def test_a_gguf_head_gives_its_folders_logits(target, tmp_path, kind, tolerance):
    folder = write_head(tmp_path / "head", **DSPARK)
    file = write_gguf_dspark(folder, tmp_path / "head.gguf", kind)
    expected = dspark_logits(target, folder)
    assert (dspark_logits(target, file) - expected).abs().median() < tolerance * expected.std()


def test_a_head_may_have_its_own_vector_for_the_mask_token(target, tmp_path):
    folder = write_head(tmp_path / "head", **DSPARK)
    table = load_file(target / "model.safetensors")["model.embed_tokens.weight"]
    plain = dspark_logits(target, folder)
    table = table.index_copy(0, torch.tensor([MASK]), table[:1])
    changed = shutil.copytree(target, tmp_path / "changed")
    edit_weights(changed, lambda tensors: tensors.update({"model.embed_tokens.weight": table}))
    expected = dspark_logits(changed, folder)
    assert (plain - expected).abs().median() > 0.1 * expected.std()

    torch.save({"mask_token_id": MASK, "embedding": table[MASK]}, folder / "mask_embedding.pt")
    assert torch.equal(dspark_logits(target, folder), expected)
    edit_weights(folder, lambda tensors: tensors.update({"embed_tokens.weight": table.float()}))
    file = write_gguf_dspark(folder, tmp_path / "head.gguf", "Q8_0")
    assert (dspark_logits(target, file) - expected).abs().median() < 0.03 * expected.std()

    torch.save({"mask_token_id": MASK}, folder / "mask_embedding.pt")
    with pytest.raises(DraftmeshError, match=r"mask_embedding\.pt is damaged"):
        dspark_logits(target, folder)


def test_a_gguf_heads_own_vocabulary_has_ids_for_differences(target, tmp_path):
    folder, tokens = write_head(tmp_path / "head", **DSPARK), np.arange(7, 307, 3)
    expected = dspark_logits(target, folder)[:, tokens]
    output = load_file(target / "model.safetensors")["lm_head.weight"]

    def narrow(tensors):
        tensors["markov_head.markov_w2.weight"] = tensors["markov_head.markov_w2.weight"][tokens]
        tensors["lm_head.weight"] = output[tokens].float()

    edit_weights(folder, narrow)
    file = write_gguf_dspark(
        folder, tmp_path / "a.gguf", edit=lambda w: w.add_tensor("d2t", tokens)
    )
    logits = dspark_logits(target, file)
    assert_close(logits[:, tokens], expected, atol=1e-4, rtol=0)
    assert logits.isfinite().sum() == expected.numel()


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda w: w.add_float32("dflash.attention.value_scale", 0.6), "attention.value_scale"),
        (lambda w: w.add_tensor("blk.0.attn_sinks.weight", np.ones(4, "f4")), "attn_sinks"),
        (lambda w: w.add_tensor("joint_proj.weight", np.ones((4, 4), "f4")), "joint_proj"),
    ],
)
def test_a_gguf_head_with_a_part_that_would_go_unused_is_refused(target, tmp_path, edit, cause):
    file = write_gguf_dspark(write_head(tmp_path, **DSPARK), tmp_path / "head.gguf", edit=edit)
    with pytest.raises(DraftmeshError, match=cause):
        dspark_logits(target, file)


def test_a_type_names_the_head_beside_a_model(target, tmp_path):
    folder, repository = write_head(tmp_path / "head", **DSPARK), tmp_path / "repository"
    (repository / "heads").mkdir(parents=True)
    model = write_gguf(target, repository / "tiny-Q8_0.gguf", "Q8_0")
    head = write_gguf_dspark(folder, repository / "heads" / "dspark-tiny-Q8_0.gguf", "Q8_0")
    write_gguf_dspark(folder, repository / "dspark-tiny-F32.gguf")

    def found(drafter):
        return find_head(Drafters([drafter]), Checkpoint(str(model))).files.location

    assert found(f"dspark:{repository}:q8_0") == found(f"dspark:{repository}:{head.name}") == head
    with pytest.raises(DraftmeshError, match=r"give dspark-tiny-F32.gguf or dspark-.*Q8_0"):
        found(f"dspark:{repository}:Q4_K_M")
    with pytest.raises(DraftmeshError, match=r"tiny-Q8_0.gguf is no draft head"):
        found(f"eagle3:{repository}:Q8_0")
    with pytest.raises(DraftmeshError, match="give --drafter dspark:"):
        found(f"eagle3:{head}")
    with pytest.raises(DraftmeshError, match="is a draft head; serve its model"):
        Checkpoint(str(head))
    plain = head.rename(tmp_path / "Tiny-DSpark-Q8_0.gguf")  # as in a repository of its own
    model = model.rename(tmp_path / "model.gguf")
    shutil.rmtree(repository)
    assert found(f"dspark:{tmp_path}:Q8_0") == plain


def test_an_mtp_layer_in_a_file_of_its_own(trained, tmp_path):
    def keeping(wanted):
        def edit(writer):
            [tensors] = writer.tensors
            for name in [name for name in tensors if name.startswith("blk.")]:
                if name.startswith("blk.2.") != wanted:
                    del tensors[name]

        return edit

    model = write_gguf(trained, tmp_path / "model.gguf", edit=keeping(False))
    head = write_gguf(trained, tmp_path / "mtp-model.gguf", edit=keeping(True))
    assert find_head(Drafters(), Checkpoint(str(model))) is None
    expected = head_logits(load(trained, drafter="mtp"), TOKENS, [5])
    logits = head_logits(load(model, drafter=f"mtp:{head}"), TOKENS, [5])
    assert_close(logits, expected, atol=2e-4, rtol=0)
