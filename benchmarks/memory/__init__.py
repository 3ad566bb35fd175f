"""Semantic search beside many memories."""
