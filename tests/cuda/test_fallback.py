"""What FlashInfer cannot run, Triton or the reference does, and one line says why."""

import dataclasses
import importlib
import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from draftmesh_kernels.cuda import CudaKernels, support
from draftmesh_kernels.cuda.pool import TritonPool
from draftmesh_kernels.interface import Span
from draftmesh_kernels.reference_cache import ReferenceCache
from support.twins import FP8, HEADS, LATENTS, Twins, assert_close


def assert_falls_back(kernels, shape, caplog, reason, to="Triton"):
    for _ in range(2):
        twins = Twins(kernels, dataclasses.replace(shape, layers=1), windows=(None,))
    assert (
        type(twins.cache) is ReferenceCache
        if to == "torch"
        else type(twins.cache.pool) is TritonPool
    )
    [span] = twins.prefill([6])
    twins.check([Span(span.blocks, 6, 9, [-1, -1])])
    [record] = caplog.records
    assert record.levelname == "WARNING" and re.fullmatch(f".*{to}.*{reason}.*", record.message)


@pytest.mark.parametrize(
    ("shape", "changes", "reason"),
    [
        (HEADS, {"dtype": torch.float32}, "float32"),
        (HEADS, {"head_dim": 96}, "head sizes"),
        (HEADS, {"head_dim": 16, "dtype": FP8}, "head sizes"),
        (LATENTS, {"latent": 32, "head_dim": 48}, r"not \(32, 16\)"),
        (LATENTS, {"heads": 20}, "divides 128"),
    ],
)
def test_shapes(kernels, flashinfer, caplog, shape, changes, reason):
    assert_falls_back(kernels, dataclasses.replace(shape, **changes), caplog, reason)


@pytest.mark.parametrize(
    ("capability", "reason", "to"), [((8, 0), "fp8", "Triton"), ((7, 5), "below 8.0", "torch")]
)
def test_older_gpus(simulate, caplog, capability, reason, to):
    shape = dataclasses.replace(LATENTS, dtype=FP8)
    assert_falls_back(simulate(capability), shape, caplog, reason, to)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_without_flashinfer(kernels, monkeypatch, caplog, dtype):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    kernels = CudaKernels(kernels.device)
    assert_falls_back(kernels, dataclasses.replace(HEADS, dtype=dtype), caplog, "pip install")
    x = torch.randn(1, 2, 64, device=kernels.device)
    assert_close(kernels.merge(*(kernels.attend_piece(x, x, x, 1, True) for _ in "ab"))[0], x)


def test_another_release(simulate, monkeypatch, caplog):
    monkeypatch.setattr("flashinfer.__version__", "0.6.9")
    assert_falls_back(simulate(), HEADS, caplog, "is 0.6.9")


def test_without_a_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(support, "find_spec", lambda name: None)
    assert "nvcc" in support.missing(9)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    assert support.missing(9) is None


def test_pools_that_cannot_be_addressed():
    def obstacle(blocks, stride, shape=HEADS):
        memory = torch.empty(blocks, stride, dtype=torch.uint8, device="meta")
        return support.cache_obstacle(memory[:, : shape.block_bytes], shape, 9)

    head = dataclasses.replace(LATENTS, dtype=FP8, first_slot=1)
    assert "aligned" in obstacle(2, HEADS.block_bytes + 8)
    assert "32-bit" in obstacle(2, 1 << 33)
    assert "32-bit" in obstacle(1 << 17, 1 << 20, head)
    assert obstacle(1 << 16, 1 << 20, head) is obstacle(1 << 20, 1 << 20) is None


def test_the_extra_is_installed():
    """So that no test of it can be skipped unnoticed."""
    for name in ("cuda.bindings.driver", "flashinfer", "triton"):
        assert importlib.import_module(name).__file__


def test_the_extra_installs_the_release_that_was_read():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert f"flashinfer-python~={support.RELEASE}.0" in project["optional-dependencies"]["cuda"]
    assert not re.search("flashinfer|triton|cuda", " ".join(project["dependencies"]))


def test_flashinfers_page_offsets_are_64_bit():
    """No simulation can show this, so it is read from the installed source."""
    import flashinfer

    include = Path(flashinfer.__file__).parent / "data/include/flashinfer"
    mla = (include / "attention/mla.cuh").read_text()
    products = re.findall(r"(\S+ < packed_kv_bound \? indices\[q\] : 0\)) \*", mla)
    assert products and all(product.startswith("static_cast<int64_t>(") for product in products)
    assert "size_t get_elem_offset(size_t page_idx" in (include / "page.cuh").read_text()
