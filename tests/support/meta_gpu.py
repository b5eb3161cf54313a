"""A GPU of meta tensors, for models of real sizes. It only counts launches and bytes."""

import contextlib
import gc
import math
import weakref
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from draftmesh.model.weights.reader import Weights
from draftmesh.model.weights.staging import Staging
from support import simulated_gpu
from support.checkpoints import write_tokenizer

aten, META = torch.ops.aten, torch.device("meta")
_NO_LAUNCH = {aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided, aten._unsafe_view}


class MetaGpu(TorchDispatchMode):
    """What the host reads from it is made up: integers count from 0, and floats are 0.3."""

    def __init__(self):
        super().__init__()
        self.held = self.peak = self.launches = self.waits = self.replays = 0
        self.operations, self._storages = set(), weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, operation.overloadpacket
        if kind is aten._local_scalar_dense and args[0].is_meta:
            self.waits += 1
            return 1
        if kind is aten._to_copy and args[0].is_meta and (kwargs.get("device") or META) != META:
            return self._read(args[0]).to(kwargs.get("dtype") or args[0].dtype)
        if kind is aten.copy_ and args[1].is_meta and not args[0].is_meta:
            return args[0].copy_(self._read(args[1]))
        result = operation(*args, **kwargs)
        results = [x for x in tree_leaves(result) if torch.is_tensor(x) and x.is_meta]
        if results and not operation.is_view and kind not in _NO_LAUNCH:
            self.launches += 1
            self.operations.add(kind)
        for storage in (x.untyped_storage() for x in results):
            if storage not in self._storages:
                self._storages.add(storage)
                self._take(storage.nbytes())
                weakref.finalize(storage, self._take, -storage.nbytes())
        return result

    def _read(self, x):
        self.waits += 1
        values = 0.3 if x.is_floating_point() or not x.dim() else torch.arange(x.shape[-1])
        return torch.zeros(x.shape) + values

    def _take(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)

    def most_taken_by(self, work):
        """Beyond what was held before."""
        gc.collect()
        before = self.peak = self.held
        work()
        return self.peak - before

    def install(self, patch):
        from flashinfer.mla._batch_mla._backends import _fa_common

        from draftmesh_kernels.cuda import support

        def count(counter):
            return lambda *_, **__: setattr(self, counter, getattr(self, counter) + 1)

        simulated_gpu.simulate(patch)
        # As in a recording, no kernel runs.
        counting = SimpleNamespace(steps=SimpleNamespace(append=count("launches")))
        patch.setattr(simulated_gpu.Graph, "recording", counting)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        patch.setattr(support, "_can_compile", lambda: True)
        patch.setattr(simulated_gpu.Graph, "replay", count("replays"))
        patch.setattr(torch.cuda, "graph", _record_nothing)
        patch.setattr(torch.Tensor, "pin_memory", lambda x: x)
        # It compares addresses, and every meta tensor's is 0.
        for each in vars(_fa_common).values():
            if isinstance(each, type) and "_storage_interval" in vars(each):
                interval = staticmethod(lambda x: (id(x.untyped_storage()), 0, x.nbytes))
                patch.setattr(each, "_storage_interval", interval)
        patch.setattr(torch.distributed, "all_gather", _all_gather)
        patch.setattr(torch.distributed, "all_reduce", count("launches"))
        patch.setattr(Weights, "read", _any_weight)
        patch.setattr(Weights, "integers", lambda self, name, size: torch.arange(size))
        patch.setattr(Staging, "expect", lambda *_: None)
        patch.setattr(
            Staging, "joined", lambda _, parts, slot, dtype=None: torch.cat(parts).to(dtype)
        )
        for check in ("require_model_used", "require_head_used"):
            patch.setattr(f"draftmesh.model.loading.{check}", lambda *_: None)


def _record_nothing(graph, pool, **_):
    graph.memory = pool or object()
    return contextlib.nullcontext()


def _all_gather(parts, x):
    """Every rank has the same. NCCL gathers into a buffer of its own."""
    for part, gathered in zip(parts, torch.stack([x] * len(parts)), strict=True):
        part.copy_(gathered)


def _any_weight(self, name, shape, *part):
    device = META if len(shape) > 1 and math.prod(shape) > 1000 else "cpu"
    return torch.ones(shape, dtype=torch.bfloat16, device=device)[part]


def write_config(folder, family="Llama", tensors=(), **settings):
    """A checkpoint with no weights but those named. Its sizes default to a real model's."""
    config = getattr(transformers, f"{family}Config")(dtype="bfloat16", **settings)
    config.save_pretrained(folder)
    save_file({name: torch.zeros(1) for name in ("_", *tensors)}, folder / "model.safetensors")
    write_tokenizer(folder)
    return folder
