"""When the verifier speculates, with which proposers, and on how many rows."""
