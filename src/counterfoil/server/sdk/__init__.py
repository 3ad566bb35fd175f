"""The routes that `langgraph-sdk` calls. What the SDK names a run is here an SDK run."""
