"""Where a command acts: on a database or through a server."""
