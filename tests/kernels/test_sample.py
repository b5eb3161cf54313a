import pytest
import torch

from draftmesh_kernels import noise
from draftmesh_kernels.indexing import look_up
from draftmesh_kernels.shortlist import shortlist_logits


@pytest.mark.parametrize("temperature", [0, 1e-30, 0.3, 1, 50])
def test_sample_equals_the_reference(native, reference, temperature):
    logits = torch.randn(100, 2000) * 3
    logits[torch.rand(100, 2000) < 0.3] = -torch.inf
    logits[0, 2:] = -torch.inf
    keys = [key * 4 + 3 for key in torch.randint(2**62, (100,)).tolist()]
    for count in (1, 5):
        ours, theirs = (
            k.sample(logits, [temperature] * 100, keys, count) for k in (native, reference)
        )
        assert torch.equal(ours[0], theirs[0])
        torch.testing.assert_close(ours[1], theirs[1])


def test_a_tie_goes_to_the_lower_id(native, reference):
    for kernels in (native, reference):
        assert kernels.sample(torch.tensor([[0.0, 2.0, 1.0, 2.0]]), [0], [0])[0].tolist() == [[1]]


def test_the_noise_is_splitmix64():
    # SplitMix64's first output for seed 0. Other noise would change every seeded answer.
    uniform = torch.tensor(0xE220A8397B1DCDAF / 2**64, dtype=torch.float64)
    assert noise.gumbel(0, 1)[0] == pytest.approx(float(-(-uniform.log()).log()), rel=1e-12)


def test_the_noise_of_a_few_ids_is_that_of_all():
    ids = [0, 7, 999, 7]
    assert noise.gumbel_of(2**63 + 5, ids) == noise.gumbel(2**63 + 5, 1000)[ids].tolist()


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_choices_equal_the_reference(native, reference, temperature):
    logits, rows = torch.randn(8, 333) * 3, [0, 2, 3, 4, 7]
    logits[0] = logits[2, 1:] = logits[3, :332] = logits[4, 5:200] = -torch.inf
    for count in (1, 5):
        given = (logits, rows, [temperature] * 5, rows, count, 1.4)
        ours, theirs = native.choices(*given), reference.choices(*given)
        assert ours == [(ids, pytest.approx(shares, abs=1e-6)) for ids, shares in theirs]
        assert [round(sum(shares), 6) for _, shares in ours] == [0, 1, 1, 1, 1]


def test_a_row_or_a_token_out_of_range_is_refused(native):
    x = torch.ones(2, 4)
    for call in (
        lambda: native.choices(x, [2], [0], [0]),
        lambda: look_up(x, [-1]),
        lambda: shortlist_logits(x, x, [(2, [9], x)], 9),
        lambda: shortlist_logits(x, x, [(3, [], x)], 9),
    ):
        with pytest.raises(ValueError, match="out of range"):
            call()
