"""Checks of Counterfoil on data that others made. Each takes the path of its data as an argument."""
