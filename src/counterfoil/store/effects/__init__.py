"""The ledger, and what people decide about it."""
