"""The life of a run: accept, decide, claim, drive, stop, sweep. It knows no agent framework and no HTTP."""
