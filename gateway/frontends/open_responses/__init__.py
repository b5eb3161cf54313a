"""/v1/responses, as OpenAI and the Open Responses specification define it."""
