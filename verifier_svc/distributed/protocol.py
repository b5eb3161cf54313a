"""What both ends of the channel share."""

import io
import pickle
from importlib.metadata import version
from typing import Any

import torch

from draftmesh.config.options import VerifierOptions
from draftmesh.errors import DraftmeshError
from draftmesh.kv.list_copies import Copies, Growth, Originals
from draftmesh.kv.table import ImagePlace, Window
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.heads import find_head
from draftmesh.model.layers.cache import Kept
from draftmesh.model.weights.opening import head_weights, open_weights
from draftmesh.runtime.devices import gpus
from draftmesh_kernels import Span

Call = tuple[str, list[Any]]  # a name for `Target.repeat`, and arguments with shapes for tensors

_SHARED_FLAGS = (
    "block_size",
    "dtype",
    "hf_overrides",
    "kv_cache_dtype",
    "quantization",
    "mla_prefill",
    "max_image_tokens",
)
_ARGUMENT_TYPES = {
    (kind.__module__, kind.__name__): kind
    for kind in (Span, Window, ImagePlace, Kept, torch.Size, range)
}


def settings(options: VerifierOptions) -> dict[str, str]:
    """What nodes compare before they load. Their fingerprints are compared afterwards."""
    checkpoint = Checkpoint.from_flags(options)
    head = find_head(options.drafters, checkpoint)
    # Every rank has a recurrent state for each running sequence.
    flags = [*_SHARED_FLAGS, *(["max_num_seqs"] if checkpoint.config.state_groups() else [])]
    return {
        "release": version("draftmesh"),
        "layout": str(options.parallelism),
        "weights": open_weights(checkpoint.files, checkpoint.config).identity(),
        "head": head_weights(head).identity() if head else "none",
        "--drafter self": str("self" in options.drafter),
        **{f"--{name.replace('_', '-')}": str(getattr(options, name)) for name in flags},
        **(_graph_settings(options) if gpus(options.device) else {}),
    }


def _graph_settings(options: VerifierOptions) -> dict[str, str]:
    """Ranks that recorded or padded otherwise would wait forever in unlike collectives."""
    eager = options.enforce_eager or options.kernels == "reference"
    found = {
        "--enforce-eager or --kernels reference": eager,
        "--max-num-seqs": options.max_num_seqs,
        "--exact": bool(options.exact),
    }
    if not (eager or options.exact):
        from draftmesh_kernels.cuda import support  # which needs Triton

        found["whether FlashInfer can run"] = not support.missing(support.OLDEST_GENERATION)
    return {name: str(value) for name, value in found.items()}


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, originals: Originals, lists: set[int]) -> None:
        super().__init__(file)
        self._originals, self._lists = originals, lists

    def persistent_id(self, obj: Any) -> Growth | None:
        return self._originals.growth(obj) if id(obj) in self._lists else None


class Encoder:
    """Of a span's lists of blocks, it sends only what the `Decoder`s do not have yet."""

    def __init__(self) -> None:
        self._originals = Originals()

    def encode(self, call: Call) -> bytes:
        self._originals.begin_call()
        listed = (each for argument in call[1] if isinstance(argument, list) for each in argument)
        spans = (each.span if isinstance(each, Kept) else each for each in listed)
        lists = {
            id(blocks)
            for span in spans
            if isinstance(span, Span)
            for _, blocks in [(0, span.blocks), *span.windows]
            if isinstance(blocks, list)
        }
        _Pickler(file := io.BytesIO(), self._originals, lists).dump(call)
        return file.getvalue()


class _Unpickler(pickle.Unpickler):
    """Builds plain data only, since the bytes come over the network."""

    def __init__(self, data: bytes, copies: Copies) -> None:
        super().__init__(io.BytesIO(data))
        self._copies = copies

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ARGUMENT_TYPES:
            raise DraftmeshError(f"node 0 sent a {module}.{name}, which no call takes")
        return _ARGUMENT_TYPES[module, name]

    def persistent_load(self, pid: Growth) -> list[int]:
        return self._copies.grown(*pid)


class Decoder:
    """It must get all of an `Encoder`'s calls, in order."""

    def __init__(self) -> None:
        self._copies = Copies()

    def decode(self, data: bytes) -> Call:
        self._copies.begin_call()
        call: Call = _Unpickler(data, self._copies).load()
        return call
