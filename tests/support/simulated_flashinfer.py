"""FlashInfer's compiled modules in torch, with the arguments and the limits of their C++."""

import functools
import math
import sys
from types import SimpleNamespace

import numpy as np
import torch

MULTIPROCESSORS = 132
CAUSAL, CUSTOM = 1, 2
# By the address of a wrapper's integer workspace, which is all that a recorded launch knows.
schedules = {}


def attention(queries, keys, values, seen, scale):
    """With a log-sum-exp in base 2. NaN in a hidden value spreads, as it does on a GPU."""
    assert queries.dtype == torch.bfloat16
    group = queries.shape[1] // keys.shape[1]
    keys, values = (x.float().repeat_interleave(group, 1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries.float(), keys) * scale
    scores = scores.masked_fill(~seen, -torch.inf)
    lse = scores.logsumexp(2).T / math.log(2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), values), lse


def causal(rows, length):
    assert 0 < rows <= length
    return torch.ones(rows, length, dtype=torch.bool).tril(length - rows)


def require_vectors(*tensors):
    """Rows are loaded 16 bytes at a time, through strides of 32 bits."""
    for x in tensors:
        assert x.stride(-1) == 1 and x.data_ptr() % 16 == 0
        assert all(s * x.itemsize % 16 == 0 and s < 2**32 for s in x.stride()[:-1])


def tokens(cache, pages, length):
    assert pages.dtype == torch.int32 and pages.min() >= 0
    return cache.view(torch.uint8)[pages].view(cache.dtype).flatten(0, 1)[:length]


