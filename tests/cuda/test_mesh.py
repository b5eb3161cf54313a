"""The mesh on a GPU, scored by a plain one on the CPU. On the CPU, these test the tests."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints import write_draft
from support.gpu_meshes import PROMPTS, SAMPLED, acceptance, ask, check, serving

every_device = pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)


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
