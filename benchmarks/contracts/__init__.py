"""What a gate adds to Pydantic's own validation."""
