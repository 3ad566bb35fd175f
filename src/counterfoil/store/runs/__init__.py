"""Threads, runs and leases."""
