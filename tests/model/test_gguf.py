import shutil
import struct
from math import prod

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from torch.testing import assert_close

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.chat_template import load_templates
from draftmesh.model.checkpoint.gguf import GgufFiles
from draftmesh.model.checkpoint.gguf.header import TYPES
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.weights.gguf_codebooks import CODEBOOK_BLOCKS
from draftmesh.model.weights.opening import open_weights
from support.checkpoints import CHAT_TEMPLATE, CORPUS, END, V3, VOCAB_SIZE, write_checkpoint
from support.families import GPT_OSS, MOE, VARIANTS
from support.gguf_files import random_blocks, write_gguf
from support.models import load, logits_of

TOKENS = torch.randint(VOCAB_SIZE, (50,), generator=torch.Generator().manual_seed(0)).tolist()
# One of each architecture. `make test-gguf` has llama.cpp's own converter write more variants.
FAMILIES = {
    name: VARIANTS[name]
    for name in [
        "llama-tied",
        "llama-biases",
        "mistral-sliding",
        "qwen2",
        "qwen3",
        "deepseek-v2",
        "granite",
        "granite-moe",
        "phi3",
        "olmo2",
        "mixtral",
        "glm4.5",
        "gemma4",
    ]
} | {
    "qwen3-moe": MOE | {"norm_topk_prob": True},
    "deepseek-v3": V3,
    "gpt-oss": GPT_OSS,
    "smollm3": {"family": "SmolLM3", "pad_token_id": 0, "num_hidden_layers": 4},
    "gemma3": VARIANTS["gemma3"] | {"query_pre_attn_scalar": 24},
}


@pytest.fixture
def file(target, tmp_path):
    return write_gguf(target, tmp_path / "model-Q8_0.gguf", "Q8_0")


def refused(model, cause):
    with pytest.raises(DraftmeshError, match=cause) as caught:
        Vocabulary(Checkpoint(str(model)))
        load(model)
    assert "; " in str(caught.value), "no remedy"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_of_each_family_gives_its_checkpoints_logits(family, tmp_path):
    folder = write_checkpoint(tmp_path / "model", **FAMILIES[family])
    expected = logits_of(load(folder).model, TOKENS)
    actual = logits_of(load(write_gguf(folder, tmp_path / "f32.gguf")).model, TOKENS)
    assert_close(actual, expected, atol=1e-4, rtol=0)
    model = load(write_gguf(folder, tmp_path / "q8.gguf", "Q8_0")).model
    rounded = logits_of(model, TOKENS)
    assert 0 < (rounded - expected).norm(dim=1).median() < 0.15 * expected.norm(dim=1).median()
    assert torch.equal(rounded, logits_of(model, TOKENS, [1, 8, 9, 46]))


def test_bf16_gives_the_bits_of_its_checkpoint(target, tmp_path):
    file = write_gguf(target, tmp_path / "m.gguf", "BF16")
    assert torch.equal(
        *(logits_of(load(m, dtype="bfloat16").model, TOKENS) for m in (target, file))
    )


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q4_1", "Q5_0", "Q3_K", "Q4_K", "MXFP4"])
def test_a_tensor_reaches_the_kernels_narrow_and_with_the_packages_values(kind, tmp_path):
    floats = np.random.default_rng(0).normal(size=(VOCAB_SIZE, 256)).astype("f4")
    data = gguf.quantize(floats, Type[kind]) if "F" in kind[:2] else random_blocks(kind, 320, 256)

    def replace(writer):
        del writer.tensors[0]["token_embd.weight"]
        writer.add_tensor("token_embd.weight", data, raw_dtype=Type[kind])

    folder = write_checkpoint(tmp_path / "model", hidden_size=256, num_hidden_layers=1)
    file = write_gguf(folder, tmp_path / "m.gguf", "Q4_0", edit=replace)
    expected = torch.from_numpy(gguf.dequantize(data, Type[kind]))
    embeddings = load(file, dtype="bfloat16").model.embeddings
    assert torch.equal(embeddings.embed(range(VOCAB_SIZE)), expected)
    checkpoint = Checkpoint(str(file))
    weight = open_weights(checkpoint.files, checkpoint.config).matrix(
        "model.embed_tokens", (320, 256)
    )
    held = [weight] if kind == "BF16" else weight.tensors.values()
    assert sum(tensor.nbytes for tensor in held) < 1.07 * data.nbytes
    assert checkpoint.config.weight_bytes("auto") == pytest.approx(file.stat().st_size, rel=0.05)


