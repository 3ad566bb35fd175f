"""The console's lists, with many runs stored."""
