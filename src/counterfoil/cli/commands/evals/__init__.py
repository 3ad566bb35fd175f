"""`counterfoil eval` and `counterfoil reliability`."""
