"""Timers and signals."""
