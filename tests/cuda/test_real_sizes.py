"""Memory and launches on meta tensors. Models have their real widths, and a few of their layers."""

import json

import pytest
import torch

from draftmesh.config.options import VerifierOptions, step_rows
from draftmesh.drafting.proposers.draft_model.cache import CHUNK_TOKENS
from draftmesh.drafting.proposers.draft_model.loading import WARM_UP_ROWS
from draftmesh.kv.coordinator import Coordinator
from draftmesh.model import sharding
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.layers.layer import Layer
from draftmesh.model.ranks import RankGroup
from draftmesh.sampling.sampler import sampler_factory
from draftmesh.v1.common_pb2 import Open, Tile
from draftmesh_kernels import Span
from draftmesh_kernels.cuda import CudaKernels, padding
from draftmesh_kernels.interface import max_uncommitted_rows
from support.assistants import write_assistant
from support.checkpoints import edit_json
from support.dflash import DFLASH2, DSPARK, write_head
from support.driver import COST, Driver
from support.eagle3 import write_eagle3
from support.fakes import LocalService
from support.meta_gpu import META, MetaGpu, write_config
from support.vision import FAMILIES, write_seeing
from verifier_svc.images import reserving_for_images
from verifier_svc.proposers import Context, create_proposers
from verifier_svc.runner import Runner
from verifier_svc.scheduler import Scheduler
from verifier_svc.speculation.policy import DraftPolicy
from verifier_svc.target import Target

STREAMS, BLOCKS, CONTEXT = 64, 20_000, 16_000
TWO = {"num_hidden_layers": 2}
LLAMA = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
LLAMA |= {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 4}
SOME_WINDOWS = TWO | {"layer_types": ["sliding_attention", "full_attention"]}
DEEPSEEK = TWO | {"first_k_dense_replace": 1}
MODELS = {
    "llama": LLAMA,
    "qwen3.5": {"family": "Qwen3_5Text", "num_hidden_layers": 4, "hidden_size": 5120}
    | {"intermediate_size": 17408, "num_attention_heads": 24, "linear_num_value_heads": 48}
    | {"mtp_num_hidden_layers": 1, "tensors": ["mtp.pre_fc_norm_embedding.weight"]},
    "qwen3-moe": TWO | {"family": "Qwen3Moe"},
    "deepseek": DEEPSEEK
    | {"family": "DeepseekV3", "num_nextn_predict_layers": 1}
    | {"tensors": ["model.layers.2.enorm.weight"]},
    "sparse-deepseek": DEEPSEEK | {"family": "DeepseekV32"},
    "gpt-oss": SOME_WINDOWS | {"family": "GptOss"},
    "gemma3": SOME_WINDOWS | {"family": "Gemma3Text"},
    "gemma4": SOME_WINDOWS | {"family": "Gemma4Text", "hidden_size_per_layer_input": 0},
    "nemotron": {
        "family": "NemotronH",
        "layers_block_type": ["linear_attention", "full_attention", "moe"],
    },
    "granite4": TWO
    | {"family": "GraniteMoeHybrid", "layer_types": ["linear_attention", "full_attention"]},
    "qwen3-next": {"family": "Qwen3Next", "num_hidden_layers": 4},
    "glm4.5": TWO | {"family": "Glm4Moe", "head_dim": 128},
    **{name.lower(): TWO | {"family": name} for name in ("Mixtral", "Phi3", "Olmo2", "MiniMaxM2")},
}


