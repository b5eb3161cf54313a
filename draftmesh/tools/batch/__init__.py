"""`draftmesh run-batch`: answers a file in OpenAI's batch format."""
