"""The steps of the migration from 0.1.0."""
