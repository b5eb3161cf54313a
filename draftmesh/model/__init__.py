"""Models, written once against the kernels' operations."""
