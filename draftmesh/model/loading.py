"""Sets up what a worker computes with: kernels, a model and its cache in the pool."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import product

import torch

import draftmesh_kernels
from draftmesh.config.drafters import MAX_BRANCHES
from draftmesh.config.images import ImageFlags
from draftmesh.config.options import ComputeFlags, WorkerOptions
from draftmesh.errors import DraftmeshError
from draftmesh.kv.attachment import Attachment
from draftmesh.kv.groups import Groups
from draftmesh.model.adapter_set import AdapterSet
from draftmesh.model.checkpoint import AnyCheckpoint, Checkpoint
from draftmesh.model.checkpoint.adapters import AdapterCheckpoint
from draftmesh.model.checkpoint.heads import HeadCheckpoint, another_model
from draftmesh.model.decoder import Decoder
from draftmesh.model.fingerprint import digest_of
from draftmesh.model.heads import HEADS, AnyHead
from draftmesh.model.layers.images import ImageRows
from draftmesh.model.ranks import RankGroup
from draftmesh.model.vision import find_vision, warn_text_only
from draftmesh.model.vision.encoder import ImageEncoder
from draftmesh.model.vision.spec import VisionSpec
from draftmesh.model.weights.adapters import AdapterWeights
from draftmesh.model.weights.loader import Loader, Settings
from draftmesh.model.weights.mmproj import MmprojWeights
from draftmesh.model.weights.opening import head_weights, open_weights
from draftmesh.model.weights.unused import require_head_used, require_model_used
from draftmesh.runtime import host, process
from draftmesh.runtime.devices import gpus
from draftmesh.runtime.transport.network import Network
from draftmesh_kernels import NO_ADAPTER, Filter, Kernels, Span
from draftmesh_kernels.interface import ONE_ARITHMETIC
from draftmesh_kernels.logprobs import logprobs_of

log = logging.getLogger(__name__)

_LARGE_HEAD = 20e6  # weights, from which a pass is bound by reading them


def _load_kernels(options: ComputeFlags, group: RankGroup, exact: bool) -> Kernels:
    local_ranks = group.parallelism.local.ranks
    gpu = next(iter(gpus(options.device, local_ranks)[group.rank % local_ranks :]), None)
    if gpu is not None and not torch.cuda.is_available():
        raise DraftmeshError(
            f"torch {torch.__version__} cannot use this GPU; install a build for its CUDA "
            "version, or use --device cpu"
        )
    available = draftmesh_kernels.available() if gpu is None else ["cuda", "reference"]
    name = "cuda" if options.kernels == "auto" and gpu is not None else options.kernels
    if name not in ("auto", *available):
        raise DraftmeshError(
            f"this {'processor' if gpu is None else 'GPU'} cannot run the {name} kernels; "
            f"set --kernels to one of auto, {', '.join(available)}"
        )
    threads = options.threads or max(1, host.cores() // local_ranks)
    try:
        return draftmesh_kernels.load(name, threads, gpu, not options.enforce_eager, exact)
    except draftmesh_kernels.SelfCheckError as error:
        raise DraftmeshError(str(error)) from None


def _is_exact(options: ComputeFlags, group: RankGroup) -> bool:
    """By default a CPU is, unless another flag asks for a form that is not."""
    on_gpu = bool(gpus(options.device))
    if options.exact is False or (on_gpu and not options.exact):
        return False
    old = on_gpu and torch.cuda.is_available() and torch.cuda.get_device_capability()[0] < 8
    obstacles = {
        "--kernels reference": options.kernels == "reference",
        "--mla-prefill expanded": options.mla_prefill == "expanded",
        "more than two ranks on GPUs": on_gpu and group.size > 2,
        "a GPU of a compute capability below 8.0": old,
    }
    for obstacle, found in obstacles.items():
        if found and options.exact:
            raise DraftmeshError(f"--exact does not hold with {obstacle}; drop one of them")
    return not any(obstacles.values())


def settings_for(
    options: ComputeFlags, checkpoint: AnyCheckpoint, group: RankGroup | None = None
) -> Settings:
    group, resolve = group or RankGroup(), checkpoint.config.resolve_dtype
    exact = _is_exact(options, group)
    return Settings(
        _load_kernels(options, group, exact),
        resolve(options.dtype),
        resolve(options.cache_dtype),
        options.quantization,
        "absorbed" if exact else options.mla_prefill,
        group,
        options.max_model_len,
        keeps_float16=options.dtype == "auto" or options.keep_float16,
    )


def require_finite(model: str, results: torch.Tensor) -> None:
    if not results.isfinite().all():
        raise DraftmeshError(
            f"the weights of {model} are damaged (they give NaN or infinite results); "
            "download or copy the checkpoint again"
        )


def probe_pass(model: Decoder, rows: int) -> Callable[[], torch.Tensor]:
    """Returns a function that runs a decoding pass outside the pool and gives its logits."""
    cache = model.passes.private_cache(rows, block_size=2)
    spans = [Span([row], 1, 2, settled=0) for row in range(rows)]
    return lambda: model.logits(model.forward([0] * rows, spans, cache))


def rounded_copy(checkpoint: Checkpoint, settings: Settings, quantization: str = "int4") -> Decoder:
    """The model in fewer bits, to draft with. It may load beside the target's passes."""
    weights, name = open_weights(checkpoint.files, checkpoint.config), checkpoint.name
    with enough_memory(f"a copy of {name} in {quantization}"):
        rounding = replace(settings, quantization=quantization)
        copy = Decoder(checkpoint.config, Loader(weights, rounding))
    host.return_freed_memory()
    log.info("loaded a copy of %s in %s", name, quantization)
    return copy


