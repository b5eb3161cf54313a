import pytest
import torch

from draftmesh_kernels import noise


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
