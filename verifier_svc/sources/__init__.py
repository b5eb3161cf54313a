"""Drafts that the verifier makes itself, with no message, and the merging of all drafts."""
