"""Two API processes and three workers, through seeded faults.

Sixteen customers place the orders, and one approval in twenty is rejected. `cluster.FAULTS` has the mix of faults: a
freeze outlasts the lease, and a skew restarts a worker with its clock an hour off.
"""
