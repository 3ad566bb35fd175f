"""Typed checks at a boundary, built from the policy."""
