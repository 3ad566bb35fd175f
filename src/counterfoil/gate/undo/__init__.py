"""Effects that reverse others: declaring one, checking a call of it, and `undo()`."""
