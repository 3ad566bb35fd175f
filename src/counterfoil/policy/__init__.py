"""The policy: reading it, checking it, and what its rules say of a call."""
