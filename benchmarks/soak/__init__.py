"""A server under steady, mixed traffic, in which nothing may grow but a row for each key."""
