"""A worker's side of its pool. `blocks` is plain Python; `attachment` talks to the service."""
