"""The verifier of an embedding model or a reranker. It has no pool, no drafts and one rank."""
