"""Work on a database as a whole, or on all of one person's data."""
