"""The programs that book, wait, pay and undo: how they are written, who looks after them, and their checks.

A trip books a flight and a hotel, waits, and pays. When that fails it cancels them, and tries its next card. Trips vary
in how they cancel, wait and pay, in whether signals and callbacks come early, late, twice or never, and in what is
undone from outside.
"""
