"""A mesh on a GPU, scored by a plain one on the CPU."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from support.checkpoints import VOCAB_SIZE

RNG = random.Random(0)
PROMPTS = [RNG.choices(range(3, VOCAB_SIZE), k=length) for length in (2, 17, 40, 200)]
SAMPLED = {"temperature": 1, "seed": 1, "ignore_eos": True, "max_tokens": 24, "logprobs": 0}
COMMON = ["--port=0", "--http-port=0", "--kv-cache-memory-bytes=64MiB"]
# A kernel may be compiled in the middle of a step.
PATIENT = ["--heartbeat-timeout=900", "--stall-timeout=900", "--draft-timeout=none"]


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


def check(model, device, *flags, cache_dtype="auto", hit=192):
    """Tokens may differ at a near tie, so the CPU gives its logprobs for the tokens that came."""
    cache = f"--kv-cache-dtype={cache_dtype}"
    with serving(model, f"--device={device}", "--draft-tokens=3", cache, *flags) as client:
        with ThreadPoolExecutor() as threads:
            answers = list(threads.map(lambda prompt: ask(client, prompt, **SAMPLED), PROMPTS))
        answers.append(ask(client, PROMPTS[-1], **SAMPLED))
        assert hit is None or answers[-1][1].cached_tokens == hit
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
