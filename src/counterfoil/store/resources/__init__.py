"""Rows that only a server needs."""
