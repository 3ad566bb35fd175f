"""Several workers behind one port: the process that supervises them, and each one's link to it."""
