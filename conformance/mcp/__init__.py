"""One agent on our inventory and two servers that others wrote."""
