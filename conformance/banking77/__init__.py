"""An eval of a router on real customer queries, with a real embedding model."""
