"""The state of graphs, as opaque values: checkpoints, memories and model replies."""
