"""Measurements of Counterfoil beside what it replaces. Each exits non-zero if it misses a target."""
