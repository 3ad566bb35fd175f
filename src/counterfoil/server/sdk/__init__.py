"""The routes that `langgraph-sdk` calls. What it names a run is here a leg."""
