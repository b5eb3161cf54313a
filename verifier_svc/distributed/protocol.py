"""What both ends of the channel share."""

import io
import pickle
from importlib.metadata import version
from typing import Any

import torch

from draftmesh.config.options import VerifierOptions
from draftmesh.errors import DraftmeshError
from draftmesh.kv.table import ImagePlace, Window
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.heads import find_head
from draftmesh.model.layers.cache import Kept
from draftmesh.model.weights.opening import head_weights, open_weights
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
    } | {f"--{name.replace('_', '-')}": str(getattr(options, name)) for name in flags}


def encode(call: Call) -> bytes:
    return pickle.dumps(call)


class _Unpickler(pickle.Unpickler):
    """Builds plain data only, since the bytes come over the network."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ARGUMENT_TYPES:
            raise DraftmeshError(f"node 0 sent a {module}.{name}, which no call takes")
        return _ARGUMENT_TYPES[module, name]


def decode(data: bytes) -> Call:
    call: Call = _Unpickler(io.BytesIO(data)).load()
    return call
