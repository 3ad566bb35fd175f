"""`counterfoil serve`: the API that the LangGraph SDK speaks, and our own under `/v1`."""