def with_tensors(writer, kind, names):
    """Gives them random blocks of that type. Returns their values."""
    values = {}
    for name in names:
        *rows, inputs = writer.tensors[0].pop(name).shape
        data = random_blocks(kind, prod(rows), inputs, len(values)).reshape(*rows, -1)
        writer.add_tensor(name, data, raw_dtype=Type[kind])
        values[name] = torch.from_numpy(gguf.dequantize(data, Type[kind]))
    return values


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 64, "num_hidden_layers": 1}
    return write_checkpoint(
        tmp_path_factory.mktemp("wide"), **FAMILIES["qwen3-moe"] | sizes | {"mlp_only_layers": []}
    )


def test_every_type_that_the_package_can_dequantise_is_read():
    assert {kind.name for kind in gguf.quants._type_traits} | {"F32", "F16"} == set(TYPES)


@pytest.mark.parametrize("kind", [*CODEBOOK_BLOCKS, "NVFP4"])
def test_the_narrowest_types_stay_narrow_and_keep_their_values(kind, wide, tmp_path, caplog):
    name, values = "token_embd.weight", {}
    file = write_gguf(
        wide, tmp_path / "m.gguf", edit=lambda w: values.update(with_tensors(w, kind, [name]))
    )
    assert torch.equal(load(file).model.embeddings.embed(range(VOCAB_SIZE)), values[name])
    assert ("widened" in caplog.text) == (kind == "TQ1_0")
    checkpoint = Checkpoint(str(file))
    stored, weights = (
        checkpoint.files.header.tensors[name],
        open_weights(checkpoint.files, checkpoint.config),
    )
    held = weights.matrix("model.embed_tokens", (VOCAB_SIZE, 256)).nbytes
    assert held == stored.held_bytes < 1.25 * stored.rows * stored.row_bytes


def test_nvfp4s_scales_lie_beside_their_tensors(wide, tmp_path):
    query, experts, values = "blk.0.attn_q", "blk.0.ffn_up_exps", {}
    scales = {query: np.float32([0.25]), experts: 2 ** np.arange(MOE["num_experts"], dtype="f4")}

    def edit(writer):
        values.update(with_tensors(writer, "NVFP4", [f"{name}.weight" for name in scales]))
        for name, scale in scales.items():
            writer.add_tensor(f"{name}.scale", scale)
            writer.add_tensor(f"{name}.input_scale", scale)

    checkpoint = Checkpoint(str(file := write_gguf(wide, tmp_path / "m.gguf", edit=edit)))
    weights = open_weights(checkpoint.files, checkpoint.config)
    for name, expected in {
        "self_attn.q_proj": values[f"{query}.weight"] / 4,
        "mlp.experts.3.up_proj": values[f"{experts}.weight"][3] * 8,
    }.items():
        assert torch.equal(
            weights.matrix(f"model.layers.0.{name}", expected.shape).float(), expected
        )
    scales[query] *= 2
    assert (
        load(file).fingerprint
        != load(write_gguf(wide, tmp_path / "other.gguf", edit=edit)).fingerprint
    )


def test_the_tokenizer_template_and_defaults_come_from_the_file_alone(target, tmp_path):
    def add(writer):
        writer.add_eot_token_id(7)
        writer.add_add_bos_token(True)
        writer.add_sampling_temp(0.7)

    (tmp_path / "chat_template.jinja").write_text("another model's")
    checkpoint = Checkpoint(str(write_gguf(target, tmp_path / "m.gguf", edit=add)))
    ours, original = Vocabulary(checkpoint), Vocabulary(Checkpoint(str(target)))
    text = f"<|start|><think>{CORPUS}  it's 1234 é 日本\n\n<|end|>"
    ids = original.tokenizer.encode(text).ids
    assert ours.tokenizer.encode(text).ids == [1, *ids]
    assert ours.tokenizer.decode(ids) == original.tokenizer.decode(ids)
    assert ours.fingerprint() == original.fingerprint()
    assert ours.end_tokens == {END, 7}
    assert checkpoint.files.json("generation_config.json")["temperature"] == 0.7
    assert load_templates(checkpoint.files, ours.named_tokens, None)[0].source == CHAT_TEMPLATE


