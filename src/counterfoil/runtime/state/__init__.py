"""A thread's state, read and edited with its graph."""
