"""New weights for a model."""

import shutil

import torch

from support.checkpoints import edit_weights


def write_version(target, folder, seed):
    """The model after a step of training."""
    generator = torch.Generator().manual_seed(seed)

    def step(tensors):
        for tensor in tensors.values():
            tensor += 0.03 * torch.randn(tensor.shape, generator=generator)

    edit_weights(shutil.copytree(target, folder, dirs_exist_ok=True), step)
    return folder
