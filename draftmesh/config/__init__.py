"""Typed options. The command line, the environment, YAML and the chart all fill these."""
