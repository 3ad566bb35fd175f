"""`counterfoil doctor`: what stands between a LangGraph project and this server."""
