"""LoRA adapters as a client sees them, and the promise with them."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx2
import openai
import pytest
import torch
from torch.testing import assert_close

from draftmesh.errors import DraftmeshError
from draftmesh.tools.cli.main import parse
from draftmesh.v1.common_pb2 import Logprobs
from support.adapters import LLAMA, peft_logits, write_adapter
from support.checkpoints import edit_json
from support.deepseek import prompt_of
from support.drafters import Puppet
from support.meshes import eventually, start_mesh
from support.scraping import scrape

RELEASED = Path(__file__).parent.parent / "released" / "stored"
FIXED = ["--draft-tokens=4", "--draft-timeout=none", "--max-num-batched-tokens=23", "--threads=1"]
SETTINGS = {"temperature": 0.3, "seed": 3, "max_tokens": 30, "logprobs": 2, "ignore_eos": True}
MODELS = ["", "a", "b"]


def write_two(base, folder, modules):
    """Gives the flags that serve them."""
    write_adapter(base, folder / "a", 1, target_modules=modules)
    saved = {"modules_to_save": ["lm_head", "post_attention_layernorm"]}
    write_adapter(
        base, folder / "b", 2, target_modules=[*modules[:2], "embed_tokens"], r=9, **saved
    )
    return [f"--lora-modules={name}={folder / name}" for name in "ab"]


def write_for_deepseek(trained, folder):
    return write_two(trained, folder, ["kv_b_proj", "o_proj", "q_a_proj", "kv_a_proj_with_mqa"])


def ask_together(mesh, prompt, **options):
    with ThreadPoolExecutor(len(MODELS)) as threads:
        return list(threads.map(lambda m: mesh.ask(prompt, model=m, **SETTINGS, **options), MODELS))


def ask_plainly(mesh, prompt):
    """One at a time, with no drafts and nothing cached."""
    plain = {"draft_tokens": 0, "cache_salt": "plain"}
    answers = [mesh.ask(prompt, model=model, **SETTINGS, **plain) for model in MODELS]
    assert not any(answer.usage.cached_tokens for answer in answers), "they share blocks"
    assert len({answer.logprobs[0] for answer in answers}) == len(MODELS)
    return answers


def assert_agrees_with_peft(mesh, base, adapter, prompt):
    answer = mesh.ask(prompt, model=adapter.name, **SETTINGS)
    expected = peft_logits(base, adapter, prompt + answer.token_ids[:-1]).log_softmax(1)
    chosen = expected[range(len(prompt) - 1, len(expected)), answer.token_ids]
    actual = [Logprobs.FromString(each).logprob for each in answer.logprobs]
    assert_close(torch.tensor(actual), chosen, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def puppet():
    return Puppet()


@pytest.fixture(scope="module")
def mesh(trained, folder, puppet):
    specs = ("mtp", "ngram", f"model:{trained}", f"grpc:{puppet.address}")
    flags = [*(f"--drafter={spec}" for spec in specs), "--served-model-name=base"]
    flags += ["--prefill=1", "--min-prefill-tokens=40", *write_for_deepseek(trained, folder)]
    with start_mesh(trained, *FIXED, *flags) as mesh:
        yield mesh


def test_adapters_are_listed_and_chosen_by_name(mesh):
    client = mesh.openai()
    listed = [(each.id, getattr(each, "parent", None)) for each in client.models.list()]
    assert listed == [("base", None), ("a", "base"), ("b", "base")]
    assert client.models.retrieve("b").id == "b"
    assert sorted(mesh.client.model_info().adapters) == ["a", "b"]
    for name in ("base", "a", "b"):
        reply = client.completions.create(
            model=name, prompt=[5, 6], max_tokens=1, logprobs=0, seed=1
        )
        [native] = mesh.ask([5, 6], model=name, max_tokens=1, logprobs=0, seed=1).logprobs
        assert reply.model == name
        assert reply.choices[0].logprobs.token_logprobs == [Logprobs.FromString(native).logprob]
    with pytest.raises(openai.NotFoundError, match="has only 'base', 'a', 'b'"):
        client.completions.create(model="c", prompt="Hi")
    with pytest.raises(grpc.RpcError, match="has only 'base', 'a', 'b'"):
        mesh.ask("Hi", model="c")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}),
        ("messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}),
        ("responses", {"input": "Hi", "max_output_tokens": 16}),
    ],
)
def test_each_api_names_the_adapter_that_answered(mesh, path, fields):
    assert mesh.openai().post(path, body={"model": "b", **fields}, cast_to=object)["model"] == "b"


def test_an_answer_agrees_with_peft(mesh, trained, folder):
    assert_agrees_with_peft(mesh, trained, folder / "a", prompt_of(trained, 20, seed=1))


def test_batches_drafts_and_cache_hits_change_no_bit(mesh, trained):
    prompt = prompt_of(trained, 35)
    expected = ask_plainly(mesh, prompt)
    for cached in (0, 32):
        answers = ask_together(mesh, prompt)
        assert answers == expected
        assert [answer.usage.cached_tokens for answer in answers] == [cached] * 3
    for answer in answers:
        assert answer.speculation.accepted and {"mtp", "model"} <= {
            *answer.speculation.drafted_by_source
        }


def test_a_hand_off_changes_no_bit(mesh, trained):
    prompt = prompt_of(trained, 70, seed=2)
    answers = ask_together(mesh, prompt)
    assert [sum(each.usage.handoffs.moved_blocks.values()) for each in answers] == [4] * 3
    mesh.retire("prefill")
    assert answers == ask_plainly(mesh, prompt)


def test_an_answer_survives_a_restart_and_a_changed_adapter_has_no_old_blocks(
    mesh, trained, folder, puppet
):
    prompt = prompt_of(trained, 35, seed=3)
    _, old_a, old_b = ask_together(mesh, prompt)
    before = mesh.client.model_info().adapters
    edit_json(folder / "b" / "adapter_config.json", lora_alpha=20)
    mesh.accept_changed_files("verifier")
    with ThreadPoolExecutor(1) as thread, puppet.holding_at(len(prompt) + 10) as reached:
        answer = thread.submit(mesh.ask, prompt, model="a", **SETTINGS)
        assert reached.wait(60)
        mesh.processes["verifier"].kill()
        eventually(lambda: not scrape(mesh.local.url)("draftmesh_ready_replicas", role="verifier"))
        still_known = {"model": "a", "tokens": [5]}
        assert httpx2.post(f"{mesh.local.url}/detokenize", json=still_known).status_code == 200
    assert (answer.result(), answer.result().usage.failovers) == (old_a, 1)
    after = mesh.client.model_info().adapters
    assert after["a"] == before["a"] and after["b"] != before["b"]
    _, new_a, new_b = ask_together(mesh, prompt)
    assert (new_a, new_a.usage.cached_tokens) == (old_a, 32)
    assert new_b != old_b and new_b.usage.cached_tokens == 0


def test_vllms_flags_for_adapters_work():
    given = ["--enable-lora", "--max-lora-rank", "64", "--max-loras=4", "--lora-modules", "a=./x=y"]
    _, options = parse(
        ["serve", "M", *given, '{"name": "b", "path": "org/b", "base_model_name": "M"}']
    )
    assert [(m.name, m.path) for m in options.lora_modules] == [("a", "./x=y"), ("b", "org/b")]
    for bad in ("a", "a=", "=x", "a b=x", "{", '{"name": 1, "path": "x"}', '{"a": "x"}'):
        with pytest.raises(DraftmeshError, match="expected NAME=PATH"):
            parse(["serve", "M", f"--lora-modules={bad}"])


def test_an_adapter_cannot_have_the_bases_name(target):
    flags = ["--served-model-alias=a", "--lora-modules=a=./a"]
    with pytest.raises(DraftmeshError, match="base model's name"), start_mesh(target, *flags):
        pass


@pytest.mark.slow
def test_the_disk_tier_keeps_each_adapters_blocks_apart(target, tmp_path):
    flags = [f"--kv-disk-dir={tmp_path / 'disk'}", *write_two(target, tmp_path, LLAMA)]
    prompt = list(range(5, 105))
    with start_mesh(target, *flags) as mesh:
        first = ask_together(mesh, prompt)
    write_adapter(target, tmp_path / "b", 3, target_modules=LLAMA[:2], r=9)  # other weights
    with start_mesh(target, *flags) as mesh:
        second = ask_together(mesh, prompt)
        assert [answer.usage.cached_tokens for answer in second] == [96, 96, 0]
        assert second == ask_plainly(mesh, prompt)
    assert second[:2] == first[:2] and second[2] != first[2]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["eagle3", "mla", "data-parallel mla"])
def test_two_ranks_agree_with_peft_and_keep_the_promise(layout, trained, tmp_path):
    flags = [*FIXED, "--tensor-parallel-size=2", "--dtype=float32"]
    if layout == "eagle3":
        base = shutil.copytree(RELEASED / "model", tmp_path / "base")
        flags += write_two(base, tmp_path, ["o_proj", "k_proj", "v_proj", "up_proj", "down_proj"])
        flags.append(f"--drafter=eagle3:{RELEASED / 'eagle3'}")
    else:
        base = trained
        flags += write_for_deepseek(trained, tmp_path)
        flags += ["--data-parallel-attention"] if layout != "mla" else []
    prompt = prompt_of(base, 35)
    with start_mesh(base, *flags) as mesh:
        answers = ask_together(mesh, prompt)
        assert all(answer.speculation.drafted for answer in answers)
        assert answers == ask_plainly(mesh, prompt)
        assert_agrees_with_peft(mesh, base, tmp_path / "a", prompt)
