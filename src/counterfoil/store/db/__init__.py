"""Connections and transactions, on either database."""
