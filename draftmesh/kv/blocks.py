from draftmesh.kv.coordinator import Coordinator
from draftmesh.kv.service import Service

WorkerPool = Coordinator
__all__ = ["Service", "WorkerPool"]
