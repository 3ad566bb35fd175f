"""The rules and the records. Nothing here does I/O or reads a clock."""
