"""A verifier that spans hosts. Node 0 leads, and the others follow."""
