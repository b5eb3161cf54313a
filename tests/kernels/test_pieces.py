"""Attention outside the pool, and its merge."""

import pytest
import torch
from torch.testing import assert_close


def inputs(rows, count, heads=3, key_dim=150, value_dim=137):
    return [
        torch.randn(n, heads, size)
        for n, size in [(rows, key_dim), (count, key_dim), (count, value_dim)]
    ]


@pytest.mark.parametrize(
    ("rows", "count", "causal"), [(1, 1, True), (70, 70, True), (17, 130, False)]
)
def test_a_piece_matches_the_reference(native, reference, rows, count, causal):
    given = inputs(rows, count)
    assert_close(
        native.attend_piece(*given, 0.1, causal), reference.attend_piece(*given, 0.1, causal)
    )


def test_the_log_sum_exp_is_in_base_e(native):
    ones = torch.ones(5, 1, 2)
    assert_close(
        native.attend_piece(ones[:1], ones, ones, 1, False)[1], 2 + torch.tensor([[5.0]]).log()
    )


@pytest.mark.parametrize("ends", [(0, 0), (0, 40), (13, 14), (40, 40)])
def test_merged_pieces_are_the_whole_even_if_some_are_empty(native, ends):
    queries, keys, values = inputs(9, 40)
    pieces = zip(keys.tensor_split(ends), values.tensor_split(ends), strict=True)
    first, second, third = (native.attend_piece(queries, *piece, 0.1, False) for piece in pieces)
    merged = native.merge(native.merge(first, second), third)
    assert_close(merged, native.attend_piece(queries, keys, values, 0.1, False))
