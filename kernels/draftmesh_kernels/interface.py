"""What every back end provides. Activations and logits are float32 tensors on its device."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from draftmesh_kernels.filters import Filter
from draftmesh_kernels.formats import Weight

FP8_MAX = 448.0
NO_ADAPTER = -1
ONE_ARITHMETIC = "cpu"  # that of docs/arithmetic.md


@dataclass(frozen=True)
class CacheShape:
    """Of a group of layers. An fp8 cache is e4m3 and saturates; its scales are in the weights."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    block_size: int  # tokens
    dtype: torch.dtype
    # Above 0, for MLA: there is one kv head, and its value is this many of its key's elements.
    latent: int = 0
    first_slot: int = 0  # slots before it are never written, and no row attends to them
    chosen: int = 0  # above 0, for sparse MLA: the most keys that a row attends to

    @property
    def value_dim(self) -> int:
        return self.latent or self.head_dim

    @property
    def block_bytes(self) -> int:
        values = self.layers * self.kv_heads * self.head_dim * (1 if self.latent else 2)
        return values * self.block_size * self.dtype.itemsize


@dataclass(frozen=True)
class StateShape:
    """Of the recurrent layers. Each has a matrix a value head, and its convolution's history."""

    layers: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    delta_rule: bool = True  # false for Mamba-2, whose C, B and x are the queries, keys and values

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def values(self) -> int:
        """The float32 values of one sequence's state."""
        matrices = self.value_heads * self.key_dim * self.value_dim
        return self.layers * (matrices + self.channels * (self.conv_width - 1))


class DeltaNetWeights(NamedTuple):
    convolution: Tensor  # [conv_width * channels], from the oldest input's on
    rates: Tensor  # [value_heads]
    step_bias: Tensor  # [value_heads]
    norm: Tensor  # [value_dim]
    eps: float


class MambaWeights(NamedTuple):
    convolution: Tensor  # these three are as above
    rates: Tensor
    step_bias: Tensor
    convolution_bias: Tensor  # [channels]
    skip: Tensor  # [value_heads]: how much of its value is added to a head's result


@dataclass(frozen=True)
class Routing:
    """How a token chooses `top_k` experts, from the best `top_groups` of `groups` equal runs."""

    top_k: int
    groups: int = 1
    top_groups: int = 1
    # Sigmoid scores, and a group as good as its best two. Else softmax, and as its best one.
    sigmoid: bool = False
    normalize: bool = False  # the chosen scores, to a sum of 1
    scale: float = 1.0


@dataclass(frozen=True)
class Span:
    """One sequence's rows in a pass: slots `[start, end)` of its blocks.

    The last `len(parents)` slots before `end` are the nodes of a tree, and the slots before them
    are its trunk, a plain sequence. `parents[i]` is an earlier node, or -1 for the trunk's end.
    A row attends to the path that leads to it. Slots before `start` are already in the cache.
    """

    blocks: Sequence[int]  # a GPU remembers it, so it may grow later but not change otherwise
    start: int
    end: int
    parents: Sequence[int] = ()
    rank: int = 0  # whose pool has the blocks, where ranks have one each; kernels ignore it
    adapter: int = NO_ADAPTER  # the number of its LoRA adapter; kernels ignore that too
    _: KW_ONLY
    # For each windowed group with a table of its own, the first slot that it has, and its blocks
    # from there on. Kernels ignore these, and get a span for each group.
    windows: Sequence[tuple[int, Sequence[int]]] = ()
    dropped: int = 0  # in such a span, the tokens before its slot 0
    absent: bool = False  # for GPUs: its rows are another rank's, so they store and read nothing
    # For GPUs, and no tree: its rows also see the later ones. A window still counts from each row.
    bidirectional: bool = False
    state: int = 0  # which recurrent state is that of the slots before `start`
    settled: int | None = None  # see `committed_rows`; by default, all of the trunk's
    unread: int = 0  # leading rows that only fill the cache, and whose features may be zeros
    # The first slot, rows and columns of each of the sequence's images. Kernels ignore these.
    images: Sequence[tuple[int, int, int]] = ()

    @property
    def trunk(self) -> int:
        return self.end - len(self.parents)

    @property
    def committed_rows(self) -> int:
        """The leading rows over which the pass itself advances the recurrent state."""
        return self.trunk - self.start if self.settled is None else self.settled

    def row_parents(self) -> list[int]:
        """The row before each row on its path, or -1 for the slot before `start`."""
        if (trunk_rows := self.trunk - self.start) < 0:
            raise ValueError("a tree must be computed whole on a recurrent state")
        return [*range(-1, trunk_rows - 1), *(trunk_rows + parent for parent in self.parents)]

    def positions(self) -> list[int]:
        """Each row's distance from the sequence's first token."""
        trunk = self.trunk
        nodes: list[int] = []
        for parent in self.parents:
            nodes.append(trunk if parent < 0 else nodes[parent] + 1)
        return [*range(self.start, trunk), *nodes[max(0, self.start - trunk) :]]


def max_uncommitted_rows(sequences: int) -> int:
    """Of a pass on a GPU: the nodes of its trees, and the rows that follow a snapshot."""
    return min(512, 32 * sequences)


