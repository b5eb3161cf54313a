"""However a job is divided among threads and NUMA nodes, its bits are the same."""

import os
import random
from contextlib import suppress

import psutil
import pytest
import torch

from draftmesh_kernels import CacheShape, Span, _cpu, numa
from draftmesh_kernels.quantize import quantize
from support.formats import any_weight
from support.gguf_files import random_weight


@pytest.fixture(autouse=True)
def two_threads_afterwards():
    yield
    _cpu.set_threads(2, [])


def on_each_team(work):
    """With 1, 3 and 64 threads, and on three nodes that share this machine's processors."""
    processors = list(range(os.cpu_count()))
    results = []
    for threads, nodes in [(1, []), (3, []), (64, []), (7, [processors] * 3)]:
        _cpu.set_threads(threads, nodes)
        results.append(work())
    assert all(torch.equal(each, results[0]) for each in results[1:])
    return results[0]


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "Q8_0", "bfloat16"])
def test_a_row_that_meets_several_matrices_has_the_bits_of_each_alone(native, kind):
    def weight():
        floats = torch.randn(230, 768).bfloat16()
        return floats if kind == "bfloat16" else random_weight(kind, 230, 768)[0]

    weights = [[weight()] for _ in range(3)]
    stack, x = native.stack(weights, 3), torch.randn(170, 1, 768)
    which = torch.randint(-1, 3, (170, 2), dtype=torch.int32)
    which[:, 0] = 0  # more rows than a sweep has
    chosen = on_each_team(lambda: stack.chosen(x, which))
    for index, parts in enumerate(weights):
        matrix = native.matrix(*parts)
        for row, column in (which == index).nonzero().tolist()[::7]:
            assert torch.equal(chosen[row, column], matrix.linear(x[row])[0])
    assert not chosen[which < 0].any()


@pytest.mark.parametrize(
    "kind", ["Q4_K", "Q6_K", "Q8_0", "IQ2_S", "int8", "fp8", "bfloat16", "float16"]
)
@pytest.mark.parametrize("outputs", [200, 13 * 32 - 1])
def test_panels_in_bundles_have_the_bits_of_each_alone(native, kind, outputs):
    """One thread takes up to four panels at a time, and 64 take one each. No count of panels here
    is a multiple of four, and each has several strips, with a short last one where its type allows.
    """
    inputs = 768 if kind.endswith(("_K", "_S")) else 544 if kind == "Q8_0" else 531
    weights = [[any_weight(kind, outputs, inputs)] for _ in range(2)]
    matrix, stack = native.matrix(*weights[0]), native.stack(weights, 2)
    x, bias, residual = torch.randn(37, inputs), torch.randn(outputs), torch.randn(37, outputs)
    which = torch.tensor([[1], [0], [1], [1]], dtype=torch.int32)

    def products():
        dense = [matrix.linear(x[:rows], bias, residual[:rows]) for rows in (1, 5, 19, 37)]
        return torch.cat([*dense, stack.chosen(x[:4, None], which)[:, 0]])

    assert on_each_team(products).isfinite().all()


def test_a_bundle_fetches_ahead_into_an_expert_that_is_held_in_another_way(native):
    """With AVX-512 the middle one has too many exponents to be held in 12 bits."""
    weights = torch.randn(3, 200, 531)
    weights[1] *= 2.0 ** torch.randint(-40, 40, weights[1].shape)
    parts, x = [[each] for each in weights.bfloat16()], torch.randn(2, 531)
    stack, which = native.stack(parts, 3), torch.arange(3, dtype=torch.int32).repeat(2, 1)
    expected = torch.stack([native.matrix(*each).linear(x) for each in parts], 1)
    assert torch.equal(on_each_team(lambda: stack.chosen(x[:, None], which)), expected)


@pytest.mark.parametrize(("rows", "size"), [(0, 5000), (1, 4099), (3, 2100), (1, 66_001)])
def test_a_long_row_is_the_same_in_any_pieces(native, rows, size):
    x = torch.randn(rows, 2 * size)
    on_each_team(lambda: native.gated_silu(x))
    on_each_team(lambda: native.gated_clamped(x, 1.7, 2))
    on_each_team(lambda: native.soft_cap(x, 2))


