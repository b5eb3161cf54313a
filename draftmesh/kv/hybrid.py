from draftmesh.kv.coordinator import Coordinator

worker_pool = Coordinator
