import pytest
import torch
from tokenizers.processors import TemplateProcessing

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.chat_template import load_templates
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.weights.reader import Weights
from support.checkpoints import (
    CHAT_TEMPLATE,
    END,
    edit_json,
    edit_weights,
    write_checkpoint,
    write_tokenizer,
)


def refused(model, cause):
    with pytest.raises(DraftmeshError, match=cause) as caught:
        checkpoint = Checkpoint(str(model))
        Vocabulary(checkpoint)
        checkpoint.download()
    assert "; " in str(caught.value), "no remedy"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "unsupported architecture GPT2LMHeadModel"),
        ({"quantization_config": {"quant_method": "awq", "bits": 3}}, "AWQ weights of 3 bits"),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [8]}},
            "block-scaled FP8",
        ),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope type longrope"),
        ({"hidden_act": "gelu"}, "activation gelu"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": "two"}, "num_hidden_layers is 'two'"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_key_value_heads": 3}, "cannot share"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused(copy, changes, cause):
    edit_json(copy / "config.json", **changes)
    refused(copy, cause)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_cut_or_missing_file_is_named(copy, name):
    data = (copy / name).read_bytes()
    for size in (0, 5, len(data) // 2, len(data) - 3):
        (copy / name).write_bytes(data[:size])
        refused(copy, f"{name} is damaged")
    (copy / name).unlink()
    refused(copy, f"has no {name}")


@pytest.mark.parametrize(("name", "cause"), [("m.gguf", "GGUF"), ("pytorch_model.bin", "pickled")])
def test_another_weight_format_is_named(copy, name, cause):
    (copy / "model.safetensors").rename(copy / name)
    refused(copy, cause)


def test_a_path_that_is_no_checkpoint_is_explained(copy):
    refused(copy / "model.Q4_K_M.gguf", "GGUF")
    refused(copy / "config.json", "give the checkpoint's folder")
    refused(copy / "nowhere", "no folder")
    (copy / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(copy, "git lfs pull")


def test_a_shard_must_exist_within_the_folder(tmp_path):
    write_checkpoint(tmp_path, shard_size="40KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    refused(tmp_path, f"lacks its shard {shard.name}")
    edit_json(tmp_path / "model.safetensors.index.json", weight_map={"a": "../other.safetensors"})
    refused(tmp_path, "its own folder")


def test_weights_must_match_the_config(copy):
    edit_weights(copy, lambda tensors: tensors.update(packed=torch.zeros(4, dtype=torch.int8)))
    weights = Weights(Checkpoint(str(copy)).files)
    with pytest.raises(DraftmeshError, match=r"model.norm.weight is \[64\], not \[65\]"):
        weights.read("model.norm.weight", (65,))
    with pytest.raises(DraftmeshError, match="absent is missing"):
        weights.read("absent", (1,))
    with pytest.raises(DraftmeshError, match="int8 weights"):
        weights.read("packed", (4,))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it_is_read(copy, target, encoding):
    for path in copy.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    edited, original = Checkpoint(str(copy)), Checkpoint(str(target))
    assert edited.config == original.config
    assert Vocabulary(edited).fingerprint() == Vocabulary(original).fingerprint()


def test_end_tokens_come_from_the_generation_config_too(copy):
    edit_json(copy / "generation_config.json", eos_token_id=[7, 9])
    assert Vocabulary(Checkpoint(str(copy))).end_tokens == {END, 7, 9}


def test_a_longer_vocabulary_has_the_same_ids_and_one_of_other_merges_has_not(copy, target):
    ours = Vocabulary(Checkpoint(str(target)))
    longer = Vocabulary(Checkpoint(str(copy)))
    longer.tokenizer.add_tokens(["<extra>"])
    assert ours.has_ids_of(longer)
    write_tokenizer(copy, "quite other words make quite other merges")
    assert not ours.has_ids_of(Vocabulary(Checkpoint(str(copy))))


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("configured", [None, False, True])
def test_add_bos_token_decides_over_the_tokenizers_own_habit(copy, adds, configured):
    tokenizer = Vocabulary(Checkpoint(str(copy))).tokenizer
    text = tokenizer.encode("the drafter").ids
    template = f"{'<|start|> ' * adds}$A <|end|>"
    specials = [("<|start|>", 1), ("<|end|>", END)]
    tokenizer.post_processor = TemplateProcessing(template, None, specials)
    tokenizer.save(str(copy / "tokenizer.json"))
    edit_json(copy / "tokenizer_config.json", add_bos_token=configured)
    tokenizer = Vocabulary(Checkpoint(str(copy))).tokenizer
    start = [1] * (adds if configured is None else configured)
    assert tokenizer.encode("the drafter").ids == [*start, *text, END]
    assert tokenizer.encode("the drafter", add_special_tokens=False).ids == text


def test_a_lora_adapter_is_refused_with_or_without_its_base(copy):
    (copy / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    refused(copy, "LoRA adapter.*merge_and_unload")
    (copy / "config.json").unlink()
    refused(copy, "LoRA adapter.*merge_and_unload")


def test_an_empty_chat_template_flag_means_the_checkpoints(target):
    """As a script's unset variable or a chart's empty value gives it."""
    assert load_templates(Checkpoint(str(target)).files, {}, "")[0].source == CHAT_TEMPLATE
