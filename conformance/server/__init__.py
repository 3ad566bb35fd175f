"""Other people's clients and tools, against a real `counterfoil serve`."""
