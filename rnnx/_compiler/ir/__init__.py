"""The graph of a traced cell."""
