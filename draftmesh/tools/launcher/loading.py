"""Reports the wait for a mesh's services."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from draftmesh.runtime.host import format_bytes
from draftmesh.runtime.telemetry import status
from draftmesh.tools.launcher.model_plan import Plan
from draftmesh.tools.launcher.supervisor import Supervisor

_QUICK_BYTES = 16 << 20  # fewer weights load in no time


def reporting_load(plans: Sequence[Plan], supervisor: Supervisor) -> AbstractContextManager[None]:
    sizes = {
        plan.target.name: plan.target.config.weight_bytes(
            plan.options.dtype, plan.options.quantization
        )
        for plan in plans
    }
    if sum(sizes.values()) < _QUICK_BYTES:
        return nullcontext()

    def awaited() -> str:
        """The supervisor waits for the services in their order."""
        names = (name for name in supervisor.services if name in supervisor.starting)
        return f"still loading: waiting for the {next(names, 'gateway')}"

    models = (f"{name} ({format_bytes(size)})" for name, size in sizes.items())
    return status.reporting(f"loading {', '.join(models)}", awaited)
