"""The script. Importing it registers every scenario."""

from conformance.differential.scenarios import auth, resources, runs, streams, threads

__all__ = ["auth", "resources", "runs", "streams", "threads"]
