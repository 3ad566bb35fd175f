"""What an operator opens: metrics and the console."""
