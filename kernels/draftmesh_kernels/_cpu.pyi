# The extension built from kernels/csrc/module.cpp. An `object` is a contiguous DLPack array.
from collections.abc import Callable, Sequence

def supported() -> list[Ops]: ...
def set_threads(count: int, /) -> None: ...
def sample(
    logits: object,
    temperatures: Sequence[float],
    keys: Sequence[int],
    ids: object,
    scores: object,
    /,
) -> None: ...
def route(
    logits: object,
    bias: object,
    top_k: int,
    groups: int,
    top_groups: int,
    sigmoid: bool,
    normalize: bool,
    scale: float,
    experts: object,
    weights: object,
    /,
) -> None: ...

class Ops:
    name: str
    def attend_piece(
        self,
        queries: object,
        keys: object,
        values: object,
        scale: float,
        causal: bool,
        y: object,
        lse: object,
        /,
    ) -> None: ...
    def rms_norm(self, x: object, weight: object, eps: float, y: object, /) -> None: ...
    def gated_silu(self, x: object, y: object, /) -> None: ...

class PackedMatrix:
    def __init__(
        self, ops: Ops, weight: object, scales: object, allocate: Callable[[int], object]
    ) -> None: ...
    def linear(self, x: object, bias: object, residual: object, y: object) -> None: ...
    def embed(self, ids: Sequence[int], y: object) -> None: ...

class PackedStack:
    def __init__(self, matrices: Sequence[PackedMatrix], /) -> None: ...
    def chosen(self, x: object, which: object, y: object) -> None: ...

class PagedCache:
    def __init__(
        self,
        ops: Ops,
        memory: object,
        element_bytes: int,
        layers: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        block_size: int,
        latent: int,
        first_slot: int,
        /,
    ) -> None: ...
    def latents(
        self, layer: int, blocks: Sequence[int], start: int, end: int, y: object, /
    ) -> None: ...
    def move(self, blocks: Sequence[int], source: int, target: int, /) -> None: ...

class PagedAttention:
    def __init__(
        self, cache: PagedCache, spans: Sequence[tuple[Sequence[int], int, int, Sequence[int]]], /
    ) -> None: ...
    def rope_and_store(
        self, layer: int, qkv: object, rotations: object, queries: object, /
    ) -> None: ...
    def store_latents(self, layer: int, keys: object, /) -> None: ...
    def attend(
        self, layer: int, queries: object, scale: float, window: int | None, y: object
    ) -> None: ...

class Tape:
    def linear(
        self, matrix: PackedMatrix, x: int, bias: object, residual: int | None, y: int
    ) -> None: ...
    def rms_norm(self, ops: Ops, x: int, weight: object, eps: float, y: int, /) -> None: ...
    def gated_silu(self, ops: Ops, x: int, y: int, /) -> None: ...
    def rope_and_store(self, layer: int, qkv: int, rotations: int, queries: int, /) -> None: ...
    def attend(
        self, layer: int, queries: int, scale: float, window: int | None, y: int
    ) -> None: ...
    def play(self, attention: PagedAttention, buffers: Sequence[object]) -> None: ...
