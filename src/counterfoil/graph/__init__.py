"""LangGraph as a host: the driver, the checkpointer and the memory store."""
