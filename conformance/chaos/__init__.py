"""Two API processes and three workers, through seeded faults."""
