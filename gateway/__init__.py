"""The gateway: the frontends, all handling of text, and the relay between the workers."""
