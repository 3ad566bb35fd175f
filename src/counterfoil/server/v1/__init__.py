"""Our own routes: the calls of `App`, over HTTP."""
