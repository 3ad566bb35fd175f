"""Reading and changing a thread's state."""
