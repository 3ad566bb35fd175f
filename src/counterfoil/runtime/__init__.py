"""`App` and `AsyncApp`, and the worker and sweeper behind them."""