def test_matrices_of_unlike_formats_round_a_shared_row_each_in_their_own_way(native):
    weights = [[random_weight("Q6_K", 40, 256)[0]], [quantize(torch.randn(40, 256), "int4")]]
    x, which = torch.randn(3, 1, 256), torch.tensor([[0, 1], [1, 0], [1, 1]], dtype=torch.int32)
    alone = torch.stack([native.matrix(*parts).linear(x[:, 0]) for parts in weights])
    expected = alone[which.long(), torch.arange(3)[:, None]]
    assert torch.equal(native.stack(weights, 2).chosen(x, which), expected)


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("seed", range(4))
def test_attention_is_the_same_by_bands_and_by_segments(native, seed, window):
    rng = random.Random(seed)
    kv_heads, group, block_size = rng.choice([1, 2]), rng.choice([1, 4]), rng.choice([16, 32, 7])
    shape = CacheShape(1, kv_heads * group, kv_heads, 16, block_size, torch.bfloat16)
    count = 1100 // block_size
    memory = torch.randn(count, shape.block_bytes // 2).bfloat16().view(torch.uint8)
    spans = []
    for rows, nodes in [(1, 0), (9, 8), (rng.randrange(2, 130), 0)][: 1 + seed]:
        start, parents = rng.randrange(500, 900), [rng.randrange(-1, n) for n in range(nodes)]
        spans.append(Span(rng.sample(range(count), count), start, start + rows, parents))
    attention = native.cache(memory, shape).attention(spans)
    queries = torch.randn(sum(span.end - span.start for span in spans), shape.heads * 16)
    assert on_each_team(lambda: attention.attend(0, queries, 0.25, window)).isfinite().all()


def test_thousands_of_short_jobs_each_run_every_task_once(native):
    x, weights = torch.randn(70, 1, 16), torch.randn(70, 1)
    _cpu.set_threads(5, [])
    _cpu.start_timing_tasks()
    expected = native.weighted_sum(x, weights, None)
    [(_, tasks), _] = _cpu.stop_timing_tasks()
    assert len(tasks) == 70
    for turn in range(3000):
        rows = turn % 70
        assert torch.equal(native.weighted_sum(x[:rows], weights[:rows], None), expected[:rows])


def test_one_streams_attention_has_a_task_for_each_of_64_threads(native):
    shape = CacheShape(1, 32, 8, 16, 16, torch.bfloat16)
    cache = native.cache(torch.zeros(130, shape.block_bytes, dtype=torch.uint8), shape)
    _cpu.set_threads(64, [])
    for context in (400, 2000):
        _cpu.start_timing_tasks()
        span = Span(range(130), context, context + 1)
        cache.attention([span]).attend(0, torch.ones(1, 32 * 16), 1, None)
        [(_, tasks), _] = _cpu.stop_timing_tasks()
        assert len(tasks) >= 64


@pytest.mark.parametrize(
    ("threads", "allowed", "expected"),
    [
        (8, range(8), [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (6, [0, 1, 2, 4, 5, 6], [[0, 1, 2], [4, 5, 6]]),
        (4, range(8), []),  # one node has room
        (5, range(5), []),  # equal shares of the threads would crowd the smaller node
        (8, range(4), []),
    ],
)
def test_threads_are_spread_over_the_nodes_that_they_need(
    tmp_path, monkeypatch, threads, allowed, expected
):
    for cpu in range(8):
        (tmp_path / f"node{cpu // 4}" / f"cpu{cpu}").mkdir(parents=True)
    (tmp_path / "node0" / "cpulist").touch()
    (tmp_path / "node2").mkdir()  # memory alone
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    assert numa.nodes_for(threads, tmp_path) == expected


def test_a_thread_is_pinned_to_its_node():
    def pinned():
        count = 0
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):  # it has just ended
                count += os.sched_getaffinity(thread.id) == {last}
        return count

    last = max(os.sched_getaffinity(0))
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two processors")
    before = pinned()
    _cpu.set_threads(6, [sorted(os.sched_getaffinity(0)), [last]])
    assert pinned() == before + 3
