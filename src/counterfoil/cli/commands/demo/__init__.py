"""`counterfoil demo`."""
