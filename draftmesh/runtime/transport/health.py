"""grpc.health.v1, as every service answers it and `serve` asks it."""

from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

# The health-check service name for liveness. Any other name checks readiness.
LIVENESS = "liveness"
_Status = health_pb2.HealthCheckResponse


def of_model(name: str) -> str:
    """The health-check service name for one of a gateway's models."""
    return f"model/{name}"


class Health(health_pb2_grpc.HealthServicer):
    def __init__(
        self,
        is_live: Callable[[], bool] = lambda: True,
        is_ready: Callable[[], bool] = lambda: True,
    ) -> None:
        self._is_live = is_live
        self._is_ready = is_ready

    def is_well(self, liveness: bool) -> bool:
        return self._is_live() and (liveness or self._is_ready())

    def Check(self, request: health_pb2.HealthCheckRequest, context: Any) -> _Status:
        well = self.is_well(liveness=request.service == LIVENESS)
        return _Status(status=_Status.SERVING if well else _Status.NOT_SERVING)


def is_serving(channel: grpc.Channel, service: str = "") -> bool:
    stub: Any = health_pb2_grpc.HealthStub(channel)
    try:
        response = stub.Check(health_pb2.HealthCheckRequest(service=service), timeout=1)
    except grpc.RpcError:
        return False
    return bool(response.status == _Status.SERVING)
