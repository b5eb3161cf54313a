"""The promise with quantised files, through drafts, heads, ranks and hand-off."""

from concurrent.futures import ThreadPoolExecutor

from support.deepseek import prompt_of
from support.gguf_files import write_gguf
from support.meshes import start_mesh
from support.quantized import store_quantized

FIXED = ["--draft-tokens=3", "--draft-timeout=none", "--max-num-batched-tokens=23", "--threads=1"]


def assert_promise(mesh, prompts):
    """Plain answers, one at a time, against drafted and batched ones. Returns the latter."""

    def ask(prompt, **options):
        settings = {"temperature": 0.3, "seed": len(prompt), "max_tokens": 30, "logprobs": 2}
        return mesh.ask(prompt, ignore_eos=True, **settings, **options)

    with ThreadPoolExecutor(len(prompts)) as threads:
        drafted = list(threads.map(lambda p: ask(p, cache_salt=f"{len(p)}"), prompts))
    cached = ask(prompts[-1], cache_salt=f"{len(prompts[-1])}")
    assert cached == drafted[-1] and cached.usage.cached_tokens > 0
    assert all(answer.speculation.accepted for answer in drafted)
    if "prefill" in mesh.processes:
        mesh.retire("prefill")
    assert drafted == [ask(p, draft_tokens=0, cache_salt=f"plain {len(p)}") for p in prompts]
    return drafted


def test_a_gguf_file_with_its_mtp_layer_and_a_hand_off(trained, tmp_path):
    file = write_gguf(trained, tmp_path / "m.gguf", lambda n: "Q5_1" if "attn" in n else "Q8_0")
    with start_mesh(file, *FIXED, "--prefill=1", "--min-prefill-tokens=15") as mesh:
        answers = assert_promise(mesh, [prompt_of(trained, n) for n in (2, 17, 70)])
    assert sum(answers[-1].usage.handoffs.moved_blocks.values()) == 4


def test_quantised_safetensors_on_two_ranks_with_a_gguf_draft_model(target, copy):
    store_quantized(copy, "awq")
    draft = write_gguf(target, copy.with_name("draft.gguf"), "Q4_0")
    with start_mesh(copy, *FIXED, f"--drafter=model:{draft}", "--tensor-parallel-size=2") as mesh:
        assert_promise(mesh, [list(range(5, 5 + n)) for n in (2, 17, 70)])
