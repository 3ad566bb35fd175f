"""An eval of a router on real customer queries, with a real embedding model.

The examples are other queries of the same test split, so the accuracy cannot be set beside published figures. Nothing
was tuned.
"""
