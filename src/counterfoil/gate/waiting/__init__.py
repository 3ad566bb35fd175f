"""One call of `sleep` or `wait_for`."""