@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece_merges_by_score_and_keeps_its_leading_space_rule(target, tmp_path, prefix):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -2, "▁a": -1, "▁abc": -4}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *pieces]

    def replace(writer):
        for key in [key for key in writer.kv_data[0] if key.startswith("tokenizer.ggml")]:
            del writer.kv_data[0][key]
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * len(pieces)])
        writer.add_token_scores([*[0.0] * 259, *map(float, pieces.values())])
        writer.add_bos_token_id(1)
        writer.add_add_space_prefix(prefix)

    file = write_gguf(target, tmp_path / "m.gguf", edit=replace)
    tokenizer = Vocabulary(Checkpoint(str(file))).tokenizer
    encoding = tokenizer.encode("abc abé")
    first = ["▁abc"] if prefix else ["a", "bc"]
    assert encoding.tokens == ["<s>", *first, "▁a", "b", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(encoding.ids) == "abc abé"


def test_a_file_is_found_by_any_part_by_its_type_or_with_no_suffix(target, file, tmp_path):
    expected = load(file).fingerprint
    (tmp_path / "split").mkdir()
    first = write_gguf(target, tmp_path / "split" / "m.Q8_0.gguf", "Q8_0", tensors_a_part=8)
    last = sorted(first.parent.iterdir())[-1]
    first.with_name(f"._{first.name}").write_bytes(bytes(4096))
    blob = shutil.copy(file, tmp_path / "sha256:0123 é")
    for name in (first, last, f"{first.parent}:q8_0", f"{tmp_path}:{file.name}", blob):
        assert load(name).fingerprint == expected
    refused(f"{tmp_path}:Q8_0", "several Q8_0 files")
    refused(f"{tmp_path}:8_0", "no GGUF file of type 8_0")
    refused(tmp_path, "TYPE is Q8_0")
    refused(shutil.copy(first, tmp_path / "renamed.gguf"), "one of 3 parts")
    last.unlink()
    refused(first, f"no GGUF file .*{last.name}")


def test_a_suffix_in_capitals_is_found_by_its_type(file, tmp_path):
    renamed = file.rename(file.with_suffix(".GGUF"))
    assert Checkpoint(f"{tmp_path}:Q8_0").location == renamed
    refused(tmp_path, "TYPE is Q8_0")


@pytest.mark.parametrize("kind", ["mmproj", "mtp", "eagle3", "dflash"])
def test_an_encoder_or_a_head_beside_a_file_is_passed_over(file, tmp_path, kind):
    for name in (f"{kind}-{file.name}", f"{kind}-model-F16.gguf"):
        file.with_name(name).touch()
    assert Checkpoint(f"{tmp_path}:Q8_0").location == file
    refused(tmp_path, "TYPE is Q8_0$")


def test_a_cut_file_is_named(file):
    data = file.read_bytes()
    header = data.index(b"blk.0")
    for size in (0, 3, 10, 30, *range(100, header + 1500, 211), len(data) // 2, len(data) - 40):
        file.write_bytes(data[:size])
        refused(file, f"{file.name} is damaged")
    refused(file, "cut short: the tensor .*weight is not all there")
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(file, "git lfs pull")


@pytest.mark.parametrize(("number", "name"), [(Type.Q1_0, "Q1_0"), (200, "type 200")])
def test_another_type_is_named(file, number, name):
    data = bytearray(file.read_bytes())
    struct.pack_into("<I", data, data.index(b"token_embd.weight") + 17 + 4 + 16, number)
    file.write_bytes(data)
    refused(file, f"holds token_embd.weight as {name}")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda w: w.add_string("general.architecture", "mamba"), "unsupported architecture mamba"),
        (lambda w: w.add_type("adapter"), "holds no model, but: adapter"),
        (lambda w: w.add_tokenizer_pre("falcon"), "the pre-tokenizer falcon"),
        (lambda w: w.add_tokenizer_model("bert"), "the tokenizer bert"),
        (lambda w: w.add_string("llama.block_count", "two"), "metadata makes no sense"),
        (lambda w: w.kv_data[0].pop("llama.block_count"), "has no llama.block_count"),
        (lambda w: w.add_feed_forward_length(96), r"gate_proj.weight is \[104, 64\], not \[96, 64"),
        (lambda w: w.add_tensor("blk.0.attn_sinks.weight", np.ones(4, "f4")), "attn_sinks"),
    ],
)
def test_a_file_that_cannot_be_run_is_refused(target, tmp_path, edit, cause):
    refused(write_gguf(target, tmp_path / "m.gguf", edit=edit), cause)


