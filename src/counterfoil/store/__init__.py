"""The only SQL: one synchronous store for SQLite and PostgreSQL."""
