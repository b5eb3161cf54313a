import pytest
import torch

from draftmesh_kernels.collectives import SharedMemoryCollectives
from support.ranks import on_ranks

both_ways = pytest.mark.parametrize("shared_memory", [False, True], ids=["torch", "shared"])


def any_bits(*shape):
    """With NaNs, denormals and a negative zero."""
    bits = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)
    bits.view(-1)[:1] = -(2**31)
    return bits


@both_ways
@pytest.mark.parametrize("shape", [(0, 7), (1, 2), (5, 11), (40, 9001), (2, 300_007)])
def test_gather_and_merge_change_no_bit(shape, shared_memory):
    """The larger ones cross shared memory in pieces, and with two columns ranks share one."""
    whole, keys = any_bits(*shape), torch.arange(shape[0], dtype=torch.int32) * 5 % 6

    def work(group):
        x, own = whole.view(torch.float32), range(6)[group.share(6)]
        given = x.where(((keys >= own.start) & (keys < own.stop))[:, None], torch.nan)
        return group.gather(x[:, group.share(shape[1])], shape[1]), group.merge(given, keys, 6)

    for results in on_ranks(work, 3, shared_memory=shared_memory):
        assert all(torch.equal(each.view(torch.int32), whole) for each in results)


@both_ways
def test_texts_of_any_length_cross(shared_memory):
    texts = ["", "é" * 3, "four"]
    results = on_ranks(lambda group: group.texts(texts[group.rank]), 3, False, shared_memory)
    assert results == [texts] * 3


def test_a_rank_that_never_comes_is_an_error(tmp_path):
    with (tmp_path / "memory").open("w+b") as file:
        alone = SharedMemoryCollectives(file.fileno(), 0, 2, timeout_s=0.01)
    with pytest.raises(RuntimeError, match="another rank"):
        alone.gather(torch.zeros(1, 1), [slice(0, 1), slice(1, 2)], 0)
