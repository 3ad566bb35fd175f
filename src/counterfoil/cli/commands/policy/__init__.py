"""`counterfoil policy`: checking, showing, comparing and trying policies. None of it changes anything."""
