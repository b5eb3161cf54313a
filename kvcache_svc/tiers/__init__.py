"""Where blocks outlast their pool: host memory and disk."""
