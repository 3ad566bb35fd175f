"""Workers on PostgreSQL, measured."""
