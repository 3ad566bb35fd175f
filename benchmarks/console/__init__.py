"""The console's lists, with many runs stored.

Pages are opened as an operator, in Chromium on the server's own machine. A search that finds nothing is the slowest
kind, since it reads every row.
"""
