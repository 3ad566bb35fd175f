"""The programs that book, wait, pay and undo: how they are written, who looks after them, and their checks."""
