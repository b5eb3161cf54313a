"""An encoder's kernels agree with torch, and give a row the same bits in any batch."""

from itertools import accumulate

import pytest
import torch
from torch.testing import assert_close

LENGTHS = [1, 17, 300, 0, 2, 131]


@pytest.mark.parametrize("size", [1, 5, 16, 383])
def test_layer_norm(native, reference, size):
    x, weight, bias = torch.randn(19, size) * 3 + 40, torch.randn(size), torch.randn(size)
    y = native.layer_norm(x, weight, bias, 1e-5)
    assert_close(y, reference.layer_norm(x, weight, bias, 1e-5), atol=1e-4, rtol=1e-4)
    assert torch.equal(native.layer_norm(x[11:12], weight, bias, 1e-5), y[11:12])


@pytest.mark.parametrize("kind", ["gelu_erf", "gelu_tanh", "tanh"])
def test_activations(native, reference, kind):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e9, 1e9, 0, 1e-30])]).view(-1, 45)
    expected = reference.activate(x.double(), kind).float()
    assert_close(native.activate(x, kind), expected, atol=5e-7, rtol=5e-7)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(3, 3, 32), (1, 1, 64), (2, 1, 72), (1, 1, 80), (4, 2, 7)]
)
def test_attention_is_the_same_alone_packed_and_in_pieces(native, reference, heads, kv_heads, size):
    qkv, shape = torch.randn(sum(LENGTHS), (heads + 2 * kv_heads) * size), (heads, kv_heads, 0.3)
    rows = range(len(qkv))
    whole = native.attend_all(qkv, LENGTHS, *shape, rows)
    assert_close(whole, reference.attend_all(qkv, LENGTHS, *shape, rows))
    piece = rows[9:290]
    assert torch.equal(native.attend_all(qkv, LENGTHS, *shape, piece), whole[9:290])
    assert_close(reference.attend_all(qkv, LENGTHS, *shape, piece), whole[9:290])
    for length, end in zip(LENGTHS[:2], accumulate(LENGTHS), strict=False):
        alone = native.attend_all(qkv[end - length : end], [length], *shape, range(length))
        assert torch.equal(alone, whole[end - length : end])


def test_a_value_that_is_not_finite_stays_in_its_sequence(native):
    qkv = torch.randn(9, 24)
    expected = native.attend_all(qkv, [4, 5], 1, 1, 1, range(9))
    qkv[3] = torch.nan
    assert torch.equal(native.attend_all(qkv, [4, 5], 1, 1, 1, range(9))[4:], expected[4:])


@pytest.mark.parametrize(
    ("lengths", "kv_heads", "rows"),
    [
        ([4, 4], 2, range(9)),
        ([4, 6], 2, range(9)),
        ([10, -1], 2, range(9)),
        ([9], 2, range(1, 10)),
        ([9], 2, range(-1, 3)),
        ([9], 0, range(9)),
        ([9], 1, range(9)),
    ],
)
def test_shapes_that_do_not_fit_are_refused(native, lengths, kv_heads, rows):
    with pytest.raises(ValueError, match=r"must|out of range"):
        native.attend_all(torch.zeros(9, 42), lengths, 2, kv_heads, 1, rows)
