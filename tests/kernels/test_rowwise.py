import pytest
import torch
from torch.testing import assert_close


@pytest.mark.parametrize("size", [1, 8, 16, 50, 576])
def test_rms_norm_matches_the_reference_to_rounding(native, reference, size):
    x, weight = torch.randn(7, size) * 30, torch.randn(size)
    assert_close(native.rms_norm(x, weight, 1e-5), reference.rms_norm(x, weight, 1e-5))


@pytest.mark.parametrize("size", [1, 8, 16, 50, 576])
@pytest.mark.parametrize("scale", [1, 200])
def test_gated_silu_matches_the_reference_to_rounding(native, reference, size, scale):
    x = torch.randn(7, 2 * size) * scale
    assert_close(native.gated_silu(x), reference.gated_silu(x), atol=1e-12, rtol=1e-6)


@pytest.mark.parametrize("size", [2, 50, 576])
@pytest.mark.parametrize("scale", [1, 200])
def test_the_other_operations_on_rows_match_the_reference(native, reference, size, scale):
    x, rows, weights = torch.randn(7, 3, size) * scale, torch.randn(7, size), torch.rand(7, 3)
    which = torch.randint(-1, 4, (7, 3), dtype=torch.int32)
    for name, *arguments in [
        ("gated_gelu", x),
        ("gated_clamped", x, 1.7, 1.5),
        ("scale_add_chosen", x, which, weights[0], None),
        ("scale_add_chosen", x, which, weights[0], rows[:3]),
        ("soft_cap", x, 30),
        ("scale_add", x, 0.22),
        ("scale_add", rows, 0.22, rows * scale),
        ("split", x, [1, size - 1]),
        ("concat", [rows, weights, rows]),
        ("rotate", x, rows),
        ("rms_norm", x, rows[0], 1e-5),
        ("weighted_sum", x, weights, None),
        ("weighted_sum", x, weights, rows),
    ]:
        results = (getattr(kernels, name)(*arguments) for kernels in (native, reference))
        assert_close(*results, atol=1e-5 * scale, rtol=1e-5, msg=name)


def test_wrong_shapes_are_refused(native):
    x = torch.randn(4, 6)
    for name, *arguments in [
        ("split", x, [4, 3]),
        ("concat", [x, x[:3]]),
        ("scale_add", x, 1, x[:3]),
        ("scale_add_chosen", x, torch.zeros(4, dtype=torch.int32), x[0], x),
        ("rotate", x[:, None], x[:3]),
        ("weighted_sum", x[:, None], x, None),
    ]:
        with pytest.raises(ValueError):
            getattr(native, name)(*arguments)
