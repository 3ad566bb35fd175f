"""Tasks that outlive a request."""
