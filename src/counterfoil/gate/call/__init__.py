"""One call of an effect, from its checks to its outcome."""
