"""`App` and `AsyncApp`, and the code that connects the engine to LangGraph."""
