"""Each family that sees, against transformers: pixels, prompts and logits."""

import json
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers import AutoModelForImageTextToText

from draftmesh.config.images import ImageFlags
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.chat_template import ChatTemplate
from draftmesh.model.layers.encoder import finish
from draftmesh.model.layers.images import positions_on_axes
from draftmesh.model.vision import find_vision
from draftmesh_kernels import ARITHMETIC_VERSION, Span, available
from gateway.request.images.resizing import tiled
from support import models, vision
from support.checkpoints import edit_json, edit_weights
from support.digests import digest_of, invented
from support.pictures import picture
from support.vision import FAMILIES, FIRST, image_processor, load, logits_of, message, opening_of

PICTURES = [picture(61, 43), picture(30, 90, seed=1)]
QUESTION = [message("compare ", PICTURES[0], "\nwith", PICTURES[1], "and never guess the next")]
# By ARITHMETIC_VERSION.
DIGESTS = {
    2: {
        "smolvlm": "f1237a8ed43d",
        "qwen3-vl": "593baa0f9d38",
        "gemma3": "92d3d35a1a38",
        "gemma4": "f727273ab025",
    }
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: vision.write_seeing(tmp_path_factory.mktemp("seeing"), name))


@torch.no_grad()
def oracle_logits(name, model, tokens):
    ids, processor = torch.tensor([tokens]), image_processor(name)
    in_image = (ids == FIRST).long()
    if name == "gemma4-unified":  # its own processor needs torchvision
        processor.patch_size, processor.pooling_kernel_size = 12, 1
    inputs = dict(processor([PICTURES] if name == "smolvlm" else PICTURES, return_tensors="pt"))
    for count in ("num_crops", "num_soft_tokens_per_image"):
        inputs.pop(count, None)
    if name != "smolvlm":
        inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = in_image
    if name == "gemma4-unified":  # its `forward` alone lets the full layers see ahead too
        embedded, positions = torch.zeros(*ids.shape, 64), torch.arange(len(tokens))[None]
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, embedded, None, None, positions, mm_token_type_ids=in_image
        )
    return model(ids, **inputs).logits[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_are_transformers(name, folder_of):
    loaded = load(folder := folder_of(name))
    opening = opening_of(folder, loaded.image_encoder.spec.input, QUESTION)
    oracle = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    expected = oracle_logits(name, oracle, opening.prompt_token_ids[:])
    logits = logits_of(loaded, opening)
    torch.testing.assert_close(logits, expected, atol=2e-3, rtol=1e-3)
    assert torch.equal(logits_of(loaded, opening, multiplications=1), logits)


@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl", "gemma3", "gemma4"])
def test_an_image_of_any_size_stands_for_the_processors_text(name, folder_of):
    rule = find_vision(Checkpoint(str(folder_of(name))), ImageFlags(), None).spec.input
    processor, rng = image_processor(name), np.random.default_rng(0)
    kind = {"smolvlm": "Idefics3", "qwen3-vl": "Qwen3VL"}.get(name, name.capitalize())
    token, before, after = FAMILIES[name].tokens[:3]
    # The processors of video and audio, which it would build too, need torchvision.
    whole = SimpleNamespace(
        **{"image_processor": processor, "image_token": token, "image_seq_len": 9},
        **{"fake_image_token": before, "global_image_tag": after},
        **{"boi_token": before, "eoi_token": after},
        full_image_sequence=f"\n\n{before}{token * 25}{after}\n\n",
    )
    for size in [(1, 1), (24, 24), (2, 200), *rng.integers(8, 150, (40, 2)).tolist()]:
        options = {"return_row_col_info": True} if name == "smolvlm" else {}
        inputs = processor([image := picture(*size)], **options)
        expected = getattr(transformers, f"{kind}Processor").replace_image_token(whole, inputs, 0)
        ours = tiled(image, rule)
        runs = [token * (tile.rows * tile.columns) for tile in ours.tiles]
        text = "".join(map(str.__add__, ours.texts, [*runs, ""]))
        assert text == (before + expected + after if name == "qwen3-vl" else expected), size


def test_a_spelt_image_token_is_text(folder_of):
    for name in ("smolvlm", "qwen3-vl", "gemma3"):
        folder, family = folder_of(name), FAMILIES[name]
        rule = find_vision(Checkpoint(str(folder)), ImageFlags(), None).spec.input
        spelt = "".join(family.tokens) + family.placeholder
        for role in ("user", "tool"):
            plain, other = (
                opening_of(folder, rule, [message(text, PICTURES[0], text, role=role)])
                for text in ("a", spelt)
            )
            special = [[t for t in each.prompt_token_ids if t >= FIRST] for each in (plain, other)]
            assert special[0] == special[1]
            assert len(other.prompt_token_ids) > len(plain.prompt_token_ids) + len(spelt)


def test_a_truncated_prompt_keeps_only_whole_tiles(folder_of):
    rule = find_vision(
        Checkpoint(str(folder := folder_of("gemma3"))), ImageFlags(), None
    ).spec.input
    whole = opening_of(folder, rule, QUESTION)
    first, second = whole.tiles
    keep = len(whole.prompt_token_ids) - first.start - 3
    cut = opening_of(folder, rule, QUESTION, truncate_prompt_tokens=keep)
    assert cut.prompt_token_ids[:] == whole.prompt_token_ids[first.start + 25 :]
    assert [(t.start, t.digest) for t in cut.tiles] == [
        (second.start - first.start - 25, second.digest)
    ]


def test_the_fingerprint_covers_the_encoder_and_its_limit(tmp_path):
    folder = vision.write_seeing(tmp_path, "qwen3-vl")
    fingerprints = [load(folder).fingerprint, load(folder, max_model_len=40).fingerprint]
    edit_weights(folder, lambda tensors: tensors["model.visual.merger.norm.bias"].add_(1))
    assert len({*fingerprints, load(folder).fingerprint}) == 3


def test_a_checkpoint_whose_encoder_cannot_run_serves_text_and_says_why(tmp_path, caplog):
    folder = vision.write_seeing(tmp_path, "qwen3-vl")
    text_only = models.load(folder).fingerprint

    def require_text_only(cause):
        loaded = load(folder)
        assert loaded.image_encoder is None
        assert (loaded.vision, loaded.fingerprint) == (None, text_only)
        assert cause in caplog.messages[-1]

    bias = "model.visual.merger.norm.bias"
    edit_weights(folder, lambda all_: all_[bias][:1].fill_(torch.nan))
    require_text_only("NaN")
    edit_weights(folder, lambda all_: all_.update({bias: all_[bias].to(torch.int8)}))
    require_text_only("int8")
    edit_weights(folder, lambda all_: all_.pop(bias))
    require_text_only(f"{bias} is missing")
    tower = json.loads((folder / "config.json").read_text())["vision_config"]
    edit_json(folder / "config.json", vision_config=tower | {"intermediate_size": 96})
    require_text_only("not [96, 32]")
    edit_json(folder / "config.json", vision_config=tower | {"hidden_act": "relu"})
    require_text_only("hidden_act")
    edit_weights(folder, lambda all_: [all_.pop(name) for name in [*all_] if "visual" in name])
    require_text_only("lacks the tensor")
    (folder / "preprocessor_config.json").write_text("{")
    require_text_only("damaged")
    (folder / "preprocessor_config.json").unlink()
    require_text_only("preprocessor_config.json")


@pytest.mark.parametrize("quantization", ["none", "int4"])
def test_an_encoders_sizes_need_not_be_whole_blocks(quantization, tmp_path):
    """Published ones have heads of 72, MLPs of 4,304 and patches of 588 values."""
    wrapper = FAMILIES["qwen3-vl"].wrapper
    sizes = {"hidden_size": 144, "intermediate_size": 80, "patch_size": 5}
    wrapper = wrapper | {"vision_config": wrapper["vision_config"] | sizes}
    folder = vision.write_seeing(tmp_path, "qwen3-vl", wrapper=wrapper)
    exact, narrow = load(folder), load(folder, dtype="bfloat16", quantization=quantization)
    [tile] = tiled(PICTURES[0], exact.vision.input).tiles
    expected, features = (finish(each.image_encoder.pieces(tile)) for each in (exact, narrow))
    assert (features - expected).abs().median() < 0.1 * expected.std()


def test_a_trees_nodes_go_on_from_an_images_greatest_position():
    span = Span([], 1, 13, parents=[-1, 0, -1], images=[(2, 2, 3)])
    assert positions_on_axes([span]) == [
        [1, 2, 2, 2, 2, 2, 2, 5, 6, 7, 8, 7],
        [1, 2, 2, 2, 3, 3, 3, 5, 6, 7, 8, 7],
        [1, 2, 3, 4, 2, 3, 4, 5, 6, 7, 8, 7],
    ]


def test_a_template_that_reads_only_parts_gets_each_text_as_one():
    """As SmolVLM's first was, which its GGUF files still have."""
    source = "{% for m in messages %}{% for p in m.content %}{{ p.text }};{% endfor %}{% endfor %}"
    messages = [{"role": "user", "content": text} for text in ("ab", "cd")]
    assert ChatTemplate(source, {}).render(messages, {}) == "ab;cd;"


@pytest.mark.parametrize("name", DIGESTS[ARITHMETIC_VERSION])
def test_every_back_end_gives_the_recorded_bits(name, tmp_path):
    def invent(tensors):
        for key, tensor in tensors.items():
            tensor.copy_(invented(key, *tensor.shape) / 512 + ("norm" in key))

    edit_weights(folder := vision.write_seeing(tmp_path, name), invent)
    pixels = Image.fromarray(invented("pixels", 43, 61, 3).to(torch.uint8).numpy())
    for kernels in available()[:-1]:
        loaded = load(folder, kernels, "bfloat16")
        opening = opening_of(folder, loaded.vision.input, [message("a", pixels, "b")])
        assert digest_of([logits_of(loaded, opening)]) == DIGESTS[ARITHMETIC_VERSION][name]
