"""Counting model calls against the budget."""
