import json
import random
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from draftmesh.errors import DraftmeshError
from draftmesh.model.layers.rope import Rotations
from draftmesh.tools.training import answers, trainer
from draftmesh.tools.training.blocks import Blocks
from draftmesh.tools.training.unroll import unroll
from support.checkpoints import edit_json, edit_weights
from support.commands import fails_with
from support.deepseek import generated_text
from support.dflash import block_logits
from support.meshes import start_mesh
from support.models import features_of, head_logits, load
from support.training import STEPS, arguments, train_head


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("prompts") / "prompts.jsonl", random.Random(0)
    path.write_text(
        "".join(json.dumps({"question": generated_text(rng, 2)}) + "\n" for _ in range(70))
    )
    return path


@pytest.fixture(scope="module")
def heads(trained, prompts, tmp_path_factory):
    """Each kind's folder."""
    folder = tmp_path_factory.mktemp("heads")
    flags = [f"--answers={folder / 'answers'}"]
    return {
        k: train_head(trained, prompts, folder / k, f"--kind={k}", *flags)
        for k in ("mtp", "eagle3", "dflash")
    }


@pytest.mark.parametrize("kind", ["mtp", "eagle3", "dflash"])
def test_a_trained_head_drafts_trees_also_across_a_hand_off(trained, heads, kind):
    flags = [
        f"--drafter={kind}:{heads[kind]}",
        "--draft-tokens=6",
        "--draft-branches=2",
        "--draft-timeout=none",
    ]
    chat = [{"role": "user", "content": generated_text(random.Random(1), 2)}]
    settings = {"temperature": 0, "max_tokens": 60, "logprobs": 1}
    with start_mesh(trained, *flags, "--prefill=1", "--min-prefill-tokens=1") as mesh:
        handed, cached = mesh.ask(chat, **settings), mesh.ask(chat, **settings)
        assert handed == cached == mesh.ask(chat, **settings, draft_tokens=0)
    assert handed.usage.handoffs.outcomes == {"done": 1} and cached.usage.cached_tokens
    assert handed.speculation == cached.speculation
    assert handed.speculation.accepted_by_source[kind] > 30


@pytest.mark.parametrize("kind", ["mtp", "eagle3"])
def test_training_computes_what_drafting_does(trained, heads, kind):
    loaded = load(trained, "reference", drafter=f"{kind}:{heads[kind]}")
    model, head = loaded.model, loaded.head
    [answer, *_] = answers.read_answers(heads[kind].parent / "answers").values()
    tokens, root = answer.tokens.tolist(), 5
    exact = answers.Answer(
        answer.tokens, features_of(model, tokens[:-1]), answer.choices, answer.logits
    )
    rotations = Rotations(head.config.block.layers[0].attention.rope, "cpu", len(tokens))
    unrolled = [
        head.logits(states)[root] for states in unroll(head, rotations, [exact, exact], 3, "cpu")
    ]
    end = answer.start + root + 1
    assert_close(
        torch.stack(unrolled),
        head_logits(loaded, tokens[:end], tokens[end : end + 2])[-3:],
        atol=1e-4,
        rtol=0,
    )


def test_training_computes_the_blocks_that_drafting_does(trained, heads):
    loaded = load(trained, "reference", drafter=f"dflash:{heads['dflash']}")
    head, batch = loaded.head, []
    for answer in list(answers.read_answers(heads["dflash"].parent / "answers").values())[:2]:
        features = features_of(loaded.model, answer.tokens[:-1].tolist())
        batch.append(replace(answer, features=features))
    rotations = Rotations(head.config.block.layers[0].attention.rope, "cpu", 256)
    blocks = Blocks(head, rotations, batch, torch.device("cpu"))
    blocks._scales = 1  # a stored head has them in its weights
    after = len(batch[1].choices) - 6  # tokens follow the anchor, which is the answer's sixth
    guesses = [states[depth - after] for depth, states in enumerate(blocks.every(batch, 3))]
    expected = block_logits(loaded, batch[1].tokens[: batch[1].start + 6].tolist(), rows=3)
    assert_close(head.logits(torch.stack(guesses)), expected, atol=1e-4, rtol=0)


def test_a_head_records_the_first_version_that_has_its_kind(heads):
    configs = [json.loads((head / "config.json").read_text()) for head in heads.values()]
    assert [config["draftmesh_head"]["version"] for config in configs] == [1, 1, 2]


def test_whoever_may_read_a_heads_config_may_read_its_weights(heads):
    config, weights = (heads["mtp"] / name for name in ("config.json", "model.safetensors"))
    assert weights.stat().st_mode == config.stat().st_mode


class Interrupted(Exception):
    pass


