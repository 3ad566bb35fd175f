"""The routes that the LangGraph SDK calls, by resource."""
