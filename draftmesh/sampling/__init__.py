"""How a token is sampled. The verifier and a draft model share it, so that they tend to agree."""
