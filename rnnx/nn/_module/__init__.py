"""`Module`, its parameters, hooks, copies and containers."""
