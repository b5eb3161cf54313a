"""Files that llama.cpp's own converter writes. LLAMA_CPP names a checkout of it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, normalizers
from torch.testing import assert_close

from draftmesh.model.checkpoint.gguf import GgufFiles
from support.checkpoints import (
    CORPUS,
    VOCAB_SIZE,
    edit_json,
    edit_weights,
    store_as_mxfp4,
    write_checkpoint,
)
from support.families import GPT_OSS, MOE, QWEN3_NEXT, VARIANTS, YARN
from support.hybrids import write_hybrid
from support.models import head_logits, load, logits_of
from support.mtp import WITH_MTP, last_layers_as_mtp

pytestmark = pytest.mark.slow

TOKENS = torch.randint(VOCAB_SIZE, (90,), generator=torch.Generator().manual_seed(0)).tolist()
# The converter drops these settings, so llama.cpp too runs another model.
LOST = ("mistral-sliding", "qwen2-sliding", "smollm3-sliding")
LOST += ("deepseek-v3-plain", "qwen3-moe-every-other")
CASES = {name: settings for name, settings in VARIANTS.items() if name not in LOST} | {
    "mixtral": {"family": "Mixtral"},
    "qwen3-yarn": {"family": "Qwen3", "rope_parameters": YARN | {"beta_fast": 8}},
    "qwen3-moe": MOE | {"norm_topk_prob": True},
    "gemma3": {"family": "Gemma3Text", "num_hidden_layers": 7, "sliding_window": 20}
    | {"head_dim": 24, "query_pre_attn_scalar": 24, "final_logit_softcapping": 3.0},
    "gemma3-multimodal": VARIANTS["gemma3-multimodal"]
    | {"num_hidden_layers": 7, "layer_types": None, "query_pre_attn_scalar": 24},
    "gemma4-unified": VARIANTS["gemma4-unified"] | {"wrapper": {"family": "Gemma4Unified"}},
    "gpt-oss": GPT_OSS,
    "gpt-oss-mxfp4": GPT_OSS,
    "qwen3-next": QWEN3_NEXT | {"mlp_only_layers": []},
    "granite4-dense": VARIANTS["granite4-dense"] | {"position_embedding_type": "nope"},
}
CASES |= WITH_MTP
# The converter knows these families' configs as they are published. None drops a key.
_GRANITE4 = {"layer_types": ["mamba", "attention"]}
PUBLISHED = {
    "granite4": _GRANITE4,
    "granite4-dense": _GRANITE4 | {"num_experts_per_tok": 0},
    "nemotron-h": {"hybrid_override_pattern": "M*-", "layers_block_type": None},
    "kimi-k2.5": {"architectures": ["KimiK25ForConditionalGeneration"]},
    "glm4.7-flash": {"first_k_dense_replace": 1},
}
HYBRIDS = [name for name, settings in CASES.items() if "linear_key_head_dim" in settings]
BYTE_LEVEL = (
    "deepseek-coder", "deepseek-llm", "gpt-2", "llama-bpe", "mpt", "qwen2", "qwen35", "refact",
    "starcoder",
)  # fmt: skip
SEPARATOR = "\n__ggml_vocab_test__\n"  # between a vocabulary's test texts
# It knows published tokenizers only, so it is told to write none.
CONVERT = """
import sys, convert_hf_to_gguf as converter, conversion
conversion.load_all_models()
for model in conversion.ModelBase._model_classes[conversion.ModelType.TEXT].values():
    model.set_vocab = lambda self: None
for folder in sys.argv[1:]:
    for kind, suffix in [("f32", ""), *[("q8_0", "-q8_0")] * folder.endswith("qwen3.5")]:
        sys.argv = ["", folder, f"--outtype={kind}", f"--outfile={folder}{suffix}.gguf"]
        converter.main()
