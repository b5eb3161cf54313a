"""Two ranks on two GPUs, whose graphs hold NCCL's collectives, against a mesh on the CPU."""

import pytest
import torch

from support.dflash import write_head
from support.gpu_meshes import acceptance, check
from support.hybrids import write_hybrid

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs"),
]
TWO_RANKS = "--tensor-parallel-size=2"


def test_tensor_parallel_with_dflash(llama, tmp_path):
    check(llama, "cuda", TWO_RANKS, f"--drafter=dflash:{write_head(tmp_path, head_dim=64)}")


def test_tensor_parallel_recurrent_layers(tmp_path):
    model = write_hybrid(tmp_path, head_dim=64, initializer_range=0.08)
    check(model, "cuda", TWO_RANKS, "--drafter=mtp", hit=None)


def test_data_parallel_attention_with_experts_and_mtp(deepseek):
    usages = check(deepseek, "cuda", TWO_RANKS, "--enable-dp-attention", "--drafter=mtp")
    assert acceptance(usages) > 0.2
