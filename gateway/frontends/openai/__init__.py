"""The HTTP frontend, as OpenAI defines it and vLLM extends it."""