"""


@pytest.fixture(scope="module")
def checkout():
    return Path(os.environ["LLAMA_CPP"])


def as_published(folder):
    changes, path = PUBLISHED.get(folder.name, {}), folder / "config.json"
    dropped = [key for key, value in changes.items() if value is None]
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: config[key] for key in config if key not in dropped}))

    def change(tensors):
        """transformers calls Kimi's layers blocks, and leaves Qwen3-VL's experts untransposed."""
        for name in list(tensors):
            tensor = tensors.pop(name)
            stacked = tensor.dim() == 3 and ".experts." in name
            name = name.replace("model.blocks", "model.layers")
            tensors[name] = tensor.mT.contiguous() if stacked else tensor

    if folder.name in ("kimi-k2.5", "qwen3-vl-moe"):
        edit_weights(folder, change)


@pytest.fixture(scope="module")
def converted(checkout, tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    folders = [
        (write_hybrid if name in HYBRIDS else write_checkpoint)(root / name, **settings)
        for name, settings in CASES.items()
    ]
    store_as_mxfp4(root / "gpt-oss-mxfp4")
    for folder in folders:
        if folder.name in WITH_MTP:
            last_layers_as_mtp(folder)
        as_published(folder)
    done = subprocess.run(
        [sys.executable, "-c", CONVERT, *folders], cwd=checkout, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return root


@pytest.mark.parametrize("name", CASES)
def test_a_converted_file_gives_its_checkpoints_logits(converted, name):
    file, folder = (load(converted / each).model for each in (f"{name}.gguf", name))
    assert_close(logits_of(file, TOKENS), logits_of(folder, TOKENS), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", [*HYBRIDS, *WITH_MTP])
def test_a_converted_file_has_its_checkpoints_mtp_layer(converted, name):
    file, folder = (load(converted / each, drafter="mtp") for each in (f"{name}.gguf", name))
    assert_close(head_logits(file, TOKENS), head_logits(folder, TOKENS), atol=2e-4, rtol=0)


def test_reordered_value_heads_stay_quantised(converted):
    """Q8_0 moves these logits by about 2% of their spread, and a misplaced head by all of it."""
    file, folder = (load(converted / each).model for each in ("qwen3.5-q8_0.gguf", "qwen3.5"))
    expected = logits_of(folder, TOKENS)
    assert 0 < (logits_of(file, TOKENS) - expected).abs().median() < 0.1 * expected.std()


@pytest.mark.parametrize("name", [*BYTE_LEVEL, "gemma-4", "llama-spm", "phi-3"])
def test_a_vocabulary_gives_the_ids_that_its_original_gave(checkout, name):
    path = f"{checkout}/models/ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer.from_str(GgufFiles(path, None).text("tokenizer.json"))
    if name == "qwen35":  # these ids were made without the original's NFC step
        tokenizer.normalizer = normalizers.Sequence([])
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{path}.out").read_text().splitlines()
    for text, line in zip(texts, lines, strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert ids == [int(each) for each in line.split()], text
        assert tokenizer.decode(ids, skip_special_tokens=False) == text


def test_gemma_3s_tokenizer_gives_the_ids_of_its_sentencepiece_model(checkout, tmp_path):
    """A small one with its settings: no leading space, and whitespace and tags as whole tokens."""
    import sentencepiece

    folder, file = write_checkpoint(tmp_path, **CASES["gemma3"]), tmp_path / "vocabulary.gguf"
    (folder / "tokenizer.json").unlink()
    whole = ["\n", "\n\n", "\u2581" * 2, "\u2581" * 3, "<b>"]
    added = {n: {"content": token, "special": False} for n, token in enumerate(whole, 3)}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([CORPUS]),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=VOCAB_SIZE,
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=whole,
    )
    command = ["convert_hf_to_gguf.py", folder, "--vocab-only", f"--outfile={file}"]
    subprocess.run([sys.executable, *command], cwd=checkout, check=True)
    ours = Tokenizer.from_str(GgufFiles(str(file), None).text("tokenizer.json"))
    theirs = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    for text in (CORPUS, " the  next\n\n\n    tokens <b>come</b> 12 \u00e9\u65e5 ", "\n one"):
        assert ours.encode(text).ids == theirs.encode(text)
        assert ours.decode(theirs.encode(text)) == text
