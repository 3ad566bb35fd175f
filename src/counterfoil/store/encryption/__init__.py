"""Encrypting columns, and changing their keys."""
