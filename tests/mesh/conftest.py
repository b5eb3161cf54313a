from contextlib import ExitStack
from functools import cache

import pytest

from support.meshes import TRANSPORTS, start_mesh

# Their tests of `mesh` run over gRPC, which the chart uses, as well as over frames.
CORE = ("test_generate", "test_lost_peers", "test_options")


def pytest_generate_tests(metafunc):
    if "mesh" in metafunc.fixturenames and metafunc.definition.path.stem in CORE:
        metafunc.parametrize("mesh", TRANSPORTS, indirect=True)


@pytest.fixture(scope="package")
def mesh_over(target):
    """Gives a transport's mesh, which starts at its first use."""
    flags = [f"--drafter=model:{target}", "--draft-tokens=4", "--draft-timeout=none"]
    flags.append("--served-model-name=tiny")
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(start_mesh(target, *flags, transport=name)))


@pytest.fixture
def mesh(mesh_over, request):
    """The target drafts for itself, so every step gives a run of five tokens."""
    mesh = mesh_over(getattr(request, "param", "frames"))
    yield mesh
    mesh.audit()
