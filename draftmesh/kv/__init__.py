"""A worker's side of its pool. `coordinator` is plain Python; `attachment` talks to the service."""
