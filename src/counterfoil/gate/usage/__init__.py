"""What a leg uses: its budget, its model calls and its spans."""
