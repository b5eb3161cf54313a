"""A verifier of several ranks, on one host or more. Rank 0 leads, and the others follow."""