def test_an_interrupted_run_goes_on_to_the_same_head(
    trained, prompts, heads, tmp_path, monkeypatch, capsys
):
    def interrupt(owner, name, after):
        calls, original = [], getattr(owner, name)

        def counted(*given):
            calls.append(None)
            if len(calls) == after + 1:
                raise Interrupted
            return original(*given)

        monkeypatch.setattr(owner, name, counted)
        return calls

    monkeypatch.setattr(trainer, "_SAVE_SECONDS", 0)
    written, stepped = interrupt(answers, "save_file", 1), interrupt(trainer.Trainer, "_loss", 20)
    for _ in range(2):
        with pytest.raises(Interrupted):
            train_head(trained, prompts, tmp_path)
    with pytest.raises(DraftmeshError, match="run with other --kind; repeat"):
        train_head(trained, prompts, tmp_path, "--kind=eagle3")
    train_head(trained, prompts, tmp_path)
    assert (len(written), len(stepped)) == (3 + 1, STEPS + 1)
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "model.safetensors"}
    assert_close(
        *(load_file(f / "model.safetensors") for f in (tmp_path, heads["mtp"])), atol=0, rtol=0
    )
    assert (
        float(re.search(r"other prompts.* ([\d.]+) tokens a step", capsys.readouterr().out)[1]) > 2
    )
    with pytest.raises(DraftmeshError, match="is not empty"):
        train_head(trained, prompts, tmp_path)


def test_bad_prompts_are_named_before_anything_is_written(trained, tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text('{"prompt": "a"}\n\n{"prompt": \n')
    fails_with("prompts.jsonl, line 3, is not JSON", *arguments(trained, path, tmp_path / "head"))
    path.write_text('{"prompt": "a"}\n{"prompt": "a"}\n')
    with pytest.raises(DraftmeshError, match="fewer than two different prompts"):
        train_head(trained, path, tmp_path / "head")
    assert not (tmp_path / "head").exists()


def test_a_head_is_refused_on_another_model_or_as_another_kind(trained, target, heads, tmp_path):
    tuned = shutil.copytree(trained, tmp_path / "tuned")
    edit_weights(tuned, lambda tensors: tensors["model.layers.1.self_attn.o_proj.weight"].mul_(1.1))
    for model, drafter, cause in [
        (tuned, f"mtp:{heads['mtp']}", f"trained for another model \\({trained}\\)"),
        (target, f"eagle3:{heads['eagle3']}", "trained for another model"),
        (trained, f"mtp:{heads['eagle3']}", "give --drafter eagle3:DIR"),
        (trained, f"mtp:{target}", "is no draft head"),
    ]:
        with pytest.raises(DraftmeshError, match=cause):
            load(model, drafter=drafter)
    later = shutil.copytree(heads["mtp"], tmp_path / "later")
    edit_json(later / "config.json", draftmesh_head={"version": 3})
    with pytest.raises(DraftmeshError, match="later release"):
        load(trained, drafter=f"mtp:{later}")


def test_a_head_in_the_eagle_authors_format_is_the_same_head(trained, heads, tmp_path):
    ours = json.loads((heads["eagle3"] / "config.json").read_text())
    flat = {name: ours[name] for name in ("draft_vocab_size", "fc_norm", "norm_output")}
    flat |= ours["transformer_layer_config"] | {"architectures": ["LlamaForCausalLMEagle3"]}
    (tmp_path / "config.json").write_text(json.dumps(flat))
    tensors = load_file(heads["eagle3"] / "model.safetensors")
    del tensors["embed_tokens.weight"]  # such a head uses the target's
    renamed = {name.replace("layers.0", "midlayer"): t.clone() for name, t in tensors.items()}
    torch.save(renamed, tmp_path / "pytorch_model.bin")
    both = [
        head_logits(load(trained, drafter=f"eagle3:{f}"), [5, 6, 7], [8])
        for f in (tmp_path, heads["eagle3"])
    ]
    assert torch.equal(*both)
    torch.save({"fc.weight": shutil.which}, tmp_path / "pytorch_model.bin")
    with pytest.raises(DraftmeshError, match="not a file of named tensors alone"):
        load(trained, drafter=f"eagle3:{tmp_path}")


def as_flat(head, folder, **changes):
    """With a config as EAGLE's authors write it."""
    ours = json.loads((head / "config.json").read_text())
    shutil.copytree(head, folder)
    flat = ours["transformer_layer_config"] | {"fc_norm": True, "norm_output": True}
    (folder / "config.json").write_text(json.dumps(flat | changes))
    return folder


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "LlamaForCausalLMEagle3"])
def test_a_head_need_not_say_how_many_tokens_it_has(trained, heads, tmp_path, architecture):
    flat = as_flat(heads["eagle3"], tmp_path / "flat", architectures=[architecture])
    nested = shutil.copytree(heads["eagle3"], tmp_path / "nested")
    edit_json(nested / "config.json", draft_vocab_size=None)
    expected, *others = (
        head_logits(load(trained, drafter=f"eagle3:{folder}"), [5, 6, 7], [8])
        for folder in (heads["eagle3"], flat, nested)
    )
    assert all(torch.equal(logits, expected) for logits in others)


@pytest.mark.parametrize("used", [None, True, False])
def test_a_flat_config_gives_a_head_its_window(trained, heads, tmp_path, used):
    flat = as_flat(heads["eagle3"], tmp_path / "flat", sliding_window=4, use_sliding_window=used)
    whole, windowed = (
        head_logits(load(trained, drafter=f"eagle3:{folder}"), list(range(5, 15)))
        for folder in (heads["eagle3"], flat)
    )
    assert list(map(torch.equal, whole, windowed)) == [True] * 4 + [used is False] * 5
