# The extension built from kernels/csrc/module.cpp. An `object` is a contiguous DLPack array.
from collections.abc import Callable, Sequence

def supported() -> list[Ops]: ...
def page_in(memory: object, /) -> None: ...
def set_threads(count: int, nodes: Sequence[Sequence[int]], /) -> None: ...
def start_timing_tasks() -> None: ...
def stop_timing_tasks() -> list[tuple[int, list[int]]]: ...

class Ops:
    name: str
    inexact: Ops | None

_Allocate = Callable[[int], object]

class PackedMatrix:
    @staticmethod
    def floats(
        ops: Ops, allocate: _Allocate, weight: object, compress: bool, /
    ) -> PackedMatrix: ...
    @staticmethod
    def int8(ops: Ops, allocate: _Allocate, weight: object, scales: object, /) -> PackedMatrix: ...
    @staticmethod
    def fp8(
        ops: Ops, allocate: _Allocate, weight: object, scales: object, block: int, /
    ) -> PackedMatrix: ...
    @staticmethod
    def grouped(ops: Ops, allocate: _Allocate, /, **layout: object) -> PackedMatrix: ...

class PackedStack:
    def __init__(self, matrices: Sequence[PackedMatrix], /) -> None: ...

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
    def move(self, blocks: Sequence[int], source: int, target: int, /) -> None: ...

class Prepared: ...

class PagedAttention(Prepared):
    def __init__(
        self,
        cache: PagedCache,
        spans: Sequence[tuple[Sequence[int], int, int, Sequence[int], int]],
        /,
    ) -> None: ...

class StateCache:
    def __init__(self, ops: Ops, memory: object, /, *shape: int) -> None: ...
    def commit(self, paths: Sequence[tuple[int, Sequence[int]]], /) -> None: ...

class Recurrence(Prepared):
    def __init__(
        self, cache: StateCache, spans: Sequence[tuple[int, bool, int, Sequence[int]]], /
    ) -> None: ...

class Tape:
    def __init__(self, capacity: int, traced: Sequence[Prepared], /) -> None: ...
    def record_python(self, function: Callable[[int], None], /) -> None: ...
    def select(self, keys: object, key: int, /) -> None: ...
    def select_all(self) -> None: ...
    def set_ends(self, inputs: Sequence[object], result: object, /) -> None: ...
    def play(self, parts: Sequence[Prepared], inputs: Sequence[object], y: object, /) -> None: ...

class SharedMemory:
    def __init__(self, memory: object, rank: int, ranks: int, timeout_s: float, /) -> None: ...

def gumbel_of(key: int, ids: Sequence[int], /) -> list[float]: ...
def choices(
    logits: object,
    rows: Sequence[int],
    temperatures: Sequence[float],
    keys: Sequence[int],
    count: int,
    sharpness: float,
    /,
) -> list[tuple[list[int], list[float]]]: ...

# The kernels, for `tape.call`. Each takes a tape or None, then what its C++ function does.
attend: Callable[..., None]
attend_all: Callable[..., None]
attend_chosen: Callable[..., None]
attend_piece: Callable[..., None]
choose_keys: Callable[..., None]
chosen: Callable[..., None]
copy_columns: Callable[..., None]
cos: Callable[..., None]
delta_net: Callable[..., None]
embed: Callable[..., None]
exp: Callable[..., None]
filter: Callable[..., None]
gated_clamped: Callable[..., None]
gated_gelu: Callable[..., None]
gated_silu: Callable[..., None]
gather: Callable[..., None]
gelu_erf: Callable[..., None]
gelu_tanh: Callable[..., None]
layer_norm: Callable[..., None]
linear: Callable[..., None]
load_latents: Callable[..., None]
log: Callable[..., None]
logprobs: Callable[..., None]
look_up: Callable[..., None]
mamba: Callable[..., None]
merge: Callable[..., None]
relu2: Callable[..., None]
rms_norm: Callable[..., None]
rope_and_store: Callable[..., None]
rotate: Callable[..., None]
route: Callable[..., None]
sample: Callable[..., None]
shortlist_logits: Callable[..., None]
scale_add: Callable[..., None]
scale_add_chosen: Callable[..., None]
sigmoid_gate: Callable[..., None]
sin: Callable[..., None]
soft_cap: Callable[..., None]
store_latents: Callable[..., None]
subtract: Callable[..., None]
tanh: Callable[..., None]
weighted_sum: Callable[..., None]
convolve_blocks: Callable[..., None]
