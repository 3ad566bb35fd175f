"""`counterfoil db`. These always work on a database, in all of its tenants."""
