"""A user's graph, made ready to run."""
