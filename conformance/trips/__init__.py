"""Whole trips, with their signals, callbacks and undos, on the chaos run's cluster."""
