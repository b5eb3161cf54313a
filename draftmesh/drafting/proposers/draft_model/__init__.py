"""`model:MODEL`: a small model with a pool of its own."""
