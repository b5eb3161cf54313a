import pytest
import torch
from torch.testing import assert_close

from support.digests import digest_of, invented

PLACES = torch.tensor([0, 1, 2, 3, 0, 0, 1], dtype=torch.int32)[:, None]


@pytest.mark.parametrize(("taps", "groups", "size"), [(1, 1, 3), (2, 4, 64), (3, 5, 50), (9, 2, 2)])
def test_it_matches_the_reference_and_no_block_sees_another(native, reference, taps, groups, size):
    x, residual = torch.randn(2, 7, size)
    base, deltas = torch.randn(taps * size), torch.randn(7, taps * groups)
    y = native.convolve_blocks(x, PLACES, base, deltas, residual)
    assert_close(y, reference.convolve_blocks(x, PLACES, base, deltas, residual))
    assert torch.equal(
        y[5:], native.convolve_blocks(x[5:], PLACES[5:], base, deltas[5:], residual[5:])
    )


def test_every_back_end_gives_the_recorded_bits(native):
    x, base, deltas = invented("x", 7, 48) / 7, invented("b", 96) / 11, invented("d", 7, 6) / 13
    assert digest_of([native.convolve_blocks(x, PLACES, base, deltas, None)]) == "230f04cc1e19"