Choices = tuple[list[int], list[float]]  # a row's best tokens, and their shares among those
Move = tuple[Sequence[int], int, int]  # a sequence's blocks, a slot, and the slot to copy it to
Layers = Callable[..., Tensor]  # takes what each cache prepared, then tensors with a row each
Partial = tuple[Tensor, Tensor]  # attention `[rows, heads, size]`, and its log-sum-exp in base e


class Matrix(Protocol):
    """Weights `[outputs, inputs]`, in the back end's own layout."""

    def linear(
        self, x: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """`x @ weight.T + bias + residual`."""

    def embed(self, ids: Sequence[int]) -> Tensor:
        """`weight[ids]`, so that tied embeddings are held once."""


class Stack(Protocol):
    """Matrices of one shape: a layer's experts, or one for each head."""

    def chosen(self, x: Tensor, which: Tensor) -> Tensor:
        """Row `x[i]` through matrix `which[i]` (int32), or zeros if there is no such matrix.

        `which` has any shape, and x has one more dimension. x may have size 1 where `which` has
        its last dimension: that row goes through each of those matrices.
        """

    def each(self, x: Tensor) -> Tensor:
        """`[rows, matrices, inputs]` to `[rows, matrices, outputs]`."""


class Attention(Protocol):
    """The attention of one pass. Its rows are those of its spans, in order."""

    def rope_and_store(self, layer: int, qkv: Tensor, rotations: Tensor) -> Tensor:
        """Writes the rows' rotated keys and their values; returns their rotated queries.

        qkv is `[rows, (heads + 2 * kv_heads) * head_dim]`. rotations is `[rows, head_dim]`,
        cosines then sines; element i of a head turns with element i + head_dim / 2.
        """

    def store_latents(self, layer: int, keys: Tensor) -> None:
        """In place of that for MLA: writes `[rows, head_dim]`, already rotated."""

    def attend(
        self,
        layer: int,
        queries: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attends to each row's path, or to its last `window` tokens (never with MLA).

        From `[rows, heads * head_dim]` to `[rows, heads * value_dim]`. `sinks` has for each head
        a score, already scaled, that joins its softmax with a value of zeros (never with MLA).
        """


class SparseAttention(Attention, Protocol):
    """That of a cache with `chosen`. A layer that chooses has an index key at each key's end."""

    def choose_keys(self, layer: int, queries: Tensor, weights: Tensor) -> Tensor:
        """The best slots of each row's path, in order: int32 `[rows, chosen]`, padded with -1.

        A slot's score is the sum over heads of `weight * relu(query . index key)`. queries are
        `[rows, heads * size]` and weights `[rows, heads]`. Ties go to the lower slot.
        """

    def attend_chosen(self, layer: int, queries: Tensor, slots: Tensor, scale: float) -> Tensor:
        """As `attend`, to those slots. A query may be shorter than a key, and meets its start."""


class Recurrence(Protocol):
    """The recurrent layers' part in one pass. Its rows are those of its spans, in order."""

    def delta_net(self, layer: int, x: Tensor, weights: DeltaNetWeights) -> Tensor:
        """The gated delta rule, from each row's parent's state. See `reference_states.advance`.

        x is `[rows, (queries, keys, values, gates, betas, steps)]`, before the convolution and
        any activation. Returns `[rows, value_heads * value_dim]`, normalised and gated.
        """

    def mamba(self, layer: int, x: Tensor, weights: MambaWeights) -> Tensor:
        """The same for Mamba-2. x has no betas, and the result is gated but not normalised."""


class StateCache(Protocol):
    """The recurrent states of the running sequences. A span that starts at 0 starts from zeros."""

    trees: bool

    def attention(self, spans: Sequence[Span]) -> Recurrence: ...

    def commit(self, paths: Sequence[tuple[int, Sequence[int]]]) -> None:
        """Advances each state over some uncommitted rows of the last span that named it.

        A GPU has only the latest `max_uncommitted_rows` of all spans' uncommitted rows.
        """


Others = Sequence[tuple["KVCache | StateCache", Sequence[Span]]]  # further caches of one pass


class KVCache(Protocol):
    """A view of a pool. The layout within a block is the back end's."""

    shape: CacheShape
    trees: bool  # false if it wants every span's parents to be a chain

    def attention(self, spans: Sequence[Span]) -> Attention: ...

    def run(
        self, spans: Sequence[Span], layers: Layers, *inputs: Tensor, others: Others = ()
    ) -> Tensor:
        """`layers(its attention, those of the others, *inputs)`, or a replay of such a call.

        So `layers` may only call these kernels and `view`, and never waits for the device.
        """

    def record(
        self, sequences: int, layers: Layers, *inputs: Tensor, others: Sequence[object] = ()
    ) -> None:
        """Prepares the replays of `run` for up to that many spans. It writes to no cache.

        Of the inputs, only the type and the shape of a row count. `others` are caches.
        """

    def move(self, moves: Sequence[Move]) -> None:
        """Copies slots in every layer. No move reads a slot that an earlier one has written."""

    def latents(self, layer: int, blocks: Sequence[int], start: int, end: int) -> Tensor:
        """What `store_latents` put in slots `[start, end)`."""


class Kernels(Protocol):
    name: str
    device: torch.device
    # Reading a result stalls a queue of work, so callers had better ask for all of them at once.
    asynchronous: bool
    taped_rows: int  # `KVCache.run` plays a pass of up to this many from a tape or a graph

    @property
    def arithmetic(self) -> str:
        """`ONE_ARITHMETIC`, or the name of a back end that rounds in a way of its own."""

    def matrix(self, *parts: Weight) -> Matrix:
        """The parts' outputs, side by side. The parts are on the CPU, and are not kept."""

    def stack(self, matrices: Iterable[Sequence[Weight]], count: int) -> Stack:
        """`count` matrices with parts alike. Each may be overwritten once the next is asked for."""

    def cache(self, memory: Tensor, shape: CacheShape) -> KVCache:
        """Computes in place in `memory`: bytes `[blocks, shape.block_bytes]`, with any stride."""

    def states(self, memory: Tensor, shape: StateShape) -> StateCache:
        """Computes in place in `memory`: float32 `[states, shape.values]`."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Over the last dimension.

        Never write to the result of a norm, a gate, rope, attention or `Stack.each`: a GPU keeps a
        rounded copy of it.
        """

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Over the last dimension."""

    def activate(self, x: Tensor, kind: str) -> Tensor:
        """`kind` is gelu_erf, gelu_tanh, relu2 (the square of ReLU) or tanh."""

    def gated_silu(self, x: Tensor) -> Tensor:
        """`silu(gate) * up`, where x is `[rows, (gate, up)]`."""

    def gated_gelu(self, x: Tensor) -> Tensor:
        """The same with GELU, in its tanh form."""

    def gated_clamped(self, x: Tensor, alpha: float, limit: float) -> Tensor:
        """`gate * sigmoid(alpha * gate) * (up + 1)`, once gate and |up| are clamped to `limit`."""

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        """`x * sigmoid(gates)`, with a gate for each element or one for each row."""

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """`cap * tanh(x / cap)`."""

    def scale_add(self, x: Tensor, factor: float, residual: Tensor | None = None) -> Tensor:
        """`x * factor + residual`."""

    def scale_add_chosen(
        self, x: Tensor, which: Tensor, scales: Tensor, biases: Tensor | None
    ) -> Tensor:
        """After `Stack.chosen`: `x * scales[which] + biases[which]`, or zeros as there."""

    def split(self, x: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        """Along the last dimension."""

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Along the last dimension."""

    def rotate(self, heads: Tensor, rotations: Tensor) -> Tensor:
        """Rope on `[rows, heads, size]`, as `Attention.rope_and_store` applies it."""

    def weighted_sum(self, x: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
        """Of `[rows, k, size]` by `[rows, k]`, in order, and then the residual."""

    def convolve_blocks(
        self, x: Tensor, places: Tensor, base: Tensor, deltas: Tensor, residual: Tensor | None
    ) -> Tensor:
        """Row r becomes the sum of `(base[t] + deltas[r, t]) * x[r - t]`, and then the residual.

        `base` is `[taps * size]`. `deltas` is `[rows, taps * groups]`, with a value for each of a
        row's equal groups. `places` is int32 `[rows, 1]`: no tap reaches back further than that.
        """

    def route(self, logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Each row's experts (int32, best first) and their weights, which have no `bias`."""

    def attend_piece(
        self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool
    ) -> Partial:
        """Attention outside the pool, on `[tokens, heads, size]`; values may have their own size.

        With `causal`, query i sees keys 0 to i. No keys give zeros, and a log-sum-exp of -inf.
        """

    def attend_all(
        self,
        qkv: Tensor,
        lengths: Sequence[int],
        heads: int,
        kv_heads: int,
        scale: float,
        rows: range,
    ) -> Tensor:
        """An encoder's attention, for those rows: each sees all of its own sequence.

        qkv is as in `Attention.rope_and_store`, and has sequences of those lengths, end to end.
        """

    def merge(self, first: Partial, second: Partial) -> Partial:
        """The attention over both sets of keys. It may overwrite `first`."""

    def filter(self, logits: Tensor, filters: Mapping[int, Filter]) -> None:
        """Sets the logits that those rows' filters drop to minus infinity. They are contiguous."""

    def sample(
        self, logits: Tensor, temperatures: Sequence[float], keys: Sequence[int], count: int = 1
    ) -> tuple[Tensor, Tensor]:
        """Each row's `argmax(logits / temperature + noise.gumbel(key))`, then its runners-up.

        Returns `[rows, count]` ids (int64; ties to the lower), and their scores,
        `logits + temperature * gumbel`. Temperature 0 adds no noise.
        """

    def choices(
        self,
        logits: Tensor,
        rows: Sequence[int],
        temperatures: Sequence[float],
        keys: Sequence[int],
        count: int = 1,
        sharpness: float = 1,
    ) -> list[Choices]:
        """`sample` for those rows, which ascend, read back to the host.

        The shares are `softmax(sharpness * scores)`, or zeros where the best is not finite.
        """
