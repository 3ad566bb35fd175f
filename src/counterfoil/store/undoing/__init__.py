"""What is to be undone, who relies on it, and what could not be."""
