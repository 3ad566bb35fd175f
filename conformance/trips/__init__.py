"""Whole trips, with their signals, callbacks and undos, on the chaos run's cluster.

Signals and callbacks come early, late, twice or never. Some cards are declined, some runs fail under `undo_on`, and
some are cancelled or undone from outside.
"""
