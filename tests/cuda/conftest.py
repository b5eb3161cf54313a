"""A test that takes `kernels` runs twice: on a simulated GPU, and, marked `gpu`, on a real one."""

import os
import tempfile

import pytest
import torch

from support import gpu_checkpoints, simulated_gpu

if not torch.cuda.is_available():  # Triton and FlashInfer read these as they are imported
    _scratch = tempfile.TemporaryDirectory()
    os.environ |= {"TRITON_INTERPRET": "1", "FLASHINFER_CUDA_ARCH_LIST": "8.0 9.0a"}
    os.environ.setdefault("FLASHINFER_WORKSPACE_BASE", _scratch.name)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture
def simulate(monkeypatch):
    """Returns the kernels of a simulated GPU."""
    from draftmesh_kernels.cuda import CudaKernels, paths, support

    if torch.cuda.is_available():
        pytest.skip("`make test-cuda` runs this, with the GPU hidden")

    def start(capability=(9, 0), graphs=True, pair=None):
        simulated_gpu.simulate(monkeypatch, capability, pair)
        # So that short sequences have several tiles in a split, and few programs are interpreted.
        monkeypatch.setattr(paths, "MOST_KEYS", 16)
        monkeypatch.setattr(paths, "SPLITS", 2)
        monkeypatch.setattr(support, "_can_compile", lambda: True)
        return CudaKernels(torch.device("cpu"), graphs)

    return start


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def kernels(request):
    from draftmesh_kernels.cuda import CudaKernels

    torch.manual_seed(0)
    if request.param == "real":
        return CudaKernels(torch.device("cuda"))
    return request.getfixturevalue("simulate")()


@pytest.fixture
def flashinfer(kernels):
    """For a test that would otherwise compare the reference with itself."""
    from draftmesh_kernels.cuda import support

    if kernels.device.type == "cuda":
        if reason := support.missing(torch.cuda.get_device_capability()[0]):
            pytest.skip(reason)
    else:
        assert support.missing(9) is None


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return gpu_checkpoints.write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def deepseek(tmp_path_factory):
    return gpu_checkpoints.write_deepseek(tmp_path_factory.mktemp("deepseek"))
