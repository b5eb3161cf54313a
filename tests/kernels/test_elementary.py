"""Our own exp, log, sin and cos, against the C library's."""

import math

import numpy as np
import pytest
import torch

from draftmesh_kernels import elementary

RANDOM = np.random.default_rng(0)
ANGLES = np.concatenate([RANDOM.uniform(-size, size, 5000) for size in (1e-3, 7, 1e5, 1e8)])
NEAR_ONE = 1 + RANDOM.uniform(-1, 1, 5000) * 2.0 ** RANDOM.integers(-52, 0, 5000)
ARGUMENTS = {
    "exp": np.concatenate([RANDOM.uniform(-708, 709, 5000), RANDOM.uniform(-1, 1, 5000)]),
    "log": np.concatenate([2 ** RANDOM.uniform(-1074, 1023, 5000), NEAR_ONE]),
    "sin": ANGLES,
    "cos": ANGLES,
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_it_is_within_two_ulps(name):
    expected = np.array([getattr(math, name)(x) for x in ARGUMENTS[name]])
    actual = getattr(elementary, name)(torch.from_numpy(ARGUMENTS[name])).numpy()
    assert (abs(actual - expected) <= 2 * np.spacing(abs(expected))).all()


def test_the_ends_of_the_range():
    x = torch.tensor([-math.inf, -1e30, -709, 0, 710, 1e30, math.inf, math.nan])
    np.testing.assert_equal(elementary.exp(x).tolist(), [0, 0, 0, 1, *[math.inf] * 3, math.nan])
    x = torch.tensor([-1, 0, 1, math.inf, math.nan])
    np.testing.assert_equal(
        elementary.log(x).tolist(), [math.nan, -math.inf, 0, math.inf, math.nan]
    )
    assert (elementary.sin(torch.zeros(1)), elementary.cos(torch.zeros(1))) == (0, 1)