def _for_head(head: HeadCheckpoint, settings: Settings) -> Settings:
    """A draft need not be exact, so on a CPU a large head's floats are rounded to 8 bits."""
    is_large = sum(layer.weights_read(1) for layer in head.config.block.layers) >= _LARGE_HEAD
    rounds = is_large and settings.quantization == "none" and not settings.kernels.asynchronous
    return replace(settings, quantization="int8") if rounds else settings


class LoadedModel:
    """A model, and its head if it has one.

    Equal `fingerprint`s give equal answers. Equal `block_fingerprint`s give equal blocks,
    which hold the head's keys too, and have a slice for each rank.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: Settings,
        head: HeadCheckpoint | None = None,
        taps: Sequence[int] = (),
        adapters: Sequence[AdapterCheckpoint] = (),
        checks_head: bool = True,
        images: ImageFlags | None = None,
        end_tokens: Iterable[int] = (),
    ) -> None:
        """Without `checks_head`, the head may have been made for earlier weights.

        With `images`, the first rank also loads the model's image encoder, if it has one.
        The `end_tokens` enter the fingerprint: they end answers, and a grammar allows them.
        They change no block.
        """
        config = checkpoint.config
        weights = open_weights(checkpoint.files, config)
        identity = head.identity if head and checks_head and weights.original else None
        if head and identity and identity != weights.identity():
            raise another_model(head, checkpoint)
        require_model_used(weights, config)
        its = head and head_weights(head)
        if checks_head and head and its and head.files is not checkpoint.files:
            require_head_used(its, head.config)
        self.head: AnyHead | None = None
        group, arithmetic = settings.group, settings.kernels.arithmetic
        in_blocks: list[object] = [group.parallelism]
        self.vision: VisionSpec | None = None
        self.image_encoder: ImageEncoder | None = None
        encoder_facts = self._load_encoder(checkpoint, settings, images) if images else []
        with group.failing_together(), enough_memory(checkpoint.name):
            self.model = Decoder(
                config, load := Loader(weights, settings), head.config.taps if head else taps
            )
            if head and its:
                build, rounded = HEADS[head.config.kind], _for_head(head, settings)
                self.head = build(head.config, Loader(its, rounded), self.model)
                its.note("" if rounded is settings else rounded.quantization)
        if head and its and self.head:
            digest = its.digest(group)
            if not head.config.assistant:  # which writes to no block
                in_blocks += [head.config, self.head.passes.variant, digest]
        require_finite(checkpoint.name, probe_pass(self.model, rows=1)())
        log.info(
            "loaded %s: %s, %s kernels", checkpoint.name, settings.dtype, settings.kernels.name
        )
        facts: list[object] = [config, settings.dtype, settings.cache_dtype, settings.quantization]
        facts += [arithmetic, draftmesh_kernels.ARITHMETIC_VERSION, self.model.passes.variant]
        facts += [weights.digest(group), *encoder_facts]
        if arithmetic != ONE_ARITHMETIC:  # the others may round by the size of a rank's share
            facts.append(group.parallelism)
        self.fingerprint = digest_of([*facts, sorted(end_tokens)])
        self.block_fingerprint = digest_of([*facts, *in_blocks])
        self._slots = load.slots
        self.use_adapters(self.pack_adapters([*map(AdapterWeights, adapters)]))

    def _load_encoder(
        self, checkpoint: Checkpoint, settings: Settings, flags: ImageFlags
    ) -> list[object]:
        """Returns what it adds to the fingerprint. Only one that --mmproj names must load."""
        group, first = settings.group, settings.group.rank == 0
        if not (vision := find_vision(checkpoint, flags, settings.max_model_len, first)):
            return []
        files, config, problem = checkpoint.files, checkpoint.config, ""
        with group.failing_together(), enough_memory(checkpoint.name):
            try:
                mmproj = vision.mmproj
                weights = MmprojWeights(mmproj) if mmproj else open_weights(files, config)
                if first:
                    encoder = ImageEncoder(vision.spec, Loader(weights, settings).for_tokens())
                    require_finite(weights.model, encoder.probe())
                    self.image_encoder = encoder
            except DraftmeshError as error:
                if flags.mmproj:
                    raise
                warn_text_only(checkpoint, problem := str(error))
        if any(group.texts(problem)):
            self.image_encoder = None
            return []
        self.vision = vision.spec
        return [vision.spec, weights.digest(group)]

    @property
    def progress(self) -> int:
        return self.model.progress + (self.image_encoder.progress if self.image_encoder else 0)

    def pack_adapters(self, adapters: Sequence[AdapterWeights]) -> AdapterSet:
        with enough_memory("the adapters"):
            return AdapterSet(adapters, self._slots, self.fingerprint, self.model.settings.group)

    def use_adapters(self, adapters: AdapterSet) -> None:
        adapters.use()
        self.adapter_set, self.adapters = adapters, adapters.fingerprints

    def warm_up(self, chunk_rows: int, logit_rows: int, block_size: int) -> None:
        """For a GPU: compiles each kind of pass, and has torch hold the memory of the largest."""
        model, head, kernels = self.model, self.head, self.model.kernels
        end = 2 * chunk_rows + 1
        blocks = range((end + 3) // block_size + 1)
        cache = model.passes.private_cache(len(blocks), block_size)
        head_cache = head and head.passes.private_cache(len(blocks), block_size)
        tree = [-1, -1] if cache.trees and (not head_cache or head_cache.trees) else [-1, 0]
        # The large ones last: recording a graph has torch give back the memory that it holds.
        small = [(end, end + 1, []), (end, end + 3, tree)]
        sizes = [*small, (1, chunk_rows + 1, []), (chunk_rows + 1, end, [])]
        adapters = [NO_ADAPTER, 0] if self.adapters else [NO_ADAPTER]
        for (start, stop, parents), adapter in product(sizes, adapters):
            pools = range(model.settings.group.parallelism.pools)
            spans = [Span(blocks, start, stop, parents, rank, adapter) for rank in pools]
            tokens = [0] * (stop - start) * len(pools)
            images = self._blank_images(len(tokens)) if start < end else None
            features = model.forward(tokens, spans, cache, images)
            # An adapter may have an output layer of its own, and only some of the rows.
            count = min(logit_rows, len(tokens))
            logits = model.logits(features[:count], [NO_ADAPTER, *[adapter] * (count - 1)])
            if head and head_cache:
                head.warm_up(features, spans, head_cache, logit_rows)
            # Sampling may hold them processed, scaled, and apart for the rows that want logprobs.
            processed, *copies = (logits.clone() for _ in range(3))
            kernels.filter(processed, {0: Filter(1)})
            for count in (min(MAX_BRANCHES, logits.shape[1]), 1):
                picks, _ = kernels.sample(processed, [1] * len(logits), [0] * len(logits), count)
            logprobs_of(copies[0], picks, 1, raw=False)
            del logits, processed, copies

    def _blank_images(self, rows: int) -> ImageRows | None:
        if not self.vision:
            return None
        width = self.model.config.hidden_size * (1 + len(self.vision.deepstack))
        features = torch.zeros(rows, width, device=self.model.kernels.device)
        return ImageRows([*range(rows)], features, self.vision.bidirectional)


@contextmanager
def enough_memory(model: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        torchs = "allocate memory" in str(error) or isinstance(error, torch.OutOfMemoryError)
        if isinstance(error, RuntimeError) and not torchs:
            raise
        raise DraftmeshError(
            f"too little memory to load {model} ({error}); use a smaller model"
        ) from None


def attached(
    options: WorkerOptions,
    pool: str,
    block_bytes: int,
    slices: int,
    devices: list[int],
    own_device: int | None = None,
) -> closing[Attachment]:
    """Call after the warm-up: a pool of size auto takes what is free on the GPUs then."""
    channel = Network(options.mesh_tls_dir).channel(options.kvcache_address)
    attachment = Attachment(channel, pool, block_bytes, process.abort, slices, devices, own_device)
    return closing(attachment)


def longest_sequence(
    options: ComputeFlags, checkpoint: Checkpoint, groups: Groups, blocks: int
) -> int:
    """That the flags, the model and a pool all allow."""
    context = checkpoint.config.max_length
    return min(options.max_model_len or context, context, groups.longest(blocks))