def plan_heads(
    floats, integers, pinned, row_starts, page_starts, lengths, rows, batch, heads, kv_heads,
    page_size, graph, key_size, value_size, is_causal, window_left, split_size, no_split,
    colocated, uniform, fixed_uniform,
):  # fmt: skip
    assert row_starts.dtype == page_starts.dtype == torch.int32
    group, items = heads // kv_heads, 2 * MULTIPROCESSORS // kv_heads
    assert not graph or set(row_starts.diff().tolist()) == {uniform}
    pairs = rows * group // batch
    tile = 128 if pairs > 64 and value_size < 256 else 64 if pairs > 16 else 16
    if value_size >= 512:
        tile = min(tile, 32)
    if graph:
        items = max(items, batch * -(-pairs // tile))
    assert heads * -(-items * tile // group) * (value_size + 1) * 4 + 16 <= floats.nbytes
    assert 13 * items + 4 * (batch + rows) + 256 <= integers.nbytes
    info = [tile, items, rows, batch]
    schedules[integers.data_ptr()] = (info, row_starts.tolist(), lengths.tolist())
    return info


def run_heads(
    floats, integers, info, queries, keys, values, row_starts, page_starts, pages, last_lengths,
    out, lse, mode, layout, window_left, pdl, mask, mask_starts, alibi, prefix, items, item_length,
    key_scales, value_scales, soft_cap, scale, *rope,
):  # fmt: skip
    require_vectors(queries, keys, values, out)
    assert layout == 0 and keys.stride() == values.stride() and out.is_contiguous()
    lengths = (page_starts.diff() - 1) * keys.shape[1] + last_lengths
    assert schedules[integers.data_ptr()] == (info, row_starts.tolist(), lengths.tolist())
    for request, length in enumerate(lengths.tolist()):
        rows = slice(*row_starts[request : request + 2].tolist())
        count, own = rows.stop - rows.start, pages[page_starts[request] : page_starts[request + 1]]
        if mode == CUSTOM:
            start = int(mask_starts[request])  # in bytes
            bits = np.unpackbits(mask[start : start + -(-count * length // 8)], bitorder="little")
            seen = torch.from_numpy(bits[: count * length]).view(count, length).bool()
        else:
            assert mode == CAUSAL
            seen = causal(count, length)
        if window_left >= 0:
            seen = seen.triu(length - count - window_left)
        cached = [tokens(cache, own, length) for cache in (keys, values)]
        out[rows], its_lse = attention(queries[rows], *cached, seen, scale)
        if lse is not None:
            lse[rows] = its_lse


def plan_latents(
    floats, integers, pinned, row_starts, page_starts, lengths, heads, size, is_causal
):
    info = [2 if int(row_starts[-1]) * heads // len(lengths) > 64 else 1]  # blocks in a cluster
    starts = (row_starts.tolist(), page_starts.tolist())
    schedules[integers.data_ptr()] = (info, *starts, lengths.tolist())
    return info


def run_latents(
    floats, integers, info, queries, rotary_queries, latents, rotary_keys, pages, out, lse, mode,
    heads, page_size, scale, base_e, latent_scale, rotary_scale, scales,
):  # fmt: skip
    require_vectors(queries, rotary_queries, latents, rotary_keys, out)
    planned, row_starts, page_starts, lengths = schedules[integers.data_ptr()]
    assert planned == info and mode == CAUSAL and latent_scale == rotary_scale == 1
    for request, length in enumerate(lengths):
        rows = slice(*row_starts[request : request + 2])
        own = pages[page_starts[request] : page_starts[request + 1]]
        parts = [tokens(cache, own, length).float()[:, None] for cache in (latents, rotary_keys)]
        whole = torch.cat([queries[rows], rotary_queries[rows]], 2)
        seen = causal(len(whole), length)
        out[rows] = attention(whole, torch.cat(parts, 2), parts[0], seen, scale)[0]


def run_piece(
    queries, keys, values, scratch, out, lse, mode, layout, window_left, mask, alibi, key_scales,
    value_scales, soft_cap, scale, *rope,
):  # fmt: skip
    require_vectors(queries, keys, values)
    assert len(keys) and layout == 0 and window_left == -1 and mask is None
    seen = causal(len(queries), len(keys)) if mode == CAUSAL else torch.tensor(True)
    out[:], lse[:] = attention(queries, keys, values, seen, scale)


def merge_state(first, first_lse, second, second_lse, out, lse):
    assert all(x.is_contiguous() for x in (first, first_lse, second, second_lse))
    assert first.dtype == second.dtype == torch.bfloat16 and first.shape[2] in (64, 128, 256, 512)
    assert first.shape[1] * min(32, first.shape[2] // 8) <= 1024, "threads in a block"
    lse[:] = torch.logaddexp2(first_lse, second_lse)
    shares = [(part - lse).exp2().nan_to_num()[..., None] for part in (first_lse, second_lse)]
    out[:] = shares[0] * first + shares[1] * second


def install(patch, capability, launch, pair=None):
    """`pair(spec, stand_ins)` may put other functions in place of a module's stand-ins."""
    from flashinfer import utils
    from flashinfer.jit.core import JitSpec

    def load(spec):
        modules = {
            "batch_prefill": {"plan": plan_heads, "paged_run": run_heads, "ragged_run": None},
            "batch_mla": {"plan": plan_latents, "run": run_latents},
            "single_prefill": {"run": run_piece},
            "cascade": {"merge_state": merge_state},
        }
        [functions] = [value for name, value in modules.items() if spec.name.startswith(name)]
        functions = pair(spec, functions) if pair else functions
        kernels = {n: functools.partial(launch, f) for n, f in functions.items() if n != "plan"}
        return SimpleNamespace(**functions | kernels)

    patch.setattr(JitSpec, "build_and_load", load)
    properties = SimpleNamespace(
        multi_processor_count=MULTIPROCESSORS,
        shared_memory_per_multiprocessor=228 << 10,
        shared_memory_per_block_optin=227 << 10,
    )
    patch.setattr(torch.cuda, "get_device_properties", lambda device=None: properties)
    real = utils.get_compute_capability
    for name, module in list(sys.modules.items()):
        if name.startswith("flashinfer") and vars(module).get("get_compute_capability") is real:
            patch.setattr(module, "get_compute_capability", lambda device: capability)
