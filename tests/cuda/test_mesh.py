"""The mesh on a GPU, scored by a plain one on the CPU. On the CPU, these test the tests."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from support.checkpoints import VOCAB_SIZE, write_draft

RNG = random.Random(0)
PROMPTS = [RNG.choices(range(3, VOCAB_SIZE), k=length) for length in (2, 17, 40, 200)]
SAMPLED = {"temperature": 1, "seed": 1, "ignore_eos": True, "max_tokens": 24, "logprobs": 0}
COMMON = ["--port=0", "--http-port=0", "--kv-cache-memory-bytes=64MiB"]
# A kernel may be compiled in the middle of a step.
PATIENT = ["--heartbeat-timeout=900", "--stall-timeout=900", "--draft-timeout=none"]

every_device = pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)


@contextmanager
def serving(model, *flags):
    """Skips where a dependency of the services is missing, as it may be for `make gpu-check`."""
    for module in ("gateway.main", "kvcache_svc.main", "verifier_svc.main"):
        pytest.importorskip(module)
    from draftmesh.tools.cli.main import parse
    from draftmesh.tools.launcher import LocalMesh

    _, options = parse(["serve", str(model), *COMMON, *PATIENT, *flags])
    with LocalMesh(options) as mesh, mesh.client() as client:
        yield client


def ask(client, prompt, **settings):
    from draftmesh import join

    responses = list(client.generate(prompt, timeout=1800, **settings))
    return join(responses), responses[-1].usage


def check(model, device, *flags, cache_dtype="auto"):
    """Tokens may differ at a near tie, so the CPU gives its logprobs for the tokens that came."""
    cache = f"--kv-cache-dtype={cache_dtype}"
    with serving(model, f"--device={device}", "--draft-tokens=3", cache, *flags) as client:
        with ThreadPoolExecutor() as threads:
            answers = list(threads.map(lambda prompt: ask(client, prompt, **SAMPLED), PROMPTS))
        answers.append(ask(client, PROMPTS[-1], **SAMPLED))
        assert answers[-1][1].cached_tokens == 192
    with serving(model, "--device=cpu", "--drafter=none", cache) as client:
        for prompt, (answer, _) in zip([*PROMPTS, PROMPTS[-1]], answers, strict=True):
            scored, _ = ask(client, [*prompt, *answer.token_ids], max_tokens=1, prompt_logprobs=0)
            expected = [entry.logprob for entry in scored.prompt_logprobs[-SAMPLED["max_tokens"] :]]
            assert [entry.logprob for entry in answer.logprobs] == pytest.approx(
                expected, abs=0.15 if cache_dtype == "fp8" else 0.05
            )
    return [usage for _, usage in answers]


def acceptance(usages):
    return sum(u.speculation.accepted for u in usages) / sum(u.speculation.drafted for u in usages)


@every_device
def test_a_llama_with_a_draft_model(llama, device, tmp_path):
    draft = write_draft(llama, tmp_path / "draft")
    assert acceptance(check(llama, device, f"--drafter=model:{draft}")) > 0.5


@every_device
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_a_deepseek_with_mtp(deepseek, device, cache_dtype):
    """Its head is untrained, and agrees with the model as far as their shared noise decides."""
    assert acceptance(check(deepseek, device, "--drafter=mtp", cache_dtype=cache_dtype)) > 0.2


@every_device
@pytest.mark.parametrize("transport", ["ipc", "grpc"])
def test_a_hand_off_of_an_fp8_cache(llama, device, transport):
    flags = ["--prefill=1", "--min-prefill-tokens=100", f"--kv-transport={transport}"]
    handoffs = check(llama, device, "--drafter=ngram", *flags, cache_dtype="fp8")[3].handoffs
    assert (dict(handoffs.moved_blocks), handoffs.recomputed_tokens) == ({transport: 12}, 8)


@every_device
def test_exact_answers_of_int4_weights_depend_on_no_draft_batch_or_chunk(llama, device, tmp_path):
    common = [f"--device={device}", "--exact", "--quantization=int4"]
    with serving(llama, *common, "--drafter=none") as client:
        alone = [ask(client, prompt, **SAMPLED)[0].token_ids for prompt in PROMPTS]
    drafter = f"--drafter=model:{write_draft(llama, tmp_path / 'draft')}"
    trees = ["--draft-tokens=5", "--draft-branches=2", "--max-num-batched-tokens=48"]
    with serving(llama, *common, drafter, *trees) as client, ThreadPoolExecutor() as threads:
        answers, usages = zip(
            *threads.map(lambda p: ask(client, p, **SAMPLED), PROMPTS), strict=True
        )
    assert [answer.token_ids for answer in answers] == alone and acceptance(usages) > 0.1
