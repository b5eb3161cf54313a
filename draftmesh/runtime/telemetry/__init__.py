"""Logs, metrics and traces, as all services make them. None holds a prompt, an answer or a salt."""
