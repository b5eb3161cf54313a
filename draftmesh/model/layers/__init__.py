"""The layers that families are composed of, written against the kernels' operations."""
