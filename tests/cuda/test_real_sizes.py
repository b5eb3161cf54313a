"""Memory and launches on meta tensors. Models have their real widths, and a few of their layers."""

import json
import math
import tracemalloc
from dataclasses import replace
from itertools import count

import pytest
import torch
from safetensors.torch import save_file

from draftmesh.config.options import LoraModule, VerifierOptions, step_rows
from draftmesh.drafting.proposers.draft_model.cache import CHUNK_TOKENS
from draftmesh.drafting.proposers.draft_model.loading import WARM_UP_ROWS
from draftmesh.kv.coordinator import Coordinator
from draftmesh.model import sharding
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.adapters import EMBEDDINGS, OUTPUT, adaptable_modules, tensor_names
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.layers.layer import Layer
from draftmesh.model.ranks import RankGroup
from draftmesh.sampling.sampler import sampler_factory
from draftmesh.v1.common_pb2 import Open, Tile
from draftmesh_kernels import Span
from draftmesh_kernels.cuda import CudaKernels, padding
from draftmesh_kernels.cuda.exact import ExactKernels
from draftmesh_kernels.interface import max_uncommitted_rows
from support.assistants import write_assistant
from support.checkpoints import edit_json
from support.dflash import DFLASH2, DSPARK, write_head
from support.driver import COST, Driver
from support.eagle3 import write_eagle3
from support.fakes import LocalService
from support.meta_gpu import META, MetaGpu, aten, write_config
from support.vision import write_seeing
from verifier_svc.images import Images
from verifier_svc.proposers import Context, create_proposers
from verifier_svc.runner import Runner
from verifier_svc.scheduler import Scheduler
from verifier_svc.speculation.policy import DraftPolicy
from verifier_svc.target import Target
from verifier_svc.warm_up import warm_up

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


def options_for(folder, model, drafter="none", **flags):
    write_config(folder / "model", max_position_embeddings=CONTEXT, **MODELS[model])
    flags |= {"drafter": (write_drafter(folder / "head", drafter),), "max_num_seqs": STREAMS}
    return VerifierOptions(model=str(folder / "model"), **flags)


def write_adapter(folder, base):
    """Of rank 16, for every matrix that can have one."""
    config = Checkpoint(str(base)).config
    tokens, size, tensors = config.vocab_size, config.hidden_size, {}
    ends = {EMBEDDINGS: (size, tokens), OUTPUT: (tokens, size)}
    for module, (outputs, inputs) in (adaptable_modules(config) | ends).items():
        a, b = tensor_names(module)
        tensors |= {a: torch.zeros(16, inputs).half(), b: torch.zeros(outputs, 16).half()}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 16, "lora_alpha": 16}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return LoraModule("tuned", str(folder))


