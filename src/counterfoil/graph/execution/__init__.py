"""One leg of a graph."""
