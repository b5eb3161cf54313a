import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.runtime import host
from draftmesh.tools.cli.main import parse
from draftmesh.tools.launcher.memory import plan_pools
from support.checkpoints import edit_json


def serve(*arguments):
    return parse(["serve", "m", *arguments])[1]


def test_a_flag_beats_the_environment_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("DRAFTMESH_PORT", "7")
    monkeypatch.setenv("DRAFTMESH_BLOCK_SIZE", "32")
    monkeypatch.setenv("DRAFTMESH_DRAFTER", "ngram, model:a/b")
    options = serve("--port", "8")
    assert (options.port, options.block_size, options.max_num_seqs) == (8, 32, 64)
    assert ("ngram" in options.drafters, options.drafters.draft_model) == (True, "a/b")


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("DRAFTMESH_THREADS", "many")
    with pytest.raises(DraftmeshError, match="DRAFTMESH_THREADS is 'many'; expected auto or"):
        serve()


def test_an_empty_key_does_not_pass_for_none(monkeypatch):
    monkeypatch.setenv("DRAFTMESH_API_KEY", "")
    with pytest.raises(DraftmeshError, match="DRAFTMESH_API_KEY is malformed"):
        serve()


def test_options_survive_the_hand_over_to_a_child(as_a_child_gets):
    options = parse(
        [
            "serve",
            "--drafter=ngram",
            "--drafter=model:a b",
            "--draft-timeout=1ms",
            "--lora-modules=a=b,c",
            "--api-key=secret",
            "--",
            "-odd name",
        ]
    )[1]
    assert as_a_child_gets(options) == options


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4096", 4096),
        ("512MiB", 2**29),
        ("1.5 GiB", 3 * 2**29),
        ("2GB", 2e9),
        ("1G", 2**30),
        ("1g", 1e9),
    ],
)
def test_sizes(text, size):
    assert serve(f"--kv-cache-memory-bytes={text}").kv_cache_memory_bytes == size


@pytest.mark.parametrize(
    "arguments",
    [
        ["--kv-cache-memory-bytes=-1"],
        ["--draft-timeout=soon"],
        ["--draft-tokens=65"],
        ["--drafter=none", "--drafter=ngram"],
        ["--drafter=model:a", "--drafter=model:b"],
    ],
)
def test_nonsense_is_refused(arguments):
    with pytest.raises(DraftmeshError):
        serve(*arguments)


def test_threads_and_memory_follow_the_cgroup(tmp_path):
    unlimited = host.cores(tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert host.cores(tmp_path) == unlimited
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text("4096\n")
    assert (host.cores(tmp_path), host.free_memory_bytes(tmp_path)) == (1, 4096)


def test_pools_hold_equal_tokens_and_fit_the_shared_memory(target):
    checkpoint = Checkpoint(str(target))
    pools = plan_pools(serve(), checkpoint, checkpoint, free_memory=2**34, free_shm=2**20)
    assert pools[0].size_bytes == pools[1].size_bytes
    assert 2**19 < sum(pool.size_bytes for pool in pools) <= 2**20


def test_a_long_default_context_is_cut_to_what_a_small_machine_holds(copy):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 40}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64}
    edit_json(copy / "config.json", **sizes, max_position_embeddings=1 << 20)
    checkpoint = Checkpoint(str(copy))
    [pool] = plan_pools(serve(), checkpoint, None, free_memory=7 << 30, free_shm=4 << 30)
    assert 8192 < pool.size_bytes / checkpoint.config.kv_bytes_per_token("auto") < 16384