def opening(number, length, **fields):
    sampling = {"max_tokens": 30 + number, "ignore_eos": True}
    sampling |= {"temperature": 1, "top_p": 0.9, "logprobs": 5}
    tokens = [number + 3, 0, 1, 0] * (length // 4)
    return Open(sequence_id=number + 1, prompt_token_ids=tokens, sampling=sampling, **fields)


def answer(driver, *arrivals):
    """Each of `arrivals` has one turn's new requests. Returns the most nodes of a tree."""
    updates = [update for opens in arrivals for update in driver.turn(*opens)]
    while sum(bool(update.finish_reason) for update in updates) < sum(map(len, arrivals)):
        assert not [update.refusal for update in updates if update.refusal]
        updates += driver.turn()
    return max(len(update.drafted_sources) for update in updates)


def serve_texts(driver, target):
    """A prompt of several chunks for each pool, and then streams that end one by one."""
    adapters = [{"adapter": n, "adapter_fingerprint": f} for n, f in target.adapters.items()] + [{}]
    pools = target.group.parallelism.pools
    for lengths in ([9000] * pools, [40 + n for n in range(STREAMS)] * pools):
        opens = [opening(n, size, **adapters[n % len(adapters)]) for n, size in enumerate(lengths)]
        nodes = answer(driver, opens)
    assert nodes >= 7


def check_memory(gpu, options, monkeypatch, serve=serve_texts):
    """Of rank 0, which does all that the others do."""
    rows, uncommitted = step_rows(None, True), max_uncommitted_rows(STREAMS)
    monkeypatch.setattr(padding, "BATCHES", (4, 64))  # fewer graphs, with one of the largest
    monkeypatch.setattr(padding, "WIDTHS", (1, 8, 16))
    with gpu:
        target = Target(options, RankGroup(options.parallelism, sums=True), None)
        reserved = gpu.most_taken_by(lambda: warm_up(target, rows, uncommitted))
        own_bytes = target.block_bytes // options.parallelism.slices
        memory = torch.empty(BLOCKS, own_bytes, dtype=torch.uint8, device=META)
        monkeypatch.setattr("verifier_svc.target.map_slice", lambda _: memory)
        graphs = gpu.most_taken_by(lambda: target.map([None]))

        config, encoder = target.checkpoint.config, target.image_encoder
        groups = sharding.groups(options.parallelism, config, target.block_bytes, 16, rows)
        schedulers = [
            Scheduler(Coordinator(LocalService(BLOCKS), "", groups), STREAMS, rows, uncommitted)
            for _ in range(options.parallelism.pools)
        ]
        images = encoder and Images(encoder, COST(), 1, count(step=4e6).__next__)
        samplers = sampler_factory(Vocabulary(target.checkpoint))
        runner = Runner(target, samplers, "raw_logprobs", images)

        def reserve(sequence, nodes):
            return schedulers[sequence.dp_rank].reserve(sequence, nodes)

        proposers = create_proposers(Context(options, target, runner, COST(), reserve))
        policy = DraftPolicy(15, "none", COST(), 2, target.trees)
        monkeypatch.setattr(policy, "prefill_rows", lambda: rows)
        driver = Driver(
            schedulers[0],
            runner,
            proposers,
            policy=policy,
            max_length=CONTEXT,
            vision=target.vision,
            other_schedulers=schedulers[1:],
        )
        driver.engine.serve("", target.adapters)
        idle = gpu.held
        taken = gpu.most_taken_by(lambda: serve(driver, target))
    assert taken <= reserved
    assert gpu.held - idle < 64 << 20  # 8 MiB for each of FlashInfer's eager wrappers
    assert graphs < 2 << 30 and gpu.replays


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
    check_memory(gpu, options_for(tmp_path, model, drafter), monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["llama", "deepseek"])
def test_memory_with_an_adapter(gpu, model, tmp_path, monkeypatch):
    options = options_for(tmp_path, model, "suffix")
    adapter = write_adapter(tmp_path / "adapter", options.model)
    check_memory(gpu, replace(options, lora_modules=(adapter,)), monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "drafter", "data_parallel"),
    [("llama", "dflash", False), ("qwen3.5", "mtp", False), ("deepseek", "mtp", True)],
)
def test_memory_on_two_ranks(gpu, model, drafter, data_parallel, tmp_path, monkeypatch):
    flags = {"tensor_parallel_size": 2, "data_parallel_attention": data_parallel}
    check_memory(gpu, options_for(tmp_path, model, drafter, **flags), monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3"])
def test_memory_with_images_that_overtake_one_another(gpu, name, tmp_path, monkeypatch):
    """With a small vocabulary, so that the logits' reserve hides nothing."""
    config = json.loads((write_seeing(tmp_path, name) / "config.json").read_text())
    text = config["text_config"] | {"hidden_size": 2048, "max_position_embeddings": CONTEXT}
    text |= {"intermediate_size": 6144}
    tower = config["vision_config"] | {"hidden_size": 1152, "intermediate_size": 4304}
    if name == "gemma3":
        tower |= {"num_attention_heads": 16, "image_size": 256}
        processor = {"size": {"height": 256, "width": 256}}
        text |= {"sliding_window": 1024}
    else:
        tower |= {"num_heads": 16, "out_hidden_size": 2048}
        processor = {"max_pixels": 1 << 24}
    sizes = {"vision_config": tower, "text_config": text, "mm_tokens_per_image": 256}
    edit_json(tmp_path / "config.json", **sizes)
    edit_json(tmp_path / "preprocessor_config.json", **processor)

    def serve(driver, target):
        spec, arrivals = target.vision, []
        side = math.isqrt(spec.max_tile_tokens)
        for number in range(6):
            rows = side if spec.input.side else side - number
            pixels = bytes(3 * rows * side * spec.input.token_side**2)
            tiles = [
                Tile(start=start, rows=rows, columns=side, pixels=pixels, digest=bytes([number, n]))
                for n, start in enumerate(range(1, 700, rows * side + 1))
            ]
            # The next, smaller and more urgent, comes when this one is in the middle of a layer.
            arrivals += [[opening(number, 4400, tiles=tiles, priority=-number)], *[[]] * 4]
        answer(driver, *arrivals)

    options = VerifierOptions(model=str(tmp_path), drafter=("none",), max_num_seqs=STREAMS)
    check_memory(gpu, options, monkeypatch, serve)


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


@pytest.mark.parametrize(
    ("model", "drafter"),
    [
        ("qwen3.5", "mtp"),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in [("deepseek", "mtp"), ("sparse-deepseek", "none")]
        ),
    ],
)
def test_the_hosts_work_on_a_pass_does_not_grow_with_the_context(gpu, model, drafter, tmp_path):
    """By the memory that Python and numpy take, with FlashInfer's own Python."""

    def most_bytes(length):
        lists = [[*range(length // 2)] for _ in range(4)]
        for _ in range(3):  # the last follows one that has sent the lists and filled rope's table
            for blocks in lists:
                blocks.append(0)
            spans = [Span(b, length - 4, length, tree, state=n) for n, b in enumerate(lists)]
            tracemalloc.start()
            features = decoder.forward([0] * 16, spans, cache)
            if head:
                head.forward([0] * 16, head.states(features), spans, head_cache)
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        return peak

    with gpu:
        target = Target(options_for(tmp_path, model, drafter), RankGroup(), None)
        decoder, head = target.model, target.head
        cache = decoder.passes.private_cache(CONTEXT // 2, 2, states=4)
        head_cache = head and head.passes.private_cache(CONTEXT // 2, 2)
        tree = [-1, -1, 0] if cache.trees else [-1, 0, 1]
        short, long = most_bytes(600), most_bytes(CONTEXT - 8)
    assert gpu.replays and long < short + CONTEXT  # one list in int32 has twice as many bytes


@pytest.mark.parametrize("model", ["qwen3.5", "deepseek", "gpt-oss"])
def test_with_exact_no_product_or_sum_is_torchs(gpu, model, tmp_path, monkeypatch):
    """cuBLAS would split a float matrix's inputs as it sees fit for the batch."""
    monkeypatch.setattr("draftmesh.model.loading._load_kernels", lambda *_: ExactKernels(META))
    with gpu:
        decoder = Target(
            options_for(tmp_path, model, mla_prefill="absorbed"), RankGroup(), None
        ).model
        cache = decoder.passes.private_cache(20, 16)
        gpu.operations.clear()
        for start, end in [(0, 300), (300, 301)]:
            decoder.logits(
                decoder.forward([0] * (end - start), [Span(range(20), start, end)], cache)
            )
    summing = {aten.mm, aten.bmm, aten.addmm, aten.sum, aten.mean, aten._softmax}
    assert gpu.operations and not gpu.operations & summing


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
