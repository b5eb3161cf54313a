"""Image encoders in GGUF's `mmproj` files."""

import os
import re
import subprocess
import sys

import pytest
import torch

from draftmesh.config.images import ImageFlags
from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.gguf.locate_mmproj import choose_mmproj
from draftmesh.model.layers.encoder import finish
from draftmesh.model.vision import find_vision
from gateway.request.images.resizing import tiled
from support import models
from support.checkpoints import edit_json, edit_weights, write_checkpoint
from support.gguf_files import write_gguf
from support.pictures import picture
from support.vision import FAMILIES, load, write_mmproj, write_seeing

SWAPPED = {"up": "down", "down": "up"}


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return write_seeing(tmp_path_factory.mktemp("seeing"), "smolvlm")


def require_same_encoder(folder, mmproj):
    original, converted = load(folder), load(folder, mmproj=str(mmproj))
    if folder.name != "gemma4-small":  # a file tells such a model only by its published sizes
        assert original.vision.bidirectional == converted.vision.bidirectional
    [tile, *_] = tiled(picture(61, 43), original.vision.input).tiles
    features = [finish(each.image_encoder.pieces(tile)) for each in (converted, original)]
    torch.testing.assert_close(*features, atol=2e-4, rtol=1e-3)
    return original.vision.input, converted.vision.input


def swapped(name):
    return re.sub("(?<=ffn_)(up|down)", lambda match: SWAPPED[match[0]], name)


@pytest.mark.parametrize("rename", [str, swapped], ids=["new", "old"])
def test_a_file_gives_its_checkpoints_features(smolvlm, tmp_path, rename):
    rules = require_same_encoder(smolvlm, write_mmproj(smolvlm, tmp_path / "a", rename=rename))
    assert rules[0] == rules[1]


def test_a_wrong_file_is_refused_with_the_cause(smolvlm, tmp_path):
    def require_refusal(cause, path):
        with pytest.raises(DraftmeshError, match=cause):
            find_vision(Checkpoint(str(smolvlm)), ImageFlags(mmproj=str(path)), None)

    path = tmp_path / "mmproj.gguf"
    require_refusal("hidden size 96, not 64", write_mmproj(smolvlm, path, projection_dim=96))
    require_refusal("of the type pixtral", write_mmproj(smolvlm, path, "pixtral"))
    require_refusal("patch_size", write_mmproj(smolvlm, path, patch_size=0))
    require_refusal(
        "v.pre_ln", write_mmproj(smolvlm, path, rename=lambda n: n.replace("post_ln", "pre_ln"))
    )
    path.write_bytes(write_mmproj(smolvlm, path).read_bytes()[:-5000])
    require_refusal("cut short", path)
    require_refusal("damaged", smolvlm / "config.json")


def test_a_file_that_cannot_load_fails_the_start_only_if_it_was_named(smolvlm, tmp_path, caplog):
    model = write_gguf(write_checkpoint(tmp_path / "text"), tmp_path / "model.gguf")
    path = str(write_mmproj(smolvlm, tmp_path / "text" / "mmproj-F32.gguf"))
    assert models.load(model, images=ImageFlags(found_mmproj=path)).image_encoder
    path = str(write_mmproj(smolvlm, tmp_path / "mmproj-F32.gguf", block_count=3))
    assert load(model).fingerprint == models.load(model).fingerprint
    assert "will read no images" in caplog.text
    with pytest.raises(DraftmeshError, match="is missing"):
        load(model, mmproj=path)


@pytest.mark.parametrize(
    ("model", "beside", "chosen"),
    [
        ("Smol-256M-Q8_0", "mmproj-Smol-256M-f16 mmproj-Smol-256M-Q8_0", "mmproj-Smol-256M-Q8_0"),
        ("g-3-4b-UD-Q4_K_XL", "g-3-4b-IQ4_XS mmproj-F32 mmproj-BF16", "mmproj-BF16"),
        ("g-3-4b-q4_0", "mmproj-model-f16", "mmproj-model-f16"),
        ("g-3-4b-it-q4_0", "mmproj-model-f16-4B", "mmproj-model-f16-4B"),
        ("Q3-VL.Q4_K_M", "Q3-VL.mmproj-f16 other.Q4_K_M", "Q3-VL.mmproj-f16"),
        ("big-Q4_K_M-00001-of-00002", "big-Q4_K_M-00002-of-00002 mmproj-F16", "mmproj-F16"),
        ("Qwen3VL-2B-Q8_0", "mmproj-Qwen3VL-2B-F16 Qwen3VL-4B-Q8_0", "mmproj-Qwen3VL-2B-F16"),
        ("SmolLM2-135M-Q8_0", "mmproj-SmolVLM-256M-Q8_0", None),
        ("one-Q8_0", "other-Q8_0 mmproj-F16", None),
    ],
)
def test_only_the_models_own_file_is_found_beside_it(model, beside, chosen):
    names = [f"{name}.gguf" for name in (model, *beside.split())]
    assert choose_mmproj(names[0], names) == (chosen and f"{chosen}.gguf")


CONVERT = """
import sys, convert_hf_to_gguf as converter
for folder in sys.argv[1:]:
    sys.argv = ["", folder, "--mmproj", "--outtype=f32", f"--outfile={folder}.gguf"]
    converter.main()
"""


@pytest.mark.slow
def test_the_files_of_llama_cpps_converter(tmp_path):
    """`make test-gguf`."""
    folders = [write_seeing(tmp_path / name, name) for name in FAMILIES]
    edit_json(tmp_path / "gemma3" / "preprocessor_config.json", image_seq_length=25)

    def as_published(tensors):
        for name in [name for name in tensors if name.startswith("vision_tower.")]:
            tensors[name.replace(".", ".vision_model.", 1)] = tensors.pop(name)

    edit_weights(tmp_path / "gemma3", as_published)
    command = [sys.executable, "-c", CONVERT, *folders]
    done = subprocess.run(command, cwd=os.environ["LLAMA_CPP"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1000:]
    for folder in folders:
        require_same_encoder(folder, f"{folder}.gguf")