@pytest.mark.parametrize(
    ("architecture", "ends"), [("llama", {4, 5, 6}), ("gpt-oss", {5, 6}), ("gemma4", {4, 5, 6, 7})]
)
def test_end_tokens_and_suppressed_ones(architecture, ends, target, tmp_path):
    def replace(writer):
        writer.add_string("general.architecture", architecture)
        writer.add_token_list([*"abcd", "<|end|>", "<|call|>", "<turn|>", "<|tool_response>"])
        writer.add_token_types([*[1] * 4, 3, 3, 3, 4])
        writer.add_array("tokenizer.ggml.suppress_tokens", [1, 3])

    files = GgufFiles(str(write_gguf(target, tmp_path / "m.gguf", edit=replace)), None)
    expected = {"eos_token_id": sorted({END, *ends}), "suppress_tokens": [1, 3]}
    assert files.json("generation_config.json") == expected


@pytest.mark.parametrize("kind", [gguf.TokenType.NORMAL, gguf.TokenType.USER_DEFINED])
def test_turns_start_and_end_whatever_type_a_file_gives_their_tokens(kind, target, tmp_path):
    marks = ["<start_of_turn>", "<end_of_turn>", "<|im_start|>", "<|im_end|>", "<|tool_call>"]

    def replace(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list([*"abcd", *marks, "</s>"])
        writer.add_token_types([*[1] * 4, *[kind] * 6])
        writer.add_token_scores([0.0] * 10)
        writer.add_add_space_prefix(False)

    vocabulary = Vocabulary(Checkpoint(str(write_gguf(target, tmp_path / "m.gguf", edit=replace))))
    assert vocabulary.end_tokens == {END, 5, 7}
    ids = vocabulary.tokenizer.encode("".join(marks), add_special_tokens=False).ids
    assert ids == [4, 5, 6, 7, 8]
    assert vocabulary.tokenizer.decode([*ids, 9]) == "</s>"  # to Gemma, that is HTML


def test_gemma_4_starts_with_its_token_though_early_files_say_not(target, tmp_path):
    def replace(writer):
        writer.add_tokenizer_model("gemma4")
        writer.add_token_list(["<pad>", "<bos>", "<eos>", "▁", "a", "▁a"])
        writer.add_token_types([3, 3, 3, 1, 1, 1])
        writer.add_token_merges(["▁ a"])
        writer.add_add_bos_token(False)

    vocabulary = Vocabulary(Checkpoint(str(write_gguf(target, tmp_path / "m.gguf", edit=replace))))
    assert vocabulary.tokenizer.encode("a a").tokens == ["<bos>", "a", "▁a"]


def test_mistrals_pre_tokenizer_has_two_names(target, tmp_path):
    tekken, pixtral = (
        write_gguf(target, tmp_path / name, edit=lambda w, name=name: w.add_tokenizer_pre(name))
        for name in ("tekken", "pixtral")
    )
    first, second = (GgufFiles(str(f), None).json("tokenizer.json") for f in (tekken, pixtral))
    assert first == second


def test_a_size_may_be_given_for_each_layer(target, tmp_path):
    def repeat(writer):
        given = writer.kv_data[0]
        for key in ("attention.head_count", "attention.head_count_kv", "feed_forward_length"):
            sizes = [given[f"llama.{key}"].value] * given["llama.block_count"].value
            writer.add_array(f"llama.{key}", sizes)

    listed = write_gguf(target, tmp_path / "listed.gguf", edit=repeat)
    plain = write_gguf(target, tmp_path / "plain.gguf")
    assert Checkpoint(str(listed)).config == Checkpoint(str(plain)).config


@pytest.mark.parametrize("key", ["rope.scale_linear", "rope.scaling.factor"])
def test_a_rope_factor_with_no_type_is_linear(key, target, tmp_path):
    file = write_gguf(target, tmp_path / "m.gguf", edit=lambda w: w.add_float32(f"llama.{key}", 4))
    rope = Checkpoint(str(file)).config.layers[0].attention.rope
    assert (rope.kind, rope.factor) == ("linear", 4)
