"""Semantic search beside many memories.

The embedding model is a function that takes next to no time. All stores must give the same scores, and then take turns.
LangGraph's `PostgresStore` has no HNSW index, so that it is exact too. The rows without pgvector use the same server,
through a role that may not create the extension.
"""