def write_drafter(folder, name):
    """Its config has the sizes of a head for `LLAMA`, or for Gemma 4."""
    sizes = LLAMA | {"head_dim": 128}
    if name == "eagle3":
        sizes |= {"num_hidden_layers": 1, "draft_vocab_size": 32000}
        edit_json(write_eagle3(folder) / "config.json", **sizes)
    elif name in ("dflash", "dflash2", "dspark"):
        write_head(folder, **{"dflash": {}, "dflash2": DFLASH2, "dspark": DSPARK}[name])
        edit_json(folder / "config.json", **sizes | TWO, block_size=16)
    elif name == "assistant":
        gemma, sizes = MODELS["gemma4"], {"num_attention_heads": 4, "num_key_value_heads": 4}
        sizes |= {"vocab_size": 262144, "head_dim": 256, "global_head_dim": 512}
        write_assistant(folder, gemma, sizes | {"sliding_window": 512}, backbone_hidden_size=2304)
    else:
        return name
    return f"{name.removesuffix('2')}:{folder}"


@pytest.fixture
def gpu(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("`make test-cuda` runs this, with the GPU hidden")
    (gpu := MetaGpu()).install(monkeypatch)
    monkeypatch.setattr("draftmesh.model.loading._load_kernels", lambda *_: CudaKernels(META))
    return gpu


def options_for(folder, model, drafter="none"):
    write_config(folder / "model", max_position_embeddings=CONTEXT, **MODELS[model])
    drafters = (write_drafter(folder / "head", drafter),)
    return VerifierOptions(model=str(folder / "model"), drafter=drafters, max_num_seqs=STREAMS)


def serve(driver, nodes):
    """A prompt of several chunks, and then streams that end one by one."""
    for lengths in ([9000], [40 + n for n in range(STREAMS)]):
        opens = [
            Open(sequence_id=n + 1, prompt_token_ids=[n + 3, 0, 1, 0] * (length // 4))
            for n, length in enumerate(lengths)
        ]
        for number, each in enumerate(opens):
            each.sampling.max_tokens, each.sampling.ignore_eos = 30 + number, True
            each.sampling.temperature, each.sampling.top_p, each.sampling.logprobs = 1, 0.9, 5
        updates = driver.turn(*opens)
        while sum(bool(update.finish_reason) for update in updates) < len(opens):
            assert not any(update.refusal for update in updates)
            updates += driver.turn()
        nodes += [len(update.drafted_sources) for update in updates]


@pytest.mark.parametrize(
    ("model", "drafter"),
    [
        ("qwen3.5", "mtp"),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in [
                *(("llama", each) for each in ("eagle3", "dflash", "dflash2", "dspark", "self")),
                ("qwen3.5", "self"),
                ("deepseek", "mtp"),
                ("gemma4", "assistant"),
                *((each, "suffix") for each in MODELS),
            ]
        ),
    ],
)
def test_no_step_takes_more_than_the_warm_up_and_nothing_stays_held(
    gpu, model, drafter, tmp_path, monkeypatch
):
    options, rows = options_for(tmp_path, model, drafter), step_rows(None, True)
    monkeypatch.setattr(padding, "BATCHES", (4, 64))  # fewer graphs, with one of the largest
    monkeypatch.setattr(padding, "WIDTHS", (1, 8, 16))
    uncommitted, nodes = max_uncommitted_rows(STREAMS), []
    with gpu:
        target = Target(options, RankGroup(), None)
        reserved = gpu.most_taken_by(lambda: target.warm_up(rows, STREAMS + uncommitted, 16))
        memory = torch.empty(BLOCKS, target.block_bytes, dtype=torch.uint8, device=META)
        monkeypatch.setattr("verifier_svc.target.map_slice", lambda _: memory)
        graphs = gpu.most_taken_by(lambda: target.map([None]))

        config = target.checkpoint.config
        groups = sharding.groups(options.parallelism, config, target.block_bytes, 16, rows)
        pool = Coordinator(LocalService(BLOCKS), "", groups)
        scheduler = Scheduler(pool, STREAMS, rows, uncommitted)
        runner = Runner(target, sampler_factory(Vocabulary(target.checkpoint)), "raw_logprobs")
        proposers = create_proposers(Context(options, target, runner, COST(), scheduler.reserve))
        policy = DraftPolicy(15, "none", COST(), 2, target.trees)
        monkeypatch.setattr(policy, "prefill_rows", lambda: rows)
        driver = Driver(scheduler, runner, proposers, policy=policy, max_length=CONTEXT)
        idle = gpu.held
        taken = gpu.most_taken_by(lambda: serve(driver, nodes))
    assert max(nodes) >= 7 and taken <= reserved
    assert gpu.held - idle < 64 << 20  # 8 MiB for each of FlashInfer's eager wrappers
    assert graphs < 2 << 30 and gpu.replays


@pytest.mark.parametrize("model", ["llama", "qwen3.5"])
def test_a_draft_models_largest_pass_takes_no_more_than_its_warm_up(gpu, model, tmp_path):
    spans = [Span([n, n + 1, n + 2], 9, 9 + CHUNK_TOKENS, settled=31) for n in range(STREAMS)]
    with gpu:
        loaded = Target(options_for(tmp_path, model), RankGroup(), None)
        reserved = gpu.most_taken_by(lambda: loaded.warm_up(*WARM_UP_ROWS, 16))
        decoder, cache = loaded.model, loaded.model.passes.private_cache(STREAMS + 2, 16)
        tokens, idle = [0] * STREAMS * CHUNK_TOKENS, gpu.held
        taken = gpu.most_taken_by(
            lambda: decoder.logits(decoder.forward(tokens, spans, cache)[:256])
        )
    assert taken <= reserved and gpu.held - idle < 64 << 20


def test_the_largest_image_and_the_kept_ones_fit_beside_a_pass(gpu, tmp_path):
    tower = {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "out_hidden_size": 1024,
    }
    tower = FAMILIES["qwen3-vl"].wrapper["vision_config"] | tower
    text = json.loads((write_seeing(tmp_path, "qwen3-vl") / "config.json").read_text())[
        "text_config"
    ]
    text |= {"hidden_size": 1024, "max_position_embeddings": CONTEXT}
    edit_json(tmp_path / "config.json", vision_config=tower, text_config=text)
    edit_json(tmp_path / "preprocessor_config.json", max_pixels=1 << 24)

    def take(size):
        return torch.empty(size, dtype=torch.uint8, device=META)

    def warm_up():
        with reserving_for_images(encoder):
            take(2 << 30)

    def serve_image():
        _kept = take(256 << 20)
        for _ in encoder.pieces(tile):
            take(2 << 30)

    with gpu:
        options = VerifierOptions(model=str(tmp_path), drafter=("none",))
        encoder = Target(options, RankGroup(), None).image_encoder
        tile = Tile(rows=32, columns=128, pixels=bytes(3 * 4096 * 8**2))
        assert encoder.spec.takes(tile)
        assert gpu.most_taken_by(warm_up) >= gpu.most_taken_by(serve_image)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("llama", [10] * 4),
        ("qwen3-moe", [18] * 2),
        ("qwen3.5", [11, 11, 11, 15]),
        ("gpt-oss", [21, 21]),
        ("deepseek", [20, 28]),
        ("sparse-deepseek", [33, 41]),
        ("nemotron", [17, 6, 16]),
    ],
)
def test_a_layers_launches(gpu, model, expected, tmp_path, monkeypatch):
    """Of 16 decoding rows. And a pass that is replayed never waits for the device."""
    counts, call = [], Layer.__call__

    def counted(*arguments, **keywords):
        before, result = gpu.launches, call(*arguments, **keywords)
        counts.append(gpu.launches - before)
        return result

    options = options_for(tmp_path, model)
    monkeypatch.setattr(Layer, "__call__", counted)
    with gpu:
        decoder = Target(options, RankGroup(), None).model
        cache = decoder.passes.private_cache(16, 16, states=16)
        spans = [Span([n], 8, 9, state=n) for n in range(16)]
        decoder.forward([0] * 16, spans, cache)
        waits, replays = gpu.waits, gpu.replays
        decoder.forward([0] * 16, spans, cache)
    assert counts[-len(decoder.layers) :] == expected
    assert (gpu.waits, gpu.replays) == (waits, replays + 1)
