"""Heads that llama.cpp's own converter writes. LLAMA_CPP names a checkout of it."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from support.assistants import CLUSTERS, assistant_logits, write_assistant
from support.checkpoints import (
    VOCAB_SIZE,
    edit_json,
    edit_weights,
    write_checkpoint,
    write_tokenizer,
)
from support.deepseek import write_trained
from support.dflash import DFLASH2, DSPARK, block_logits, write_head
from support.eagle3 import write_eagle3
from support.families import GEMMA4, VARIANTS
from support.hybrids import write_hybrid
from support.models import head_logits, load

pytestmark = pytest.mark.slow

TOKENS = torch.randint(VOCAB_SIZE, (50,), generator=torch.Generator().manual_seed(0)).tolist()
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
SCALED = {"output_multiplier": 2, "final_logit_softcapping": 3, "input_embedding_scale": 4}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
# Each head's method and target.
CASES = {
    "eagle3": ("eagle3", "llama"),
    "eagle3-borrowing": ("eagle3", "llama"),
    "dflash": ("dflash", "llama"),
    "dflash2": ("dflash", "llama"),
    "dspark": ("dspark", "llama"),
    "dspark-gemma4": ("dspark", "gemma4"),
    "assistant": ("assistant", "gemma4"),
    "glm4.5": ("mtp", "glm4.5"),
    "qwen3.5": ("mtp", "qwen3.5"),
}
# It knows published tokenizers only, so it is told to write the least that a head needs.
CONVERT = f"""
import sys, convert_hf_to_gguf as converter, conversion

def set_vocab(self):
    self.gguf_writer.add_token_list([str(n) for n in range({VOCAB_SIZE})])
    if mask := self.hparams.get("dflash_config", self.hparams).get("mask_token_id"):
        self.gguf_writer.add_mask_token_id(mask)

conversion.load_all_models()
for model in conversion.ModelBase._model_classes[conversion.ModelType.TEXT].values():
    model.set_vocab = set_vocab
for line in sys.argv[1:]:
    sys.argv = ["", *line.split(" ")]
    converter.main()
"""


def write_gemma4_dspark(folder):
    """As DeepSpec's: Gemma 4's layers without a window, whose values are their keys."""
    layers = {key: GEMMA4[key] for key in ("attention_k_eq_v", "num_global_key_value_heads")}
    layers |= {"global_head_dim": 32, "layer_types": ["full_attention"] * 2}
    write_head(folder, own=DSPARK["own"], head_dim=32, num_key_value_heads=1, **layers)
    rope = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    edit_json(
        folder / "config.json",
        architectures=["Gemma4DSparkModel"],
        model_type="as_published",  # or transformers would rewrite its keys for the converter
        head_dim=16,
        num_key_value_heads=2,
        rope_parameters={"full_attention": rope, "sliding_attention": {"rope_type": "default"}},
    )

    def change(tensors):
        tensors["lm_head.weight"] = torch.zeros(VOCAB_SIZE, 64)
        for layer in ("layers.0", "layers.1"):
            del tensors[f"{layer}.self_attn.v_proj.weight"]
            tensors[f"{layer}.layer_scalar"] = torch.tensor([0.8])
            for name in ("pre", "post"):
                tensors[f"{layer}.{name}_feedforward_layernorm.weight"] = 0.5 + torch.rand(64)

    edit_weights(folder, change)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("heads")
    write_checkpoint(root / "llama", num_hidden_layers=8)
    write_checkpoint(root / "gemma4", **GEMMA4)
    write_hybrid(root / "qwen3.5")
    (root / "glm4.5").mkdir()
    write_trained(root / "glm4.5", VARIANTS["glm4.5"], steps=0)
    rope = LLAMA3 | {"original_max_position_embeddings": 32}
    write_eagle3(root / "eagle3", norm_before_residual=True, rope_scaling=rope)
    write_eagle3(root / "eagle3-borrowing", tokens=0, norm_before_fc=True)
    write_head(root / "dflash", use_sliding_window=True, **WINDOWS)
    write_head(root / "dflash2", **DFLASH2 | {"own": DFLASH2["own"] | SCALED}, is_causal=False)
    write_head(root / "dspark", **DSPARK)
    write_gemma4_dspark(root / "dspark-gemma4")
    write_tokenizer(write_assistant(root / "assistant", GEMMA4, **CLUSTERS))
    lines = [
        f"{root / name} --outtype={kind} --outfile={root / name}-{kind}.gguf "
        + ("--mtp" if method == "mtp" else f"--target-model-dir={root / target}")
        for name, (method, target) in CASES.items()
        for kind in ("f32", "q8_0")
    ]
    command = [sys.executable, "-c", CONVERT, *lines]
    done = subprocess.run(command, cwd=os.environ["LLAMA_CPP"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    # The converter drops the clusters.
    edit_json(root / "assistant" / "config.json", use_ordered_embeddings=False)
    tensors = load_file(path := root / "assistant" / "model.safetensors")
    save_file({name: t.clone() for name, t in tensors.items() if "masked" not in name}, path)
    return root


def logits_of(root, name, suffix=""):
    method, target = CASES[name]
    own = method == "mtp" and not suffix
    loaded = load(root / target, drafter=method if own else f"{method}:{root / name}{suffix}")
    if method == "assistant":
        return assistant_logits(loaded, TOKENS, [5])
    if loaded.head.config.dflash:
        return block_logits(loaded, TOKENS, guesses=range(9))
    return head_logits(loaded, TOKENS, [5])


@pytest.mark.parametrize("name", CASES)
def test_a_converted_head_gives_its_folders_logits(converted, name):
    expected = logits_of(converted, name)
    assert_close(logits_of(converted, name, "-f32.gguf"), expected, atol=2e-4, rtol=0)
    errors = (logits_of(converted, name, "-q8_0.gguf") - expected).abs()
    assert 0 < errors[errors.isfinite()].median() < 0.1 * expected[expected.isfinite()].std()
