"""The same SDK calls against `langgraph dev` and against us."""
