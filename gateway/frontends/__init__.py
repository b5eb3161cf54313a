"""The frontends, each a thin translation to and from the generator."""
