"""Measures a mesh from the outside, as a client sees it."""
